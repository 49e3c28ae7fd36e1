"""ConformalForecaster: causality, accuracy, times, missing values and saving."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

from conformal import ConformalForecaster, load_model, metrics
from conformal.errors import InputError
from conformal.online import EnbPI
from conformal.online.features import SeriesFeatures
from conformal.online.models import OnlineAverage
from conformal.online.seasons import detect_season
from conformal.prediction import Prediction


def draw_series(count, seed=0, season=7):
    noise = np.random.default_rng(seed).normal(size=count)
    return 50 + 5 * np.sin(2 * np.pi * np.arange(count) / season) + noise


def repeat_last(history, horizon):
    return np.full(horizon, history[-1])


class RecentMean:
    context_length, backtest_length, linear_weight = 20, 10, 0.5

    def predict_series(self, contexts, horizon):
        means = np.array([[np.nanmean(context)] * horizon for context in contexts])
        return Prediction(means, np.ones_like(means))


MODELS = {
    "linear": {},
    "ridge": {"model": Ridge(), "refit_interval": 7},
    "enbpi": {"model": Ridge(), "method": EnbPI(bag_count=5)},
    "function": {"model": repeat_last},
    "prompted": {"model": RecentMean()},
}


def get_endpoints(forecaster):
    intervals = forecaster.predict_interval()
    return np.array([intervals.lower, intervals.upper])


def roll_forward(forecaster, values):
    """[2, T, H]: the endpoints that were issued before each value."""
    endpoints = []
    for value in values:
        endpoints.append(get_endpoints(forecaster))
        forecaster.update(value)
    return np.stack(endpoints, axis=1)


@pytest.mark.parametrize("name", [name for name in MODELS if name != "enbpi"])
def test_no_future_value_reaches_a_backtest_forecast(name):
    y = draw_series(120)
    y[[40, 108, 109]] = np.nan
    changed = np.r_[y[:110], y[110:] + 100]
    forecaster = ConformalForecaster(horizon=3, **MODELS[name])
    first, second = (
        forecaster._create_stream(None, 7, 120, [0.1]).run_backtest(values).mean
        for values in (y, changed)
    )
    assert np.isfinite(first[109]).all()
    assert_array_equal(first[:110], second[:110])
    assert (first[110:] != second[110:]).all()


@pytest.mark.parametrize("name", MODELS)
def test_batch_update_equals_updates_that_cannot_see_later_values(name):
    y = draw_series(130)
    y[[104, 105, 120]] = np.nan
    batch, single = (
        ConformalForecaster(horizon=3, season=7, **MODELS[name]).fit(y[:100]) for _ in range(2)
    )
    roll_forward(single, y[100:])
    assert_allclose(get_endpoints(batch.update(y[100:])), get_endpoints(single), rtol=1e-9)


@pytest.mark.parametrize("horizon", [1, 4, 9])
def test_features_never_read_past_the_origin(horizon):
    y, features = draw_series(100), SeriesFeatures(horizon, season=4, retention=5)
    history = []
    for step, value in enumerate(y):
        features.append(value)
        history.append(features.compute_features(step))
        origin = max(step - 5, 0)
        assert_array_equal(features.compute_features(origin), history[origin])


@pytest.mark.parametrize("name", ["linear", "ridge", "enbpi"])
def test_intervals_cover_and_are_close_to_the_oracle(name):
    y = draw_series(900)
    forecaster = ConformalForecaster(horizon=2, **MODELS[name]).fit(y[:400])
    assert forecaster.season_ == 7
    lower, upper = roll_forward(forecaster, y[400:])
    for h in range(2):
        arguments = y[400 + h :], lower[: 500 - h, h], upper[: 500 - h, h]
        assert abs(metrics.coverage(*arguments) - 0.9) < 0.03
        # The interval score of the true quantiles of N(0, 1) is 4.125.
        assert metrics.interval_score(*arguments, 0.1) < 1.2 * 4.125


@pytest.mark.parametrize("event", ["spike", "level shift", "constant start"])
def test_width_recovers_from_a_disturbance(event):
    y, steps = draw_series(500), np.arange(500)
    y = {
        "spike": y + 1e5 * (steps == 300),
        "level shift": y + 1e3 * (steps >= 300),
        "constant start": y * (steps >= 300),
    }[event]
    lower, upper = roll_forward(ConformalForecaster(season=7).fit(y[:290]), y[290:])[:, 110:, 0]
    assert np.median(upper - lower) < 6
    assert metrics.coverage(y[400:], lower, upper) > 0.8


def test_average_approaches_the_inverse_variance_weights():
    average, generator = OnlineAverage(2, 0.5), np.random.default_rng(0)
    assert_allclose(average.advance(0.0, np.ones(2), np.zeros(2)), 0.5)
    for index in range(400):
        first, second = generator.normal(size=(2, 2)) * [[1, 3], [2, 1]]
        average.advance(0.0 if index % 9 else np.nan, first, second)
    assert_allclose(average.advance(0.0, np.ones(2), np.zeros(2)), [0.8, 0.1], atol=0.06)


def test_inaccurate_prompted_model_costs_little_width():
    y = draw_series(200)
    linear, averaged = (
        np.diff(get_endpoints(ConformalForecaster(model, season=7).fit(y[:150]).update(y[150:])).T)
        for model in (None, RecentMean())
    )
    assert averaged < 1.15 * linear


def test_width_follows_the_noise_of_each_phase():
    noise = np.random.default_rng(0).normal(size=700) * np.tile([1, 1, 1, 1, 1, 5, 5], 100)
    lower, upper = get_endpoints(ConformalForecaster(horizon=7, season=7).fit(noise))
    assert (upper - lower)[5:].min() > 2 * (upper - lower)[:5].max()


@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_results_do_not_depend_on_the_unit(unit):
    y = draw_series(150)
    expected, result = (get_endpoints(ConformalForecaster(horizon=2).fit(v)) for v in (y, y * unit))
    assert_allclose(result / unit, expected, rtol=1e-8)


@pytest.mark.parametrize("value", [0.0, -3.5])
def test_constant_series_gets_its_value(value):
    forecaster = ConformalForecaster(horizon=2).fit(np.full(40, value))
    assert_allclose(roll_forward(forecaster, [value] * 50), value, atol=1e-9)


def test_intermittent_counts_stay_non_negative_and_bounded():
    y = np.r_[np.zeros(12), np.random.default_rng(0).poisson(0.3, 60)]
    lower, upper = get_endpoints(ConformalForecaster(horizon=7).fit(y))
    assert (lower >= 0).all()
    assert (upper < 10).all()
    assert get_endpoints(ConformalForecaster(bounds=(None, None)).fit(y))[0, 0] < 0


def test_state_size_does_not_grow_with_the_history():
    y = draw_series(1600)
    forecaster = ConformalForecaster(season=7).fit(y[:100])
    size = len(pickle.dumps(forecaster))
    assert len(pickle.dumps(forecaster.update(y[100:]))) < size + 100


def test_missing_values_at_the_end_widen_a_random_walk_s_interval():
    y = np.random.default_rng(0).normal(size=300).cumsum()
    forecaster = ConformalForecaster(season=1).fit(y)
    width = np.ptp(get_endpoints(forecaster))
    assert 2 < np.ptp(get_endpoints(forecaster.update([np.nan] * 8))) / width < 4


def test_levels_are_nested_and_quantiles_increase():
    forecaster = ConformalForecaster(horizon=3, alpha=[0.1, 0.5, 0.11]).fit(draw_series(200))
    wide, narrow, middle = forecaster.update(draw_series(100, 1)).predict_interval()
    means = forecaster.predict()
    ordered = [
        wide.lower,
        middle.lower,
        narrow.lower,
        means,
        narrow.upper,
        middle.upper,
        wide.upper,
    ]
    assert (np.diff(ordered, axis=0) >= 0).all()
    assert (np.diff(forecaster.predict_quantiles([0.1, 0.5, 0.9])) > 0).all()
    assert_array_equal(forecaster.predict_interval(0.5).lower, narrow.lower)
    with pytest.raises(InputError, match="tracks alpha"):
        forecaster.predict_interval(0.2)


@pytest.mark.parametrize(
    ("frequency", "season", "zone"),
    [
        ("D", 7, None),
        ("B", 5, None),
        ("D", 7, "Europe/Paris"),
        ("h", 24, "Europe/Paris"),
        ("bh", 8, None),
        ("W", 52, None),
        ("MS", 12, None),
        ("ME", 12, None),
        ("QS", 4, None),
        ("YE", 1, None),
    ],
)
def test_shuffled_times_with_gaps_equal_the_ordered_grid(frequency, season, zone):
    times = pd.date_range("2024-03-27", periods=166, freq=frequency, tz=zone)
    y = pd.Series(draw_series(166), times)
    y.iloc[[17, 60, 61, 152]] = np.nan
    forecaster = ConformalForecaster(horizon=6).fit(y[:150].dropna().sample(frac=1, random_state=0))
    forecaster.update(y[150:152].to_numpy()).update(y[152:157].dropna()[::-1])
    forecaster.update(y[157:160].to_numpy())
    expected = ConformalForecaster(horizon=6, season=season).fit(y[:150].to_numpy())
    assert_array_equal(get_endpoints(forecaster), get_endpoints(expected.update(y.values[150:160])))
    assert list(forecaster.predict_interval().to_frame().index) == list(times[160:])


@pytest.mark.parametrize(
    "times",
    [
        pd.period_range("2001-01", periods=62, freq="M"),
        pd.period_range("2001-01", periods=62, freq="W"),
        pd.Index(1950 + 5 * np.arange(62)),
        pd.Index(np.round(1990 + np.arange(62) / 12, 3)),
    ],
)
def test_periods_and_numbers_continue(times):
    index = ConformalForecaster(horizon=2).fit(draw_series(60), times[:60]).predict_interval().index
    assert index.dtype == times.dtype
    if times.dtype.kind == "f":
        assert_allclose(index, times[60:], atol=2e-3)
    else:
        assert index.equals(times[60:])


@pytest.mark.parametrize(("frequency", "expected"), [("BME", "2025-01-31"), ("BMS", "2025-01-01")])
def test_business_days_of_a_month_are_monthly(frequency, expected):
    times = pd.date_range("2020-01-01", periods=60, freq=frequency)
    forecaster = ConformalForecaster().fit(draw_series(60), times)
    assert (forecaster.season_, forecaster.predict_interval().index[0]) == (
        12,
        pd.Timestamp(expected),
    )


@pytest.mark.parametrize(
    "times",
    [
        pd.date_range(end="2028-04-28", periods=60, freq="BME"),
        pd.date_range(end="2028-07-03", periods=60, freq="BMS"),
        pd.date_range(end="2024-11-20", periods=200, freq="bh", tz="Europe/Berlin"),
        pd.date_range(end="2024-10-28 09:00", periods=150, freq="bh", tz="Europe/Berlin"),
        pd.date_range(end="2024-04-05", periods=60, freq="6h").tz_localize("Europe/Berlin"),
        pd.date_range(end="2024-04-05", periods=60, freq="6h", tz="Europe/Berlin"),
        pd.date_range("1700", periods=33, freq="10YS", unit="ns"),
    ],
    ids=["month-end", "month-start", "hours", "hours-at-change", "local", "elapsed", "decades"],
)
def test_future_times_follow_business_days_and_daylight_saving_time(times):
    forecaster = ConformalForecaster(horizon=3).fit(draw_series(len(times) - 3), times[:-3])
    assert forecaster.predict_interval().index.tolist() == times[-3:].tolist()
    assert forecaster.missing_count_ == 0


@pytest.mark.parametrize("frequency", ["B", "ME"])
def test_single_updates_keep_the_times_across_blocks(frequency):
    times = pd.date_range("2001-01-01", periods=190, freq=frequency, tz="Europe/Berlin")
    y = pd.Series(draw_series(190), times)
    forecaster = ConformalForecaster(horizon=2).fit(y[:30])
    for index in [*range(30, 170), *range(172, 188)]:
        forecaster.update(*((y.iloc[index], times[index]) if index % 3 else [y[index : index + 1]]))
        assert forecaster.predict_interval().index.tolist() == times[index + 1 :][:2].tolist()


def test_dates_as_text_or_as_an_index_level_are_times():
    y = pd.Series(draw_series(40), pd.date_range("2024-01-01", periods=40))
    expected = get_endpoints(ConformalForecaster().fit(y))
    for series in (y.set_axis(y.index.astype(str)), pd.concat({"shop": y})):
        assert_array_equal(get_endpoints(ConformalForecaster().fit(series[::-1])), expected)
    with pytest.raises(InputError, match="2024-01-01 is repeated"):
        ConformalForecaster().fit(pd.concat({"first": y, "second": y}))
    with pytest.raises(InputError, match="durations that is not sorted"):
        ConformalForecaster().fit(y.set_axis(y.index - y.index[0])[::-1])


def test_update_reads_pandas_na_as_missing():
    first, second = (ConformalForecaster().fit(draw_series(30)) for _ in range(2))
    assert_array_equal(get_endpoints(first.update(pd.NA)), get_endpoints(second.update(np.nan)))


def test_season_is_detected_only_where_there_is_one():
    walks = np.random.default_rng(0).normal(size=(30, 300)).cumsum(axis=1)
    assert sum(detect_season(walk) > 1 for walk in walks) <= 1
    assert [detect_season(draw_series(300, season=s) + walks[s]) for s in (4, 12)] == [4, 12]


DAYS = pd.date_range("2024-01-01", periods=40)


@pytest.mark.parametrize(
    ("options", "y", "times", "message"),
    [
        ({}, [], None, "too short: it has 0 values"),
        ({}, [np.nan] * 40, None, "too short: it has 0 values"),
        ({"horizon": 3}, draw_series(18), None, "has 18 values.*needs at least 19"),
        ({"model": Ridge()}, draw_series(12), None, "too short"),
        ({"model": Ridge(), "lags": 50}, draw_series(40), None, "too short"),
        ({}, [1, np.inf] * 20, None, "inf in row 1"),
        ({}, ["a"] * 40, None, "real numbers"),
        ({}, np.ones((40, 2)), None, "one series"),
        ({}, draw_series(40), DAYS[[0, *range(39)]], "2024-01-01 is repeated"),
        ({}, draw_series(40), DAYS.where(DAYS[3] != DAYS), "missing in row 3"),
        ({}, draw_series(40), [*range(39), 38.5], "not evenly spaced"),
        ({}, draw_series(40), [*range(39), 10**12], "longest gap"),
        ({}, draw_series(40), DAYS[:30], "40 values and times has 30"),
        ({}, draw_series(40), DAYS.astype(str), "pd.to_datetime"),
        ({"bounds": (0, 1)}, draw_series(40), None, "contradicts bounds"),
        ({"horizon": 10**6}, draw_series(40), None, "at most 1000"),
        ({"alpha": 0.001}, draw_series(40), None, "window of 999"),
        ({"lags": 3}, draw_series(40), None, "need a regressor"),
        ({"model": "arima"}, draw_series(40), None, "model must be"),
        ({"model": lambda y, h: np.nan}, draw_series(40), None, "NaN or infinite"),
    ],
)
def test_invalid_input_is_named(options, y, times, message):
    with pytest.raises(InputError, match=message):
        ConformalForecaster(**options).fit(y, times)


def test_shortest_history_gives_finite_intervals():
    assert np.isfinite(get_endpoints(ConformalForecaster(horizon=3).fit(draw_series(19)))).all()
    with pytest.raises(NotFittedError):
        ConformalForecaster().predict_interval()


class FailsOnLargeDrop(BaseEstimator):
    def fit(self, X, y):
        return self

    def predict(self, X):
        return np.where(X[:, 0] > 100, np.nan, 0)


@pytest.mark.parametrize(
    ("values", "times"), [([1.0], DAYS[-1:]), ([1.0, np.inf], None), ([50.0, -1e6], None)]
)
def test_refused_update_leaves_the_state_unchanged(values, times):
    forecaster = ConformalForecaster(FailsOnLargeDrop()).fit(draw_series(40), DAYS)
    untouched = copy.deepcopy(forecaster)
    with pytest.raises(InputError):
        forecaster.update(values, times)
    expected, result = (
        each.update([48.0, 51.0]).predict_interval() for each in (untouched, forecaster)
    )
    pd.testing.assert_frame_equal(result.to_frame(), expected.to_frame(), check_exact=True)


@pytest.mark.parametrize("name", ["linear", "ridge", "enbpi"])
def test_loaded_forecaster_continues_identically(name, tmp_path):
    y = pd.Series(draw_series(120), pd.bdate_range("2024-01-01", periods=120, tz="Europe/Paris"))
    forecaster = ConformalForecaster(horizon=2, **MODELS[name]).fit(y[:80]).update(y[80:90])
    forecaster.save_model(tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    expected, result = (each.update(y[90:]).predict_interval() for each in (forecaster, loaded))
    pd.testing.assert_frame_equal(result.to_frame(), expected.to_frame(), check_exact=True)
    assert result.guarantee == expected.guarantee
