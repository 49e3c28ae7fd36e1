import math
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from conformal import calibrate, prediction_intervals
from conformal.errors import InputError
from conformal.learner import Prediction
from conformal.methods import CVPlus, JackknifePlus, JackknifePlusAB
from conformal.quantile import get_minimum_row_count, upper_quantile

pytestmark = pytest.mark.filterwarnings("ignore::conformal.errors.InfiniteIntervalWarning")
INF = np.inf


def literal(values, alpha, weights, query_weight):
    """The definition, in exact arithmetic."""
    needed = (1 - Fraction(str(alpha))) * (sum(map(Fraction, weights)) + Fraction(query_weight))
    mass = 0
    for value, weight in sorted(zip(values, weights, strict=True)):
        mass += Fraction(weight)
        if mass >= needed:
            return value
    return INF


def both(values, *arguments):
    values = np.array(values, dtype=float)
    return -upper_quantile(-values, *arguments), upper_quantile(values, *arguments)


@pytest.mark.parametrize("alpha, ends", [(0.2, (2, 8)), (0.05, (-INF, INF)), (0.7, (7, 3))])
def test_unweighted_values(alpha, ends):
    assert both(range(1, 10), alpha) == ends


@pytest.mark.parametrize("alpha, ends", [(0.3, (2, 3)), (0.25, (1, 3)), (0.1, (-INF, INF))])
def test_weighted_values(alpha, ends):
    assert both([1, 2, 3], alpha, np.array([1.0, 2, 5]), 2.0) == ends


@pytest.mark.parametrize("n", [*range(1, 40), 99, 999, 99_999])
def test_ranks_are_exact_and_equal_weights_change_nothing(n):
    values = np.arange(1.0, n + 1)
    for percent in (1, 5, 6, 10, 20, 30, 70, 95):
        rank = math.ceil(Fraction(100 - percent, 100) * (n + 1))
        expected = rank if rank <= n else INF
        assert upper_quantile(values, percent / 100) == expected
        assert upper_quantile(values, percent / 100, np.full(n, 0.01), 0.01) == expected
        assert (n >= get_minimum_row_count(percent / 100)) == (rank <= n)


@given(
    st.lists(st.tuples(st.integers(-5, 5), st.integers(0, 7)), max_size=20),
    st.integers(0, 9),
    st.integers(1, 99),
)
def test_ties_and_zero_weights_follow_the_definition(rows, query_weight, percent):
    values, weights = np.array([*rows, (0, 1)], dtype=float).T
    expected = literal(values, percent / 100, weights, query_weight)
    assert upper_quantile(values, percent / 100, weights, query_weight) == expected
    assert (
        upper_quantile(values[None], percent / 100, weights, np.array([query_weight])) == expected
    )


@given(
    seed=st.integers(0, 10**6),
    method=st.sampled_from([JackknifePlus(), CVPlus(3), JackknifePlusAB(6)]),
    spread=st.sampled_from([0, 1e-15, 0.01, 1, 100]),
    alpha=st.sampled_from([0.05, 0.1, 0.25, 0.8]),
    scaled=st.booleans(),
    weighted=st.booleans(),
    ties=st.booleans(),
)
def test_windows_equal_the_quantile_of_every_candidate(
    seed, method, spread, alpha, scaled, weighted, ties
):
    rng, n = np.random.default_rng(seed), 39
    subsets = method.plan.draw(n, seed)
    y = rng.normal(size=n).round(0 if ties else 12)
    shape = (5, subsets.n_models)
    mean = 7 + spread * rng.normal(size=shape) * np.array([[0.1], [1], [1], [1], [30]])
    scale = np.exp(min(spread, 1) * rng.normal(size=shape)) if scaled else np.ones(shape)
    w, wq = rng.integers(0, 4, n) + 0.0, rng.integers(0, 9, 5) + 0.0
    options = {"weights": w, "query_weights": wq} if weighted else {}
    score = "normalized" if scaled else "absolute"
    calibration = calibrate(subsets, y, Prediction(np.zeros(n), np.ones(n)), score)
    found = prediction_intervals(method, calibration, Prediction(mean, scale), alpha, **options)
    serving = [[m for m in range(shape[1]) if i in subsets.unseen(m)] for i in range(n)]
    for q in range(5):
        centre = np.array([mean[q, ms].mean() if ms else 0 for ms in serving])
        reach = [scale[q, ms].mean() * abs(y[i]) if ms else INF for i, ms in enumerate(serving)]
        weights = (w, wq[q]) if weighted else ([1] * n, 1)
        upper, lower = (sign * literal(reach + sign * centre, alpha, *weights) for sign in (1, -1))
        expected = [lower, upper] if lower <= upper else [(lower + upper) / 2] * 2
        assert_allclose([found.lower[q], found.upper[q]], expected, 1e-13, 1e-12)


def test_many_blocks_and_chunks_give_the_plain_quantile():
    rng, n = np.random.default_rng(0), 2100
    subsets, y = JackknifePlus().plan.draw(n, 0), rng.normal(size=n)
    mean = rng.normal(size=(2000, n)) * rng.exponential(0.1, size=(2000, 1))
    w, wq = rng.exponential(size=n), rng.exponential(50, size=2000)
    calibration = calibrate(subsets, y, Prediction(np.zeros(n)))
    for weights in ((None, None), (w, wq)):
        options = dict(zip(("weights", "query_weights"), weights, strict=True))
        found = prediction_intervals("jackknife+", calibration, Prediction(mean), **options)
        assert_array_equal(found.upper, upper_quantile(mean + np.abs(y), 0.1, *weights))


def test_stored_predictions_of_the_wrong_shape_are_refused():
    subsets = CVPlus(3).plan.draw(20, 0)
    with pytest.raises(InputError, match="20 held-out"):
        calibrate(subsets, np.zeros(20), Prediction(np.zeros(19)))
    with pytest.raises(InputError, match="need a scale"):
        calibrate(subsets, np.zeros(20), Prediction(np.zeros(20)), "normalized")
    calibration = calibrate(subsets, np.zeros(20), Prediction(np.zeros(20)))
    with pytest.raises(InputError, match=r"shape \(queries, 3\)"):
        prediction_intervals("cv+", calibration, Prediction(np.zeros((4, 20))))
    with pytest.raises(InputError, match="weights of the new rows"):
        prediction_intervals("cv+", calibration, Prediction(np.zeros((4, 3))), weights=np.ones(20))
