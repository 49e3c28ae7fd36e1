"""`icj evaluate` on files with intervals, and on tables that it cross-validates."""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy import stats

from conformal import ConformalRegressor
from conformal.diagnostics import compute_coverage_by_group
from flows.cli import icj
from tasks.evaluate.coverage import compute_coverage_table
from tasks.evaluate.periods import assign_periods

FAST = ["--learner", "least-squares", "--score", "absolute"]


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw_scored(row_count, coverage=0.9, seed=0):
    """`coverage` may have a value for each row."""
    rng = np.random.default_rng(seed)
    means, half_width = rng.normal(50, 10, row_count), stats.norm.isf((1 - coverage) / 2)
    return pd.DataFrame(
        {
            "day": pd.Timestamp("2024-01-01") + pd.to_timedelta(np.arange(row_count) // 10, "D"),
            "region": np.resize(["north", "south", "NA", ""], row_count),
            "y": means + rng.normal(size=row_count),
            "lower": means - half_width,
            "upper": means + half_width,
        }
    )


def draw_line(row_count, slope=3, seed=0):
    x, noise = np.random.default_rng(seed).normal(size=(2, row_count))
    return pd.DataFrame({"x": x, "y": slope * x + noise})


def invoke(frame, *options, file="scored.csv"):
    if frame is not None:
        frame.to_csv(file, index=False)
    arguments = ["evaluate", file, "--target", "y", *options]
    return CliRunner().invoke(icj, arguments, catch_exceptions=False)


def evaluate(frame, *options, file="scored.csv"):
    result = invoke(frame, "--json", *options, file=file)
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout, parse_constant=pytest.fail)


def test_measures_the_labels_that_have_arrived_as_the_library_does():
    frame = draw_scored(400)
    frame.loc[300:, "y"] = np.nan
    result = evaluate(frame, "--by", "region", "--time", "day", "--strict")
    (level,), known = result["levels"], frame.dropna()
    count = known["y"].between(known["lower"], known["upper"]).sum()
    assert (level["row_count"], level["labelled_count"], level["covered_count"]) == (
        400,
        300,
        count,
    )
    assert level["below_count"] == (known["y"] < known["lower"]).sum()
    assert level["below_count"] + level["above_count"] == 300 - count
    expected = compute_coverage_by_group(known["y"], known, known["region"])
    by_label = pd.DataFrame(level["by"]).set_index("label").rename({"(empty)": ""})
    columns = ["coverage", "coverage_lower", "coverage_upper", "mean_width"]
    np.testing.assert_allclose(by_label.loc[expected.index, columns], expected[columns])
    assert [period["label"] for period in level["periods"]] == [f"2024-W0{n}" for n in range(1, 7)]
    assert level["periods"][-1]["coverage"] is None
    assert result["finding"].startswith("Coverage holds") and not result["alarms"]
    assert any(note.startswith("100 of 400 rows have no label") for note in result["notes"])


def test_low_coverage_fails_only_under_strict():
    frame = draw_scored(500, 0.7)
    result, strict = invoke(frame), invoke(frame, "--strict", "--json")
    assert result.exit_code == 0 and result.stdout.startswith("Coverage is too low")
    assert strict.exit_code == 1 and "too low" in strict.stderr and json.loads(strict.stdout)
    assert invoke(frame, "--strict", "--alpha", "0.3").exit_code == 0


def test_a_shortfall_counts_only_if_the_calibration_rows_cannot_explain_it():
    frame = draw_scored(5000, 0.87)
    result = evaluate(frame, "--strict")
    assert "under the level" in result["finding"] and "--calibration-rows" in result["finding"]
    assert evaluate(frame, "--calibration-rows", "5000")["alarms"]


