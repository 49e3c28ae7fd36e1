"""The forecast preset: rolling origin, ratios to MAPIE, and failures."""

import numpy as np
import pytest

from conformal import ConformalForecaster, metrics
from conformal.errors import InputError
from flows.registry import find_experiment, load_spec
from tasks.engine.steps import MAIN
from tasks.studies.forecast.evaluation import PATH, roll_origin
from tasks.studies.forecast.series import RollingOrigin, generate_series
from tasks.studies.forecast.spec import ForecasterSpec

VALUES = generate_series("level-shifts", 110, seed=0)


@pytest.mark.parametrize("use", ["linear", "ridge", "mapie"])
def test_no_future_value_reaches_an_interval(use):
    spec = ForecasterSpec(use=use, method="enbpi")
    changed = np.r_[VALUES[:105], VALUES[105:] + 50]
    first, second = (
        roll_origin(RollingOrigin(values, 7, 10, 0), spec, 1, 0.1, "cpu")[PATH][["lower", "upper"]]
        for values in (VALUES, changed)
    )
    assert first[:6].equals(second[:6])
    assert (first[6:] != second[6:]).all(axis=None)


def test_later_horizon_is_scored_against_its_own_target():
    frames = roll_origin(RollingOrigin(VALUES, 7, 10, 0), ForecasterSpec(), 3, 0.1, "cpu")
    path = frames[PATH]
    intervals = ConformalForecaster(horizon=3, season=7).fit(VALUES[:100]).predict_interval()
    assert list(path.iloc[0]) == [VALUES[102], intervals.lower[2], intervals.upper[2]]
    row = frames[MAIN].iloc[0]
    assert row["queries"] == 8
    assert row["interval_score"] == metrics.interval_score(*path.to_numpy().T, 0.1)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("suites=[]", "no series"),
        ("suites=[generatd]", "Did you mean 'generated'"),
        ("contenders.mine.use=mapie", "enbpi and aci"),
        ("contenders.mine.use=arima", "chronos-2"),
    ],
)
def test_invalid_spec_is_refused_before_the_run(setting, message):
    with pytest.raises(InputError, match=message):
        load_spec("forecast", [setting]).check()


def test_preset_reports_ratios_to_the_better_peer_and_survives_a_failure():
    settings = ["suites=[]", "datasets.a.source=growth", "rows=80", "steps=20"]
    # More neighbors than rows is an error only at prediction.
    settings += ["contenders.broken.use=sklearn.neighbors:KNeighborsRegressor"]
    spec = load_spec("forecast", [*settings, "contenders.broken.options.n_neighbors=1000"])
    spec.check()
    results = find_experiment(spec.flow).run(spec)
    assert [failure.learner for failure in results.failures] == ["broken"]
    rows = results.metrics.set_index("learner")
    best = rows.loc[["mapie-enbpi", "mapie-aci"], "interval_score"].min()
    assert rows["score_ratio"].equals(rows["interval_score"] / best)
    assert rows.loc["default", "coverage"] >= rows.loc["default", "guarantee"] > 0
    assert list(results.figures) == ["Coverage over time", "Interval scores"]
