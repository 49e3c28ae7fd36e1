"""Conditional coverage, and the test of exchangeability."""

from itertools import combinations, permutations

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from sklearn.linear_model import Ridge

from conformal import ConformalRegressor
from conformal.diagnostics import (
    assess_exchangeability,
    compute_coverage_by_group,
    compute_coverage_by_width,
    find_worst_slab,
)
from conformal.diagnostics.exchangeability import compute_statistics
from conformal.diagnostics.slab import search_slabs
from conformal.errors import InputError


def make_outcomes(is_covered):
    """Targets and intervals with the given outcomes."""
    return np.where(is_covered, 0.0, 2.0), (-np.ones(len(is_covered)), np.ones(len(is_covered)))


def test_coverage_by_group_matches_a_loop():
    rng = np.random.default_rng(0)
    y, upper = rng.normal(size=200), rng.uniform(1, 2, 200)
    groups = rng.choice(["a", "b", "all", "none", None], 200)
    upper[groups == "all"], y[groups == "none"] = np.inf, 9
    result = compute_coverage_by_group(y, (-upper, upper), groups, confidence=0.8)
    assert len(result) == 5
    for label, row in result.iterrows():
        rows = pd.isna(groups) if pd.isna(label) else groups == label
        count, total = int((np.abs(y) <= upper)[rows].sum()), int(rows.sum())
        interval = stats.binomtest(count, total).proportion_ci(0.8)
        expected = [total, count, count / total, *interval, 2 * upper[rows].mean(), label == "all"]
        assert_allclose(row, expected, atol=1e-9)


@pytest.mark.parametrize("library", ["pandas", "polars", "pyarrow"])
def test_coverage_by_group_accepts_frames_of_any_library(library):
    module = pytest.importorskip(library)
    pytest.importorskip("narwhals")
    make_frame = module.table if library == "pyarrow" else module.DataFrame
    labels = {"site": list("aabb"), "sex": [0, 0, 0, 1]}
    frame = make_frame({"y": [0, 5, 0, 0], "lower": [-1] * 4, "upper": [1] * 4, **labels})
    result = compute_coverage_by_group(frame["y"], frame, frame["site"])
    assert result["coverage"].to_dict() == {"a": 0.5, "b": 1}
    result = compute_coverage_by_group(frame["y"], frame, make_frame(labels))
    assert result["row_count"].to_dict() == {("a", 0): 2, ("b", 0): 1, ("b", 1): 1}


def test_intervals_are_checked_against_the_index_of_y():
    X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=60)})
    y = X["x"] * 1e3 + np.random.default_rng(1).normal(size=60)
    intervals = ConformalRegressor(Ridge(), "split", random_state=0).fit(X, y).predict_interval(X)
    assert compute_coverage_by_width(y, intervals)["row_count"].tolist() == [60]
    with pytest.raises(InputError, match="different orders"):
        compute_coverage_by_width(y[::-1], intervals)
    with pytest.raises(InputError, match=r"y and X .* different orders"):
        find_worst_slab(y, intervals, X[::-1])


@pytest.mark.parametrize(
    "widths, expected_counts",
    [
        (np.arange(1.0, 101), [20] * 5),
        (np.full(100, 0.3), [100]),
        (np.repeat([0.3, 0.7], [95, 5]), [95, 5]),
        (np.repeat([0.3, 0.7], [5, 95]), [5, 95]),
        (np.repeat([0.1, 0.7, np.inf], [50, 47, 3]), [50, 47, 3]),
        (np.full(100, np.inf), [100]),
    ],
)
def test_width_bins_keep_ties_together(widths, expected_counts):
    rng = np.random.default_rng(0)
    centres, widths = rng.normal(size=100) * 1e4, rng.permutation(widths)
    y = centres + rng.normal(0, 0.3, 100)
    result = compute_coverage_by_width(y, (centres - widths / 2, centres + widths / 2))
    assert result["row_count"].tolist() == expected_counts
    for row in result.itertuples():
        rows = (widths > row.minimum_width - 1e-6) | (widths == row.minimum_width)
        rows &= widths <= row.maximum_width + 1e-6
        assert row.coverage == pytest.approx((np.abs(y - centres) <= widths / 2)[rows].mean())


@pytest.mark.parametrize(
    "arguments, message",
    [
        (([1, 2], ([0, 0], [3, 3]), ["a"]), "groups has 1 rows, but y has 2"),
        (([1, 2], ([0, 0], [3, 3]), "region"), "one label for each row"),
        (([1, np.nan], ([0, 0], [3, 3]), [0, 1]), "NaN in row 1"),
        (([], ([], []), []), "at least one row"),
        (([1, 2], [0, 3], [0, 1]), "a tuple"),
        (([1], pd.DataFrame({"low": [0], "high": [2]}), [0]), "Name two of them"),
    ],
)
def test_invalid_coverage_arguments_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        compute_coverage_by_group(*arguments)


