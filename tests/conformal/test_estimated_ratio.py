"""The default shift classifier, and rows outside the training support."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LogisticRegression, Ridge

from conformal import ConformalRegressor, effective_sample_size, estimate_likelihood_ratio, metrics
from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.methods import METHODS
from conformal.novelty import compute_exceedance_p_value, compute_unseen_p_value
from conformal.support import Support

pytestmark = pytest.mark.filterwarnings("ignore::conformal.errors.InfiniteIntervalWarning")


def simulate_coverage(draw_rows, draw_targets, trial_count=12, **options):
    """The mean coverage and the mean fraction of infinite intervals."""
    results = []
    for seed in range(trial_count):
        rng = np.random.default_rng(seed)
        X, X_new = draw_rows(rng)
        model = ConformalRegressor(Ridge(), "jackknife+", random_state=0)
        model.fit(X, draw_targets(X, rng))
        ratio = estimate_likelihood_ratio(X, X_new, **options)
        result = model.predict_interval(X_new, likelihood_ratio=ratio)
        coverage = metrics.coverage(draw_targets(X_new, rng), result.lower, result.upper)
        results.append([coverage, np.isinf(result.upper).mean()])
    return np.mean(results, axis=0)


def draw_heteroscedastic_targets(X, rng):
    return X[:, 0] + (0.2 + np.abs(X[:, 0])) * rng.normal(size=len(X))


@pytest.mark.parametrize("column_count", [1, 20])
def test_default_classifier_corrects_a_shift_of_spread(column_count):
    def draw_rows(rng):
        X, X_new = rng.normal(size=(2, 400, column_count))
        X_new[:, 0] *= 2
        return X, X_new

    arguments = draw_rows, draw_heteroscedastic_targets
    coverage, infinite = simulate_coverage(*arguments, check_support=False)
    assert 0.88 < coverage < 0.94 and infinite < 0.15
    linear = LogisticRegression()
    assert simulate_coverage(*arguments, 3, classifier=linear, check_support=False)[0] < 0.82


def test_log_ratio_matches_gaussians_that_differ_in_mean_and_spread():
    rng = np.random.default_rng(0)
    ratio = estimate_likelihood_ratio(rng.normal(size=(4000, 1)), rng.normal(0.5, 1.5, (3000, 1)))
    x = np.linspace(-2, 2, 9)
    expected = x**2 / 2 - (x - 0.5) ** 2 / 4.5 - np.log(1.5)
    assert_allclose(np.log(ratio(x[:, None])), expected, atol=0.15)


@pytest.mark.parametrize("shifted_count, column_count", [(1, 50), (20, 20)])
def test_sparse_and_dense_mean_shifts_are_fully_corrected(shifted_count, column_count):
    shift = (np.arange(column_count) < shifted_count) / np.sqrt(shifted_count)
    corrections = []
    for seed in range(8):
        X, X_new = np.random.default_rng(seed).normal(size=(2, 300, column_count))
        weights = estimate_likelihood_ratio(X, X_new + shift)(X)
        corrections.append(np.average(X @ shift, weights=weights))
    assert np.mean(corrections) == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("row_count, column_count", [(40, 5), (200, 50), (30, 100)])
def test_effective_sample_size_stays_high_without_a_shift(row_count, column_count):
    tables = np.random.default_rng(0).normal(size=(20, 2, row_count, column_count))
    sizes = [effective_sample_size(estimate_likelihood_ratio(X, X_new)(X)) for X, X_new in tables]
    assert np.mean(sizes) > 0.8 * row_count


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("train_count, new_count", [(1, 1), (2, 1), (20, 1), (20, 2)])
def test_tiny_and_constant_tables_get_finite_weights(train_count, new_count):
    X = np.column_stack([np.arange(train_count + new_count), np.full(train_count + new_count, 0.1)])
    weights = estimate_likelihood_ratio(X[:train_count], X[train_count:])(X)
    assert ((weights > 0.01) & (weights < 100)).all()


def draw_extrapolated_rows(rng):
    return rng.uniform(0, 10, (200, 1)), rng.uniform(0, 15, (200, 1))


def draw_kinked_targets(X, rng):
    return X[:, 0] + 2 * np.maximum(X[:, 0] - 10, 0) + rng.normal(size=len(X))


def test_rows_outside_the_training_range_restore_coverage():
    arguments = draw_extrapolated_rows, draw_kinked_targets
    coverage, infinite = simulate_coverage(*arguments)
    assert infinite == pytest.approx(1 / 3, abs=0.03)
    assert (coverage - infinite) / (1 - infinite) == pytest.approx(0.9, abs=0.025)


@pytest.mark.parametrize("method", METHODS)
def test_exactly_the_unsupported_rows_get_infinite_intervals(method):
    rng = np.random.default_rng(0)
    X, X_new = draw_extrapolated_rows(rng)
    model = ConformalRegressor(Ridge(), method, random_state=0).fit(X, draw_kinked_targets(X, rng))
    ratio = estimate_likelihood_ratio(X, X_new)
    with pytest.warns(InfiniteIntervalWarning):
        result = model.predict_interval(X_new[:20], likelihood_ratio=ratio)
    assert_array_equal(np.isinf(result.upper), X_new[:20, 0] > X.max())


def test_unsupported_rows_do_not_change_the_other_weights():
    X, X_new = draw_extrapolated_rows(np.random.default_rng(0))
    expected = estimate_likelihood_ratio(X, X_new[X_new[:, 0] <= X.max()])
    assert_array_equal(estimate_likelihood_ratio(X, X_new)(X), expected(X))
    assert estimate_likelihood_ratio(X, X_new, check_support=False)(X_new).max() < 100


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_find_unsupported_names_the_rows_and_columns(library):
    module, rng = pytest.importorskip(library), np.random.default_rng(0)
    pytest.importorskip("narwhals")
    make_frame = module.table if library == "pyarrow" else module.DataFrame
    x, z = rng.uniform(size=(2, 2, 90))
    train = {"x": x[0], "z": z[0], "town": ["a", "b", None] * 30, "w": z[0]}
    new = {"town": ["a", "c", None] * 30, "z": z[1], "x": x[1] - 0.4}
    new["w"] = np.where(np.arange(90) < 30, np.nan, z[1])
    ratio = estimate_likelihood_ratio(make_frame(train), make_frame(new))
    expected = pd.DataFrame(
        {"x": new["x"] < x[0].min(), "town": [False, True, False] * 30, "w": np.arange(90) < 30}
    )
    pd.testing.assert_frame_equal(ratio.find_unsupported(make_frame(new)), expected)
    assert_array_equal(ratio(make_frame(new)) > 1e30, expected.any(axis=1))
    assert ratio.find_unsupported(make_frame(train)).shape == (90, 0)


def test_disjoint_target_rows_are_all_unsupported():
    X = np.random.default_rng(0).uniform(size=(50, 2))
    ratio = estimate_likelihood_ratio(X, X + 2)
    assert (ratio(X) == 1).all() and (ratio(X + 2) > 1e30).all()


def test_exchangeable_rows_are_supported():
    rng = np.random.default_rng(0)
    for train_count in [30, 100, 300] * 10:
        frame = pd.DataFrame({"skewed": rng.lognormal(0, 2, 400), "rare": rng.random(400) < 0.01})
        frame["level"] = rng.integers(train_count // 2, size=400).astype(str)
        train, new = frame[:train_count], frame[train_count:]
        assert len(Support.fit(train, new).find_supported_rows(new)) == len(new)


def test_gaussian_mean_shift_stays_mostly_finite():
    def draw_rows(rng):
        return rng.normal(size=(1000, 1)), rng.normal(1, size=(1000, 1))

    coverage, infinite = simulate_coverage(draw_rows, draw_heteroscedastic_targets, 3)
    assert coverage > 0.87 and infinite < 0.04


@pytest.mark.parametrize("count", range(5))
def test_exceedance_p_value_matches_enumeration(count):
    assignments = [set(new) for new in combinations(range(10), 4)]
    expected = np.mean(
        [sum(i > max(set(range(10)) - new) for i in new) >= count for new in assignments]
    )
    assert compute_exceedance_p_value(count, 4, 6) == pytest.approx(expected)
    assert compute_unseen_p_value(count, 4, np.array([3, 3])) == pytest.approx(expected)


@pytest.mark.parametrize("level_count, exponent", [(30, 0), (100, 0), (300, 1)])
def test_unseen_p_value_is_valid_for_independent_rows(level_count, exponent):
    probabilities = np.arange(1.0, level_count + 1) ** -exponent
    rng, p_values = np.random.default_rng(0), []
    for train, new in rng.multinomial(100, probabilities / probabilities.sum(), (400, 2)):
        p_values.append(compute_unseen_p_value(new[train == 0].sum(), 100, train[train > 0]))
    assert np.mean(np.array(p_values) <= 0.05) <= 0.07


def test_random_state_accepts_a_generator():
    X, X_new = np.random.default_rng(0).normal([[[0]], [[1]]], size=(2, 50, 2))
    first, repeated, other = (
        estimate_likelihood_ratio(X, X_new, random_state=np.random.default_rng(seed))(X)
        for seed in (1, 1, 2)
    )
    assert_array_equal(first, repeated)
    assert not np.array_equal(first, other)
    with pytest.raises(InputError, match="random_state must be"):
        estimate_likelihood_ratio(X, X_new, random_state="seed")