def test_names_the_label_and_the_period_that_the_average_hides():
    rows = np.arange(2400)
    frame = draw_scored(2400, np.where(rows % 4 == 1, 0.7, 0.97))
    (alarm,) = evaluate(frame, "--by", "region", "--time", "day")["alarms"]
    assert "'region' is 'south' (" in alarm and "north" not in alarm
    frame = draw_scored(2400, np.where((rows >= 310) & (rows < 600), 0.6, 0.94))
    (alarm,) = evaluate(frame, "--by", "region", "--time", "day")["alarms"]
    assert re.findall(r"2024-\d\d", alarm) == ["2024-02"]
    recent = evaluate(frame, "--time", "day", "--last-days", "30")
    assert not recent["alarms"] and recent["levels"][0]["row_count"] == 300


@pytest.mark.parametrize("is_grouped", [False, True])
def test_false_alarms_are_rare_over_many_labels_and_related_rows(is_grouped):
    """Each label has its own 19 calibration rows; with groups, 25 rows share an outcome."""
    rng, labels, alarm_count = np.random.default_rng(0), np.arange(2000) // 100, 0
    endpoints = pd.DataFrame({"lower": 0.0, "upper": np.ones(2000)})
    groups = np.arange(2000) // (25 if is_grouped else 1)
    for _ in range(25):
        y = rng.random(2000)[groups] / rng.beta(18, 2, 20)[labels]
        rows = pd.DataFrame({"y": y, "by": labels} | ({"group": groups} if is_grouped else {}))
        alarm_count += compute_coverage_table(rows, {0.1: endpoints}, 380)["is_low"].any()
    assert alarm_count <= 1


@pytest.mark.parametrize("suffix", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("side", ["both", "upper"])
def test_reads_the_latest_levels_that_predict_wrote(suffix, side):
    draw_line(60).to_csv("train.csv", index=False)
    draw_line(80, seed=1).assign(lower=0, upper=0).to_csv("new.csv", index=False)
    arguments = f"predict train.csv new.csv --target y --alpha 0.2 --alpha 0.125 --side {side}"
    written = CliRunner().invoke(icj, [*arguments.split(), *FAST, "--out", f"out.{suffix}"])
    levels = evaluate(None, file=f"out.{suffix}")["levels"]
    assert [level["alpha"] for level in levels] == [0.2, 0.125]
    for level in levels:
        assert f"({level['covered_count']} of the 80" in written.stderr
        assert level["infinite_count"] == 0 and (level["mean_width"] is None) == (side == "upper")
    assert evaluate(None, "--alpha", "0.125", file=f"out.{suffix}")["levels"][0]["alpha"] == 0.125
    assert "no separate intervals" in invoke(None, "--alpha", "0.1", file=f"out.{suffix}").stderr


def test_infinite_empty_and_missing_intervals_are_counted_apart():
    frame = draw_scored(100, 0.99)
    frame.loc[:19, "upper"] = np.inf
    frame.loc[20:24, "lower"] = np.nan
    frame.loc[25:34, ["lower", "upper"]] = np.nan
    frame.loc[35, ["y", "lower", "upper"]] = [1, 2, 0]
    result = evaluate(frame)
    (level,) = result["levels"]
    assert (level["row_count"], level["infinite_count"]) == (90, 25)
    assert level["covered_count"] + level["below_count"] + level["above_count"] == 90
    assert "28% of the intervals are infinite" in result["finding"]
    assert "Skipped 10 rows that have no interval." in result["notes"]


def test_no_labels_is_not_a_pass():
    frame = draw_scored(20).assign(y=None)
    result = invoke(frame, "--time", "day", "--by", "region", "--out", "report.html")
    assert result.exit_code == 0 and result.stdout.startswith("No label has arrived")
    assert invoke(frame, "--strict").exit_code == 1


def test_the_report_opens_with_the_finding_and_keeps_text_as_text():
    frame = draw_scored(200, 0.5).assign(region=["<script>$\\oops$\x1b[2J", "b"] * 100)
    result = invoke(frame, "--by", "region", "--time", "day", "--out", "report.html")
    page = Path("report.html").read_text()
    assert re.search(r"<body>\s*<header[^>]*>\s*<h1>Coverage is too low", page)
    assert "<script>" not in page and "&lt;script&gt;" in page and page.count("<img") == 2
    assert "\x1b" not in result.stdout


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (pd.date_range("2024-01-01", periods=3, freq="h", tz="UTC"), "2024-01-01 00:00"),
        (pd.date_range("2024-01-01", periods=3, freq="D"), "2024-01-01"),
        (pd.date_range("2024-12-30", periods=20, freq="D"), "2025-W01"),
        (pd.date_range("2024-01-01", periods=12, freq="MS"), "2024Q1"),
        (pd.date_range("2001-01-01", periods=12, freq="YS"), "2001"),
        ([9.0, 10.0, np.nan], "9"),
        (np.arange(100.0), "0 to 24"),
    ],
)
def test_periods_suit_the_span(times, expected):
    times = pd.Series(times)
    periods = assign_periods(times, times.notna())
    assert periods.cat.categories[0] == periods[0] == expected


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"lower": ["x", *range(19)]}, [], "row 2, column 'lower'"),
        ({"y": "text"}, [], "'text' is not a number"),
        ({"y": np.inf}, [], "the target is infinite"),
        ({"lower": None, "upper": None}, [], "no row to evaluate"),
        ({}, ["--target", "upper"], "is an endpoint"),
        ({}, ["--by", "regio"], "Did you mean 'region'?"),
        ({}, ["--time", "region"], "needs dates or numbers"),
        ({}, ["--last-days", "7"], "needs --time"),
        ({}, ["--time", "y", "--last-days", "7"], "needs dates"),
        ({}, ["--alpha", "0.1", "--alpha", "0.2"], "no separate intervals"),
        ({}, ["--learner", "ridge"], "--learner has no effect"),
        ({}, ["--out", "scored.csv"], "end its name in .html"),
        ({}, ["--cross-validate", "--calibration-rows", "9"], "would be cross-validated"),
        ({}, ["--cross-validate", "--alpha", "0.05", *FAST], "fitted on 16"),
    ],
)
def test_bad_input_gets_one_message(changes, options, message):
    result = invoke(draw_scored(20).assign(**changes), *options)
    assert result.exit_code == 1 and message in result.stderr and not result.stdout


