"""`icj forecast`, and the pointer to it in `icj predict`."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from numpy.testing import assert_allclose

from conformal import ConformalForecaster
from flows.cli import icj


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def draw_sales(count=70, seed=0):
    sales = 50 + 5 * np.sin(np.arange(count)) + np.random.default_rng(seed).normal(size=count)
    return pd.DataFrame({"day": pd.date_range("2024-01-01", periods=count), "sales": sales})


def run_forecast(table, *options):
    table.to_csv("sales.csv", index=False)
    arguments = ["forecast", "sales.csv", "--target", "sales", "--horizon", "3", *options]
    return CliRunner().invoke(icj, arguments, catch_exceptions=False)


def read_output(result):
    assert result.exit_code == 0, result.stderr
    return pd.read_csv(io.StringIO(result.stdout), dtype={"shop": str})


def test_output_keeps_the_decimal_comma_and_the_utc_offset():
    table = draw_sales(100).assign(day=lambda rows: rows["day"].dt.tz_localize("Europe/Berlin"))
    table.to_csv("sales.csv", index=False, sep=";", decimal=",")
    arguments = ["forecast", "sales.csv", "--target", "sales", "--time", "day", "--horizon", "1"]
    output = pd.read_csv(
        io.StringIO(CliRunner().invoke(icj, arguments).stdout), sep=";", decimal=","
    )
    assert output["day"].tolist() == ["2024-04-10 00:00:00+02:00"]
    assert 40 < output["lower"].item() < output["upper"].item() < 60


def test_output_is_the_library_s_for_unsorted_rows_with_gaps():
    table = draw_sales(73)
    table.loc[[5, 70, 71, 72], "sales"] = np.nan
    result = run_forecast(table.drop(index=30).sample(frac=1, random_state=0), "--time", "day")
    output = read_output(result)
    assert list(output) == ["day", "prediction", "lower", "upper"]
    assert list(output["day"]) == ["2024-03-11", "2024-03-12", "2024-03-13"]
    y = table["sales"][:70].mask(lambda y: y.index == 30)
    expected = ConformalForecaster(horizon=3, season=7).fit(y)
    assert_allclose(output["prediction"], expected.predict())
    assert_allclose(output[["lower", "upper"]], expected.predict_interval().to_frame())
    assert "2 steps with no row or no value" in result.stderr


def test_many_series_levels_and_chart():
    shops = {"007": draw_sales(), "=A1": draw_sales(50, 1), "new": draw_sales(4)}
    table = pd.concat(shops, names=["shop"]).reset_index(level=0)
    options = "--time day --by shop --alpha 0.1 --alpha 0.2 --plot fan.png"
    result = run_forecast(table, *options.split())
    output = read_output(result)
    assert list(output["shop"]) == ["007"] * 3 + ["'=A1"] * 3
    assert list(output)[3:] == ["lower_90", "upper_90", "lower_80", "upper_80"]
    alone = read_output(run_forecast(shops["=A1"], "--time", "day"))
    assert_allclose(output["prediction"][3:], alone["prediction"])
    assert "No forecast for 1 series: 'new'" in result.stderr
    assert Path("fan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (np.arange(1950, 2020), 2020),
        (pd.period_range(end="2023-12", periods=70, freq="M").strftime("%Y%m"), 202401),
        (pd.period_range(end="2023-12", periods=70, freq="M").strftime("%b %Y"), "2024-01-01"),
        (pd.date_range(end="2024-02-29", periods=70).strftime("%Y%m%d"), 20240301),
        (pd.date_range(end="2024-02-29 22:00", periods=70, freq="h"), "2024-02-29 23:00:00"),
    ],
)
def test_times_continue_in_their_own_unit(times, expected):
    output = read_output(run_forecast(draw_sales().assign(day=times), "--time", "day"))
    assert output["day"][0] == expected


@pytest.mark.parametrize("name", ["next.parquet", "next.xlsx"])
def test_other_formats_and_a_regressor(name):
    result = run_forecast(draw_sales(), "--time", "day", "--learner", "ridge", "--out", name)
    assert result.exit_code == 0
    output = (
        pd.read_parquet(name)
        if name.endswith("parquet")
        else pd.read_excel(name, engine="openpyxl")
    )
    assert output["day"][0] == pd.Timestamp("2024-03-11")


def test_row_order_serves_without_a_time_column():
    assert list(read_output(run_forecast(draw_sales()))["row"]) == [71, 72, 73]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda t: pd.concat([t, t[:1]]), "", "2024-01-01 is repeated. Keep one"),
        (lambda t: t.assign(day=t["day"].mask(t.index == 3)), "", "row 5: 'day' is missing"),
        (lambda t: t[:10], "", "too short: it has 10 values"),
        (lambda t: t.assign(day="soon"), "", "must hold dates or numbers"),
        (lambda t: t.assign(sales=["low", "high"] * 35), "", "must hold numbers"),
        (lambda t: t, "--bounds 0,1", "row 2: 'sales' is outside --bounds"),
        (lambda t: t, "--by day", "different columns"),
        (lambda t: t, "--learner arima", "chronos-2"),
        (lambda t: t, "--out sales.csv", "never overwritten"),
    ],
)
def test_refusal_names_the_cause_and_writes_nothing(change, options, message):
    result = run_forecast(
        change(draw_sales()), "--time", "day", "--plot", "a.png", *options.split()
    )
    assert result.exit_code == 1
    assert message in result.stderr
    assert [path.name for path in Path().iterdir()] == ["sales.csv"]


@pytest.mark.parametrize("is_series", [True, False])
def test_predict_points_to_forecast_only_for_dependent_rows(is_series):
    x, noise = np.random.default_rng(0).normal(size=(2, 150))
    table = pd.DataFrame({"x": x, "y": x + (noise.cumsum() if is_series else noise)})
    (table if is_series else table.sort_values("y")).to_csv("train.csv", index=False)
    table[:5].to_csv("new.csv", index=False)
    arguments = ["predict", "train.csv", "new.csv", "--target", "y", "--learner", "ridge"]
    result = CliRunner().invoke(icj, arguments, catch_exceptions=False)
    assert result.exit_code == 0
    assert ("serially dependent" in result.stderr and "icj forecast" in result.stderr) == is_series
