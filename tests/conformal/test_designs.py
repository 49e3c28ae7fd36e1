"""Blocks, groups and strata, against literal refits and the bound that they rest on."""

from fractions import Fraction
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor

from conformal import ConformalRegressor, as_learner, metrics
from conformal.bounds import marginal
from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.learners.refit import Refit
from conformal.methods import METHODS
from conformal.plans import Bags, HoldOut, KFold, LeaveOneOut, draw_subsets
from conformal.quantile import QuantileLevel
from conformal.schema import Schema

pytestmark = pytest.mark.filterwarnings("ignore::conformal.errors.DataWarning")


def create_frame(row_count, seed=0):
    rng = np.random.default_rng(seed)
    level, x = rng.integers(6, size=row_count), rng.normal(size=row_count)
    y = level + x + rng.normal(size=row_count)
    x[rng.random(row_count) < 0.2] = np.nan
    return pd.DataFrame({"level": [f"L{i}" for i in level], "x": x}), y


def create_grouped(rng, group_count):
    groups = np.arange(group_count).repeat(rng.integers(1, 8, group_count))
    X = rng.normal(size=(group_count, 2))[groups] + 0.05 * rng.normal(size=(len(groups), 2))
    return X, 3 * rng.normal(size=group_count)[groups] + 0.3 * rng.normal(size=len(groups)), groups


