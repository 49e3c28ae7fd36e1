import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression, Ridge, RidgeCV

from conformal import as_learner
from conformal.learners import scaled_linear
from conformal.learners.linear import Linear
from conformal.learners.refit import Refit
from conformal.plans import AllRows, Bags, HoldOut, KFold, LeaveOneOut

REGRESSORS = [
    Ridge(2.0),
    Ridge(1e-3, fit_intercept=False),
    LinearRegression(),
    LinearRegression(fit_intercept=False),
]


def table(kind, n=14):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n + 4, {"wide": 30, "square": n, "saturated": n - 1}.get(kind, 4)))
    y = X[:, 0] + rng.normal(size=n + 4)
    match kind:
        case "collinear":
            X[:, 2], X[:, 3] = X[:, 0] - X[:, 1], 5
        case "nearly collinear":
            X[:, 2] = X[:, 0] + 1e-6 * X[:, 2]
        case "leverage one":
            X[:n, 3] = np.arange(n) == 5
        case "wide with repeats":
            X = rng.normal(size=(n + 4, 30))
            X[1] = X[0]
        case "offset":
            X, y = X + 1e3, y + 1e7
        case "uneven units":
            X *= [1e-3, 1, 1e4, 1e13]
        case "outlier":
            X[3] *= 1e4
        case "constant":
            X[:] = 3
    return X[:n], y[:n], X[n:]


def assert_same(regressor, plan, X, y, queries, scaled=False):
    fast = as_learner(regressor, scaled=scaled).fit_subsets(X, y, plan, seed=0)
    slow = Refit(regressor, 1, scaled).fit_subsets(X, y, plan, seed=0)
    assert not isinstance(fast, type(slow))
    for ours, theirs in zip(
        *((e.held_out(), e.predict(queries)) for e in (fast, slow)), strict=True
    ):
        assert_allclose(ours.mean, theirs.mean, rtol=1e-6, atol=1e-7)
        if scaled:
            assert_allclose(ours.scale, theirs.scale, rtol=1e-6, atol=1e-7)


@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
@pytest.mark.parametrize("regressor", REGRESSORS, ids=repr)
@pytest.mark.parametrize(
    "kind",
    [
        *("tall", "wide", "square", "saturated", "collinear", "nearly collinear", "leverage one"),
        *("wide with repeats", "offset", "uneven units", "outlier", "constant"),
    ],
)
@pytest.mark.parametrize("scaled", [False, True])
def test_leave_one_out_matches_refitting(regressor, kind, scaled):
    assert_same(regressor, LeaveOneOut(), *table(kind), scaled)


@pytest.mark.parametrize("n", [5, 6, 15])
@pytest.mark.parametrize("constant", [False, True])
def test_scales_match_refitting_in_chunks_and_with_no_error(n, constant, monkeypatch):
    monkeypatch.setattr(scaled_linear, "BLOCK", 3 * n)
    X, y, queries = table("tall", n)
    assert_same(Ridge(), LeaveOneOut(), X, np.full(n, 3.0) if constant else y, queries, scaled=True)


@pytest.mark.parametrize("regressor", REGRESSORS, ids=repr)
@pytest.mark.parametrize("plan", [AllRows(), HoldOut(), KFold(4), Bags(4)], ids=repr)
@pytest.mark.parametrize("kind", ["tall", "wide", "collinear", "nearly collinear", "offset"])
def test_other_plans_match_refitting(regressor, plan, kind):
    assert_same(regressor, plan, *table(kind))


@settings(max_examples=60)
@given(st.integers(2, 8), st.integers(1, 8), st.sampled_from(REGRESSORS), st.integers(0, 999))
def test_small_tables_of_indicators_match_refitting(n, p, regressor, seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(0, 2, size=(n + 2, p)).astype(float)
    assert_same(regressor, LeaveOneOut(), X[:n], rng.normal(size=n), X[n:])


@pytest.mark.parametrize("regressor", REGRESSORS, ids=repr)
@pytest.mark.parametrize("kind", ["tall", "wide", "square", "collinear", "offset"])
def test_the_closed_form_makes_no_fit(regressor, kind, monkeypatch):
    monkeypatch.setattr(type(regressor), "fit", lambda *_: pytest.fail("refitted"))
    X, y, _ = table(kind)
    assert np.isfinite(
        as_learner(regressor).fit_subsets(X, y, LeaveOneOut(), seed=0).held_out().mean
    ).all()


def test_a_huge_offset_in_the_features_costs_only_their_own_rounding():
    X, y, queries = table("tall")
    near, far = (
        Linear(Ridge()).fit_subsets(X + shift, y, LeaveOneOut(), seed=0).predict(queries + shift)
        for shift in (0, 1e9)
    )
    assert_allclose(far.mean, near.mean, atol=1e-6)


@pytest.mark.parametrize(
    "regressor",
    [
        Ridge(positive=True),
        Ridge(solver="sag"),
        Ridge(0),
        Ridge(np.array([1.0])),
        RidgeCV(),
        LinearRegression(positive=True),
        type("Custom", (Ridge,), {})(),
    ],
    ids=repr,
)
def test_options_outside_the_closed_form_are_refitted(regressor):
    assert isinstance(as_learner(regressor), Refit)


@pytest.mark.parametrize("odd", [9, 1e15])
def test_scales_match_refitting_where_one_target_makes_all_the_error(odd):
    X, y, queries = table("tall")
    y = np.where(np.arange(len(y)) == 2, odd, 0 if odd == 9 else y)
    fast, slow = (
        learner.fit_subsets(X, y, LeaveOneOut(), seed=0).predict(queries)
        for learner in (as_learner(Ridge(), scaled=True), Refit(Ridge(), 1, True))
    )
    assert_allclose(fast.scale, slow.scale, rtol=1e-6)
