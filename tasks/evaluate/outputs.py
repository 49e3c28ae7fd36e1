"""An evaluation as text, as JSON, and as a self-contained HTML page."""

import base64
import io
import json
import math
import re
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from conformal.errors import InputError
from tasks.evaluate.coverage import CONFIDENCE
from tasks.evaluate.findings import format_level, format_number
from tasks.evaluate.run import Evaluation
from tasks.files import atomic
lazy from tasks.evaluate.figures import plot_coverage
lazy from tasks.report.templates import create_environment

JSON_FORMAT_VERSION = 1
MAXIMUM_TEXT_ROWS = 40


def format_tables(evaluation: Evaluation) -> dict[str, pd.DataFrame]:
    """Text tables by title: overall, by label and over time."""
    coverage, tables = evaluation.coverage, {}
    for scope, rows in coverage.groupby("scope", sort=False):
        title, label = evaluation.get_title(scope), {"by": "value", "period": "period"}.get(scope)
        table = pd.DataFrame(map(_format_row, rows.itertuples()))
        if label is not None:
            table.insert(0, label, rows["label"].to_numpy())
        is_single_level = label is not None and coverage["alpha"].nunique() == 1
        tables[title] = table.drop(columns="level") if is_single_level else table
    return tables


def _format_row(row: Any) -> dict[str, str]:
    measured = {
        "coverage": f"{row.coverage:.1%}",
        f"{CONFIDENCE:.0%} CI": f"{row.coverage_lower:.1%} to {row.coverage_upper:.1%}",
        "below": f"{row.below_count:,}",
        "above": f"{row.above_count:,}",
    }
    return {
        "level": format_level(row.alpha),
        "rows": f"{row.row_count:,}",
        "labelled": f"{row.labelled_count:,}",
        **(measured if row.labelled_count else dict.fromkeys(measured, "")),
        "mean width": "" if math.isnan(row.mean_width) else format_number(row.mean_width),
        "test": "TOO LOW" if row.is_low else "ok" if row.labelled_count else "",
    }


def format_text(evaluation: Evaluation) -> str:
    parts = ["\n".join(evaluation.sentences)]
    for title, table in format_tables(evaluation).items():
        shown = table
        if len(table) > MAXIMUM_TEXT_ROWS:
            low_first = (table["test"] != "TOO LOW").sort_values(kind="stable")
            shown = table.loc[low_first.index[:MAXIMUM_TEXT_ROWS].sort_values()]
        lines = [title, (" " + shown).rename(columns=" {}".format).to_string(index=False)]
        if hidden_count := len(table) - len(shown):
            lines.append(f"... and {hidden_count:,} more, which --json and --out include.")
        parts.append("\n".join(lines))
    parts.append("\n".join(evaluation.notes))
    # A cell must not reach the terminal as a control sequence.
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", " ", "\n\n".join(parts))


def format_json(evaluation: Evaluation) -> str:
    """Strict JSON: a value that is undefined or infinite is null."""
    comparisons = {each.alpha: asdict(each) for each in evaluation.comparisons}
    levels = []
    for alpha, rows in evaluation.coverage.groupby("alpha", sort=False):
        records = {
            scope: rows[rows["scope"] == scope].drop(columns=["alpha", "scope"]).to_dict("records")
            for scope in ("overall", "by", "period")
        }
        overall = {key: value for key, value in records["overall"][0].items() if key != "label"}
        parts = {"by": records["by"], "periods": records["period"]}
        levels.append({"alpha": alpha, **overall, **parts, "comparison": comparisons.get(alpha)})
    document = {
        "format_version": JSON_FORMAT_VERSION,
        "file": evaluation.options.file,
        "target": evaluation.options.target,
        "cross_validated": bool(comparisons),
        "finding": evaluation.finding,
        "alarms": evaluation.alarms,
        "notes": evaluation.notes,
        "levels": levels,
    }
    return json.dumps(json.loads(json.dumps(document), parse_constant=lambda _: None), indent=1)


def check_report_path(path: Path, input_file: str) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"Cannot write {path}: end its name in .html.")
    if not path.parent.is_dir():
        raise InputError(f"Cannot write {path}: create the directory {path.parent} first.")
    if path.exists() and Path(input_file).exists() and path.samefile(input_file):
        raise InputError(f"{path} is the input, which is never overwritten. Use another name.")


def write_report(evaluation: Evaluation, path: Path) -> None:
    images = {}
    for title, figure in plot_coverage(evaluation).items():
        figure.savefig(buffer := io.BytesIO(), format="png", dpi=130)
        images[title] = base64.b64encode(buffer.getvalue()).decode()
    template = create_environment().get_template("evaluate/report.html")
    page = template.render(evaluation=evaluation, tables=format_tables(evaluation), images=images)
    with atomic(path) as temporary:
        temporary.write_text(page, encoding="utf-8")
