"""The online methods: their update rules, and their long-run bounds on any sequence."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from conformal import ConformalForecaster
from conformal.errors import InputError
from conformal.online import ACI, PID, EnbPI, QuantileTracking, ThresholdTracker

METHODS = [ACI(step_size=0.02), QuantileTracking(step_size=0.2), PID()]


def draw_scores(kind, step, thresholds, rng):
    """Scores in [0, 5], except for "explosive". The adversaries see the thresholds."""
    if kind == "level shifts":
        return rng.uniform(size=len(thresholds)) + 4 * (step // 70 % 2)
    if kind == "explosive":
        return np.full(len(thresholds), 1.5**step)
    if kind == "always miss":
        return np.clip(thresholds + 1e-6, 0, 5)
    if kind == "always cover":
        return np.clip(thresholds, 0, 5)
    assert kind == "gaps"
    return np.full(len(thresholds), np.nan if step % 3 == 0 else 5.0 * (step // 50 % 2))


@pytest.mark.parametrize(
    "kind", ["level shifts", "explosive", "always miss", "always cover", "gaps"]
)
@pytest.mark.parametrize("method", METHODS, ids=lambda method: method.name)
@pytest.mark.parametrize(("horizon", "alpha"), [(1, 0.1), (4, 0.3)])
def test_excess_misses_stay_within_the_stated_bound_at_every_step(method, kind, horizon, alpha):
    rng = np.random.default_rng(0)
    tracker = ThresholdTracker(rng.uniform(size=(30, horizon)), method, alpha)
    issued, excess, step_count = [], np.zeros(horizon), 1000
    for step in range(step_count):
        issued.append(tracker.thresholds)
        due = np.array([issued[step - h][h] if step >= h else np.nan for h in range(horizon)])
        scores = draw_scores(kind, step, np.nan_to_num(due), rng)
        tracker.update(scores)
        excess += np.where(np.isnan(scores + due), 0, (scores > due) - alpha)
        assert excess.max() <= tracker.get_guarantee().max_excess_misses
    if (method.name, kind) != ("quantile-tracking", "explosive"):
        # The bound is far from vacuous, and coverage does not exceed the level by much either.
        assert tracker.get_guarantee().max_excess_misses < 0.14 * step_count
        assert np.abs(excess).max() < 0.14 * step_count


@pytest.mark.parametrize("method", [*METHODS, EnbPI()], ids=lambda method: method.name)
def test_thresholds_match_the_literal_recursion(method):
    scores, alpha = np.random.default_rng(1).exponential(size=700), 0.2

    def compute_quantile(values, level):
        rank = math.ceil((1 - level) * (len(values) + 1) - 1e-9)
        return [-np.inf, *sorted(values), np.inf][np.clip(rank, 0, len(values) + 1)]

    tracker = ThresholdTracker(scores[:50], method, alpha)
    level, tracked, total = alpha, compute_quantile(scores[:50], alpha), 0.0
    for step in range(50, 700):
        window = scores[max(step - 500, 0) : step]
        expected = compute_quantile(window, level if method.name == "aci" else alpha)
        if method.name == "quantile-tracking":
            expected = tracked
        elif method.name == "pid":
            limit = 2 * math.sqrt(step - 50 + 25)
            expected += 0.05 * total + 2 * math.tan(math.pi / 2 * total / limit)
        assert_allclose(tracker.thresholds, [expected])
        error = (scores[step] > expected) - alpha
        level, tracked, total = level - 0.02 * error, tracked + 0.2 * error, total + error
        tracker.update(scores[step])


@pytest.mark.parametrize("method", ["pid", "aci"])
@pytest.mark.parametrize("direction", [1, -1])
def test_forecaster_keeps_its_bound_when_values_avoid_the_intervals(method, direction):
    rng, horizon = np.random.default_rng(0), 2
    forecaster = ConformalForecaster(method=method, horizon=horizon, alpha=[0.1, 0.3])
    forecaster.fit(rng.exponential(size=60))
    issued, misses = [], np.zeros((2, horizon))
    for step in range(120):
        issued.append(forecaster.predict_interval())
        endpoint = (issued[-1][0].upper if direction > 0 else issued[-1][0].lower)[0]
        value = (
            float(endpoint + direction * (1 + 1e-6 * abs(endpoint)))
            if np.isfinite(endpoint)
            else 0.0
        )
        forecaster.update(value)
        for h in range(min(step + 1, horizon)):
            misses[:, h] += [not i.lower[h] <= value <= i.upper[h] for i in issued[step - h]]
    for intervals, counts in zip(forecaster.predict_interval(), misses, strict=True):
        limit = intervals.alpha * 120 + intervals.guarantee.max_excess_misses
        assert counts.max() <= limit < 120
    assert misses[0, 0] > 12


def test_enbpi_states_no_finite_bound_and_covers_stationary_scores():
    scores = np.random.default_rng(0).exponential(size=3000)
    tracker, miss_count = ThresholdTracker(scores[:100], "enbpi"), 0
    for score in scores[100:]:
        miss_count += score > tracker.thresholds[0]
        tracker.update(score)
    assert abs(miss_count / 2900 - 0.1) < 0.015
    assert tracker.get_guarantee().coverage is None
    assert "No finite-sample guarantee" in tracker.get_guarantee()


@pytest.mark.parametrize(
    ("create", "message"),
    [
        (lambda: ThresholdTracker(np.ones(8)), "needs 9 scores"),
        (lambda: ThresholdTracker(np.ones(20), "spci"), "method must be one of"),
        (lambda: ThresholdTracker(np.ones((20, 2))).update(1.0), "Expected 2 scores"),
        (lambda: ACI(step_size=0), "step_size"),
        (lambda: PID(window=1), "window"),
    ],
)
def test_invalid_arguments_are_named(create, message):
    with pytest.raises(InputError, match=message):
        create()