@pytest.mark.parametrize("decimals", [0, 6])
def test_slab_search_matches_brute_force(decimals):
    rng = np.random.default_rng(0)
    projections, is_covered = rng.normal(size=(10, 30)).round(decimals), rng.random(30) < 0.6
    slabs = search_slabs(projections, is_covered, 6)
    for values, (objective, low, high) in zip(projections, slabs, strict=True):
        masks = [(a < values) & (values <= b) for a, b in combinations([-9, *np.unique(values)], 2)]
        expected = min(is_covered[mask].mean() for mask in masks if mask.sum() >= 6)
        is_inside = (low < values) & (values <= high)
        assert is_inside.sum() >= 6
        assert_allclose([objective, is_covered[is_inside].mean()], expected, atol=1e-9)


def test_worst_slab_is_unbiased_when_coverage_is_uniform():
    rng, results = np.random.default_rng(0), []
    for _ in range(60):
        outcomes = make_outcomes(rng.random(400) < 0.9)
        results.append(find_worst_slab(*outcomes, rng.normal(size=(400, 4)), direction_count=30))
    assert np.mean([result.coverage for result in results]) == pytest.approx(0.9, abs=0.025)
    assert sum(result.coverage_upper < 0.9 for result in results) <= 4


@pytest.mark.parametrize("region", ["oblique", "category", "missing"])
def test_worst_slab_finds_an_undercovered_region(region):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"a": rng.normal(size=2000), "b": 1e3 * rng.normal(size=2000)})
    X["town"], X["c"] = rng.choice(list("uvwxy"), 2000), rng.choice([1, 2, 3, 4, np.nan], 2000)
    regions = {"category": X["town"] == "w", "missing": X["c"].isna()}
    is_bad = regions.get(region, X["a"] + X["b"] / 1e3 > 1.2).to_numpy()
    is_covered = rng.random(2000) < np.where(is_bad, 0.5, 0.98)
    result = find_worst_slab(*make_outcomes(is_covered), X)
    assert result.coverage_upper < 0.75 and is_bad[result.is_inside].mean() > 0.75
    assert result.coverage == is_covered[result.is_inside & result.is_evaluation].mean()


def test_worst_slab_handles_constant_columns_and_refuses_too_few_rows():
    result = find_worst_slab(*make_outcomes(np.ones(20, bool)), np.full((20, 2), 0.1))
    assert (result.coverage, result.row_count) == (1, 10)
    with pytest.raises(InputError, match="at least 20 rows"):
        find_worst_slab(*make_outcomes(np.ones(19, bool)), np.ones((19, 2)))


def test_exchangeability_statistics_match_their_definitions():
    ranks = np.random.default_rng(0).permutation(12) - 5.5
    ranks /= np.linalg.norm(ranks)
    fitted = np.polyval(np.polyfit(np.arange(12), ranks, 2), np.arange(12))
    shifts = [
        abs(ranks[:k].mean() - ranks[k:].mean()) / np.sqrt(1 / k + 1 / (12 - k))
        for k in range(1, 12)
    ]
    serial = abs(sum(ranks[i] * ranks[i + 1] for i in range(11)))
    assert_allclose(compute_statistics(ranks[None])[0], [fitted @ fitted, max(shifts), serial])


@pytest.mark.parametrize("values", [[1, 2, 3, 4, 5, 6], [0, 0, 1, 2, np.inf, np.inf]])
def test_exchangeability_p_value_is_valid_over_all_orders(values):
    p_values = np.array(
        [
            assess_exchangeability(order, permutation_count=39, random_state=seed).p_value
            for seed, order in enumerate(permutations(values))
        ]
    )
    assert np.mean(p_values <= 0.1) < 0.125
    assert 0.2 < np.mean(p_values <= 0.3) < 0.34


@pytest.mark.parametrize("alternative", ["drift", "level_shift", "serial_dependence"])
def test_exchangeability_test_has_power(alternative):
    time, rejection_count = np.linspace(0, 1, 200), 0
    for noise in np.random.default_rng(0).normal(size=(20, 201)):
        scores = {
            "drift": noise[1:] + 1.2 * time,
            "level_shift": noise[1:] + 1.2 * (time > 0.9),
            "serial_dependence": noise[1:] + 0.4 * noise[:-1],
        }[alternative]
        result = assess_exchangeability(scores, permutation_count=199)
        rejection_count += max(result.p_value, getattr(result, f"{alternative}_p_value")) <= 0.05
    assert rejection_count >= 17


def test_constant_scores_have_a_p_value_of_one():
    assert assess_exchangeability(np.ones(10)).p_value == 1


@pytest.mark.parametrize("method", ["split", "jackknife+", "cv+"])
def test_a_fitted_model_is_tested_in_the_original_row_order(method):
    X, noise = np.split(np.random.default_rng(0).normal(size=(200, 2)), 2, axis=1)
    model = ConformalRegressor(Ridge(), method, random_state=0)
    assert assess_exchangeability(model.fit(X, noise[:, 0])).p_value > 0.05
    assert assess_exchangeability(model.fit(X, noise[:, 0] * np.arange(200))).p_value < 0.01


@pytest.mark.parametrize(
    "scores, message",
    [
        (ConformalRegressor(), "Fit it first"),
        ([1, 2, 3], "at least 4"),
        (np.ones((5, 2)), "one column"),
        ([1, 2, np.nan, 4], "NaN in row 2"),
    ],
)
def test_invalid_scores_are_refused(scores, message):
    with pytest.raises(InputError, match=message):
        assess_exchangeability(scores)