def test_cross_validation_tells_a_useful_table_from_noise():
    useful = evaluate(draw_line(200), *FAST, "--strict")
    (level,) = useful["levels"]
    assert useful["cross_validated"] and useful["finding"].startswith("This table is good enough")
    assert level["labelled_count"] == 200
    assert level["comparison"]["mean_width"] == pytest.approx(2 * 1.645, rel=0.15)
    assert level["comparison"]["baseline_width"] == pytest.approx(2 * 1.645 * 10**0.5, rel=0.15)
    for seed in range(5):
        noise = invoke(draw_line(60, slope=0, seed=seed), *FAST, "--strict")
        assert noise.exit_code == 1 and noise.stdout.startswith("This table is not")


@pytest.mark.parametrize("column", ["time", "group", "copy"])
def test_no_fold_is_fitted_on_the_future_its_own_groups_or_copies(column, monkeypatch):
    frame, calls = draw_line(120), []
    predict_interval = ConformalRegressor.predict_interval

    def record_rows(self, X, alpha):
        calls.append((self.training_rows_.index - 2, X.index - 2))
        return predict_interval(self, X, alpha)

    monkeypatch.setattr(ConformalRegressor, "predict_interval", record_rows)
    labels = np.random.default_rng(0).integers(0, 40, 120)
    if column == "copy":
        evaluate(frame.iloc[labels], *FAST)
    else:
        evaluate(frame.assign(unit=labels), *FAST, f"--{column}", "unit")
    assert len(calls) == 5
    for fitted, tested in calls:
        assert not set(labels[fitted]) & set(labels[tested])
        assert column != "time" or labels[fitted].max() < labels[tested].min()