@pytest.mark.parametrize("sizes", [(4,), (2, 3), (3, 3), (1, 2, 2)])
def test_no_tournament_exceeds_the_block_bound(sizes):
    """In each block, its rows and the new row are in random order in any tournament."""
    win_counts = []
    for size in sizes:
        pairs = list(combinations(range(size + 1), 2))
        winners = product(*pairs)
        win_counts.append({tuple(np.sort(np.bincount(w, minlength=size + 1))) for w in winners})
    row_count = sum(sizes)
    for threshold in range(row_count // 2 + 1):
        # A miss needs at most `threshold` rows with a score as large as the new row's.
        alpha = (threshold + 1) / (row_count + 1)
        bound = marginal.blocks(row_count, max(len(sizes), 2), alpha).threshold
        for tournaments in product(*win_counts):
            # All couplings of the blocks are covered by the mean of the smallest sums.
            total = np.zeros(np.prod([size + 1 for size in sizes]))
            for losses in tournaments:
                total += np.repeat(losses, len(total) // len(losses))
            assert (total <= threshold).mean() <= bound + 1e-12


@pytest.mark.parametrize("scaled", [False, True])
def test_each_block_equals_refits_on_the_encoding_of_the_other_block(scaled):
    X, y = create_frame(30)
    table = Schema.infer(X[:25]).read(X)
    ensemble = as_learner(Ridge(), scaled=scaled).fit_subsets(
        table[:25], y[:25], LeaveOneOut(), seed=0
    )
    held_out, queries = ensemble.held_out(), ensemble.predict(table[25:])
    assert np.bincount(held_out.blocks).tolist() == [13, 12]
    for block in (0, 1):
        is_member = held_out.blocks == block
        # Every possible category has an indicator, whether or not a training row has it.
        outside = X["x"][:25][~is_member]
        indicators = X[["level"]].to_numpy() == [f"L{i}" for i in range(9)]
        encoded = np.column_stack([indicators, X["x"].fillna(outside.median()), X["x"].isna()])
        refit = Refit(Ridge(), scaled=scaled).fit_subsets(
            encoded[:25], y[:25], LeaveOneOut(), seed=0
        )
        for name, expected in refit.held_out().get_arrays().items():
            assert_allclose(getattr(held_out, name)[is_member], expected[is_member])
            expected = getattr(refit.predict(encoded[25:]), name)
            assert_allclose(getattr(queries, name)[:, is_member], expected[:, is_member])


@pytest.mark.parametrize("plan", [KFold(3), HoldOut(), Bags(4)], ids=repr)
def test_other_plans_encode_each_subset_by_itself(plan):
    X, y = create_frame(30)
    table = Schema.infer(X).read(X)
    fast, slow = (
        learner.fit_subsets(table, y, plan, seed=0)
        for learner in (as_learner(Ridge()), Refit(Ridge()))
    )
    assert_allclose(fast.held_out().mean, slow.held_out().mean)
    assert_allclose(fast.predict(table).mean, slow.predict(table).mean)


def test_blocks_weaken_only_the_guarantee_of_minmax():
    X, y = create_frame(40)
    coverages = [
        ConformalRegressor(method=method).fit(rows, y).predict_interval(rows).guarantee.coverage
        for method in ("jackknife+", "minmax")
        for rows in (X, X[["x"]].fillna(0))
    ]
    assert coverages == pytest.approx([0.8, 0.8, 0.8, 0.9])


@given(seed=st.integers(0, 10**6), percent=st.integers(5, 45), is_equal=st.booleans())
def test_weighted_blocks_follow_the_averaged_p_value(seed, percent, is_equal):
    rng, alpha = np.random.default_rng(seed), Fraction(percent, 100)
    values, blocks = rng.normal(size=19), rng.permutation(np.arange(19) % 2)
    *weights, own = [1] * 20 if is_equal else rng.integers(1, 6, 20).tolist()
    weights = np.array(weights)

    def is_excluded_above(value):
        p_value = sum(
            Fraction(int((blocks == k).sum()) + 1, 21)
            * Fraction(int(2 * weights[(blocks == k) & (values > value)].sum()) + own, 2)
            / int(weights[blocks == k].sum() + own)
            for k in (0, 1)
        )
        return p_value <= alpha * 20 / 21 and own <= alpha * int(weights.sum() + own)

    expected = min([value for value in values if is_excluded_above(value)], default=np.inf)
    level = QuantileLevel.for_blocks(percent / 100, blocks, weights, np.array([own]))
    assert level.quantile(values) == expected
    assert not is_equal or expected == QuantileLevel.of(percent / 100, 19).quantile(values)


@pytest.mark.parametrize("regressor", [Ridge(), LinearRegression(), Ridge(fit_intercept=False)])
@pytest.mark.parametrize("column_count", [3, 80])
def test_leaving_groups_out_equals_refitting(regressor, column_count):
    rng = np.random.default_rng(0)
    _, y, groups = create_grouped(rng, 14)
    X = rng.normal(size=(len(y), column_count))
    X[:, 0] = groups == 3  # Least squares loses this column with the group.
    subsets = draw_subsets(LeaveOneOut(), len(y), 0, groups)
    fast, slow = (
        learner.fit_subsets(X, y, subsets, seed=0)
        for learner in (as_learner(regressor), Refit(regressor))
    )
    assert_allclose(fast.held_out().mean, slow.held_out().mean, atol=1e-7)
    assert_allclose(fast.predict(X).mean, slow.predict(X).mean, atol=1e-7)


@pytest.mark.parametrize("plan", [LeaveOneOut(), KFold(3), HoldOut(), Bags(5)], ids=repr)
def test_no_model_sees_the_group_that_it_predicts(plan):
    groups = np.random.default_rng(0).permutation(np.arange(9).repeat(np.arange(1, 10)))
    subsets = draw_subsets(plan, len(groups), 0, groups)
    for model in range(subsets.n_models):
        seen, unseen = (set(groups[rows]) for rows in (subsets.seen(model), subsets.unseen(model)))
        assert unseen and not seen & unseen and len(seen | unseen) == 9


@pytest.mark.parametrize("method", ["split", "jackknife+", "cv+", "minmax", "jackknife+ab"])
def test_groups_of_identical_rows_act_as_single_rows(method):
    rng = np.random.default_rng(0)
    X, y, groups = rng.normal(size=(30, 2)), rng.normal(size=30), np.arange(30).repeat(3)
    model = ConformalRegressor(LinearRegression(), method, shuffle=False, random_state=0)
    expected = model.fit(X, y).predict_interval(X)
    result = model.fit(X[groups], y[groups], groups=groups).predict_interval(X)
    assert_allclose(result.to_frame(), expected.to_frame())
    assert result.effective_rows == expected.effective_rows
    assert "from new groups" in result.guarantee


def test_groups_restore_coverage_for_new_groups():
    rng, coverages = np.random.default_rng(0), []
    for seed in range(25):
        (X, y, groups), (X_new, y_new, _) = create_grouped(rng, 25), create_grouped(rng, 60)
        model = ConformalRegressor(KNeighborsRegressor(2), "cv+", random_state=seed)
        results = [model.fit(X, y, labels).predict_interval(X_new) for labels in (None, groups)]
        coverages.append([metrics.coverage(y_new, r.lower, r.upper) for r in results])
    ungrouped, grouped = np.mean(coverages, axis=0)
    assert ungrouped < 0.6 and 0.87 < grouped < 0.96


def test_split_holds_out_groups_whatever_their_size():
    groups = np.r_[np.zeros(200, int), 1:20]
    X, model = np.random.default_rng(0).normal(size=(219, 1)), ConformalRegressor(method="split")
    sizes = [
        len(model.set_params(random_state=s).fit(X, X[:, 0], groups).calibration_.y)
        for s in range(40)
    ]
    assert 12 <= np.sum(np.array(sizes) > 200) <= 28


@pytest.mark.parametrize("method", METHODS)
def test_each_stratum_gets_its_own_width(method):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=240), "is_noisy": np.arange(240) % 2})
    y = X["x"] + rng.normal(size=240) * np.where(X["is_noisy"], 5, 0.5)
    by_name, by_function = (
        ConformalRegressor(method=method, by=by, random_state=0).fit(X, y).predict_interval(X[:6])
        for by in ("is_noisy", lambda rows: rows["is_noisy"].map({0: "quiet", 1: None}))
    )
    assert_array_equal(by_name.to_frame(), by_function.to_frame())
    widths = by_name.upper - by_name.lower
    assert widths[1::2].min() > 3 * widths[::2].max()
    assert method == "jackknife" or "within each stratum" in by_name.guarantee


