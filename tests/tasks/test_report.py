import re

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

from tasks.report.alarms import Verdict
from tasks.report.outputs import write_outputs
from tasks.report.results import Results, summarise
from tasks.report.text import RECORDED_EARLIER, format_summary, format_table, write_latex

MARKUP = "<script>alert(1)</script>"


@pytest.fixture
def metrics():
    return pd.DataFrame(
        {
            "dataset": MARKUP,
            "learner": ["=1+1", "=1+1", "b\x1b[2J", "b\x1b[2J"],
            "method": "split",
            "alpha": 0.1,
            "trial": [0, 1, 0, 1],
            "coverage": [0.8, 1.0, 1.0, 1.0],
            "width": [1.0, 3.0, 2.0, np.inf],
            "seconds": 0.5,
            "cached": [True, True, False, False],
        }
    )


def test_summaries_have_standard_errors_and_keep_infinity(metrics):
    means = summarise(metrics)
    assert means["width"].tolist() == [2, np.inf] and means["width_se"][0] == 1
    assert means["trials"].tolist() == [2, 2] and "trial" not in means
    assert format_table(means)["width"].tolist() == ["2 ± 1", "inf"]


def test_seconds_recorded_earlier_are_marked(metrics):
    assert format_table(summarise(metrics))["seconds"].tolist() == ["0.5*", "0.5"]
    assert RECORDED_EARLIER in format_summary(Results(metrics))
    assert RECORDED_EARLIER not in format_summary(Results(metrics.assign(cached=False)))


def test_text_stays_text_and_the_page_stands_alone(metrics, tmp_path):
    pivot = metrics.pivot_table("width", "learner", ["method", "alpha"])
    results = Results(
        metrics,
        tables={MARKUP: pivot, "../up": metrics, "up": metrics.head(0)},
        figures={f'"{MARKUP}': Figure(figsize=(1, 1))},
        notes=[MARKUP, f"`{MARKUP}`"],
        finding=MARKUP,
    )
    verdict = Verdict(1, [MARKUP], metrics)
    write_outputs(tmp_path, results, verdict, {"name": MARKUP}, {"run": MARKUP})
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{10})', page) == ["data:image"]
    assert len(list((tmp_path / "tables").glob("*.csv"))) == 4
    assert ",'=1+1," in (tmp_path / "tables/summary.csv").read_text()
    assert "\x1b" not in format_summary(results)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "metrics.parquet"), metrics)


def test_the_page_opens_with_its_finding_and_defines_its_terms(metrics, tmp_path):
    figure = Figure(figsize=(1, 1))
    results = Results(
        metrics.assign(method="ICJ+")[:3],
        figures={"Plot": figure},
        notes=["See `width`."],
        finding="It works.",
    )
    write_outputs(tmp_path, results, Verdict(0, [], pd.DataFrame()), {"name": "n"}, {})
    page = (tmp_path / "report.html").read_text()
    assert page.index("It works.") < page.index("<table>")
    assert "<dt>ICJ+</dt>" in page and "<dt>CV+</dt>" not in page
    assert "<code>width</code>" in page and "`" not in page and "± nan" not in page
    assert (tmp_path / "figures/plot.pdf").read_bytes().startswith(b"%PDF")


def test_latex_escapes_names_and_joins_errors(tmp_path):
    frame = pd.DataFrame({"name": [r"[a]_b \input{x} 5%"], "width": 1.0, "width_se": 0.25})
    write_latex(frame, tmp_path / "t.tex")
    lines = (tmp_path / "t.tex").read_text().splitlines()
    assert lines[0] == r"\begin{tabular}{lr}"
    assert lines[4] == r"{[}a]\_b \textbackslash{}input\{x\} 5\% & 1 $\pm$ 0.25 \\"