def test_a_stratum_is_calibrated_on_its_own_rows_with_models_of_all_rows():
    rng = np.random.default_rng(0)
    X, y = np.column_stack([rng.normal(size=40), np.arange(40) < 19]), rng.normal(size=40)
    candidates = []
    for row in range(19):
        ridge = Ridge().fit(np.delete(X, row, 0), np.delete(y, row))
        candidates.append(ridge.predict(X[:1])[0] + abs(y[row] - ridge.predict(X[[row]])[0]))
    model = ConformalRegressor(by=1).fit(X, y)
    assert_allclose(model.predict_interval(X[:1]).upper, np.sort(candidates)[17])
    weighted = model.predict_interval(X[:1], likelihood_ratio=lambda rows: 9 - 8 * rows[:, 1])
    assert_allclose(weighted.upper, np.sort(candidates)[17])


@pytest.mark.parametrize("method", ["split", "jackknife+", "full"])
def test_unseen_and_small_strata_get_infinite_intervals_and_a_warning(method):
    X = pd.DataFrame({"region": ["north"] * 57 + ["east"] * 3, "x": np.cos(np.arange(60))})
    model = ConformalRegressor(method=method, by="region", random_state=0).fit(X, np.sin(range(60)))
    new = pd.DataFrame({"region": ["north", "east", "west"], "x": 0.0})
    with pytest.warns(InfiniteIntervalWarning, match="'west' is unseen.*'east' has under the 9"):
        assert np.isinf(model.predict_interval(new).upper).tolist() == [False, True, True]


def test_groups_that_span_strata_weigh_their_fraction_of_each():
    def draw(rng, group_count):
        # Most rows of stratum 1 come from the few noisy groups.
        is_noisy = (rng.random(group_count) < 0.08).repeat(10)
        X = (is_noisy | (np.arange(10 * group_count) % 10 == 0))[:, None] * 1.0
        return X, rng.normal(size=len(X)) * np.where(is_noisy, 20, 1)

    rng, coverages = np.random.default_rng(0), []
    for _ in range(10):
        (X, y), (X_new, y_new) = draw(rng, 400), draw(rng, 400)
        model = ConformalRegressor(method="split", by=0, random_state=0)
        is_member = X_new[:, 0] == 1
        result = model.fit(X, y, np.arange(4000) // 10).predict_interval(X_new[is_member])
        coverages.append(metrics.coverage(y_new[is_member], result.lower, result.upper))
    assert np.mean(coverages) > 0.88


def test_quantiles_follow_the_strata():
    rng = np.random.default_rng(0)
    X = np.arange(400)[:, None] % 2
    model = ConformalRegressor(by=0).fit(X, rng.normal(size=400) * (1 + 9 * X[:, 0]))
    quiet, noisy, pooled = np.ptp(model.predict_quantiles([[0], [1], [2]], [0.1, 0.9]), axis=1)
    assert quiet < pooled < noisy and noisy > 7 * quiet


@pytest.mark.parametrize(
    "method, groups, options, message",
    [
        ("full", np.arange(40) // 2, {}, 'no theorem for groups.*"jackknife\\+"'),
        ("split", np.arange(40) // 2, {"delta": 0.1}, "Drop delta"),
        ("split", np.arange(40) // 2, {"likelihood_ratio": len}, "Drop the ratio"),
        ("split", np.arange(39), {}, "one label for each of the 40 rows"),
        ("split", [None, *range(39)], {}, "The group is NaN in row 0"),
        ("split", ["a"] * 40, {}, "At least two groups"),
        ("split", "patient", {}, "must name a column"),
    ],
)
def test_groups_that_no_theorem_covers_are_refused(method, groups, options, message):
    X, y = create_frame(40)
    with pytest.raises(InputError, match=message):
        ConformalRegressor(method=method).fit(X, y, groups).predict_interval(X, **options)


def test_too_few_groups_give_infinite_intervals():
    X, y = create_frame(40)
    with pytest.warns(InfiniteIntervalWarning, match="9 groups are needed.*there are 6"):
        ConformalRegressor().fit(X, y, groups="level").predict_interval(X)
