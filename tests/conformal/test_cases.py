"""Small inputs that conformal libraries often get wrong."""

import tracemalloc

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyRegressor
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression, Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from conformal import ConformalRegressor
from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.methods import METHODS, CVPlus, JackknifePlusAB

ORIGIN = np.zeros((1, 1))
RNG = np.random.default_rng(0)
X = RNG.normal(size=(40, 2))
Y = X[:, 0] + RNG.normal(size=40)


def toy(n, method="jackknife+"):
    """It always predicts 0 and y = 1..n, so that an end is its own rank."""
    zero = DummyRegressor(strategy="constant", constant=0)
    model = ConformalRegressor(zero, method, random_state=0)
    return model.fit(np.ones((n, 1)), np.arange(1, n + 1))


def ends(model, rows, *arguments, **options):
    intervals = model.predict_interval(rows, *arguments, **options)
    return np.column_stack([intervals.lower, intervals.upper])


def fitted(learner, method, rows=X, y=Y, **options):
    return ConformalRegressor(learner, method, random_state=0, **options).fit(rows, y)


class Spoilt:
    """Predicts its first feature, and a given value where its second feature is 99."""

    def __init__(self, value):
        self.value = value

    def fit(self, X, y):
        pass

    def predict(self, X):
        X = np.asarray(X)
        return np.where(X[:, 1] == 99, self.value, X[:, 0])


@pytest.mark.filterwarnings(
    "error::conformal.errors.InfiniteIntervalWarning", "error::RuntimeWarning"
)
@pytest.mark.parametrize(
    "n, method, alpha, end",
    [
        (59, "jackknife+", 0.05, 57),
        (19, "jackknife+", 0.05, 19),
        *[(19, method, 0.1, 18) for method in ("jackknife+", "jackknife", "minmax")],
        (9, "jackknife+", 0.1, 9),
        (19, "jackknife+", 1 - np.float64(0.9), 18),
        (19, "jackknife+", np.float32(0.35), 13),
        (29, CVPlus(5), 0.1, 27),
    ],
)
def test_ranks(n, method, alpha, end):
    assert ends(toy(n, method), ORIGIN, alpha).tolist() == [[-end, end]]


def test_cv_plus_with_n_folds_is_jackknife_plus():
    assert_array_equal(ends(fitted(Ridge(), CVPlus(40)), X), ends(fitted(Ridge(), "jackknife+"), X))


@pytest.mark.parametrize("method", METHODS)
def test_too_few_rows_give_an_infinite_interval_and_say_how_many_are_needed(method):
    with pytest.warns(InfiniteIntervalWarning, match="9 rows are needed"):
        assert ends(toy(5, method), ORIGIN, 0.1).tolist() == [[-np.inf, np.inf]]


@pytest.mark.parametrize("unit", [1, 0.01, 1e-300, 1e300])
def test_each_query_has_its_own_weight(unit):
    with pytest.warns(InfiniteIntervalWarning, match="1 of 2 intervals"):
        found = ends(toy(19), [[1], [148]], likelihood_ratio=lambda rows: unit * rows[:, 0])
    assert found.tolist() == [[-18, 18], [-np.inf, np.inf]]


@pytest.mark.parametrize("bad, shown", [(np.nan, "NaN"), (np.inf, "inf")])
def test_a_value_that_is_not_finite_is_named_by_the_users_row(bad, shown):
    frame = pd.DataFrame(X, index=[f"r{i}" for i in range(40)])
    marked, spoil = X.copy(), np.arange(40) == 7
    marked[7, 1] = 99
    with pytest.raises(InputError, match=f"target is {shown} in row r7"):
        fitted(Ridge(), "cv+", frame, np.where(spoil, bad, Y))
    with pytest.raises(InputError, match=f"feature is {shown} in row 7"):
        fitted(Ridge(), "cv+", np.where(spoil[:, None], bad, X))
    with pytest.raises(InputError, match=f"prediction is {shown} in row 7"):
        fitted(Spoilt(bad), "cv+", marked)
    for method in METHODS:
        with pytest.raises(InputError, match=f"prediction is {shown} in row 7"):
            ends(fitted(Spoilt(bad), method), marked)
    with pytest.raises(InputError, match=f"weight is {shown} in row 7"):
        ends(fitted(Ridge(), "cv+"), X, likelihood_ratio=lambda _: np.where(spoil, bad, 1))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("learner", [Ridge(), KNeighborsRegressor(3)], ids=repr)
def test_intervals_shift_and_scale_with_float32_targets(learner, method):
    rows, y = X.astype(np.float32), (np.round(Y * 64) / 64).astype(np.float32)
    moved = ends(fitted(learner, method, rows, y / 4 + np.float32(1e4)), rows[:1])
    assert_allclose((moved - 1e4) * 4, ends(fitted(learner, method, rows, y), rows[:1]), atol=1e-8)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("learner", [Ridge(), LinearRegression()], ids=repr)
def test_a_constant_target_gives_that_constant(learner, method):
    found = ends(fitted(learner, method, y=np.full(40, 0.1)), X[:3])
    assert_allclose(found, 0.1, rtol=1e-15)
    assert_array_equal(found[:, 0], found[:, 1])


@pytest.mark.parametrize("method", ["split", "cv+", "full"])
def test_a_constant_target_under_normalized_scores(method):
    model = fitted(KNeighborsRegressor(2), method, y=np.full(40, 3.0), score="normalized")
    assert_allclose(ends(model, X[:1]), 3, rtol=1e-9)


def test_a_row_in_every_bag_counts_as_an_infinite_residual():
    model = toy(99, JackknifePlusAB(8))
    lost = model.order_[~model.calibration_.subsets.has_held_out_prediction] + 1
    assert 0 < len(lost) < 9
    assert ends(model, ORIGIN)[0, 1] == np.setdiff1d(np.arange(1, 100), lost)[89]


def test_no_bag_at_all_gives_infinite_intervals_and_still_predicts():
    models = (
        ConformalRegressor(Ridge(), JackknifePlusAB(1), random_state=s).fit(X, Y) for s in range(99)
    )
    model = next(model for model in models if not model.calibration_.subsets.n_models)
    assert_allclose(model.predict(X), Ridge().fit(X, Y).predict(X))
    with pytest.warns(InfiniteIntervalWarning, match="every bag"):
        assert np.isinf(ends(model, X)).all()


@pytest.mark.parametrize("method", [name for name in METHODS if name != "full"])
def test_other_levels_and_weights_need_no_further_fit(method, monkeypatch):
    model = fitted(KNeighborsRegressor(), method)
    monkeypatch.setattr(KNeighborsRegressor, "fit", lambda *_: pytest.fail("refitted"))
    wide, narrow = ends(model, X, 0.1), ends(model, X, 0.4)
    assert (np.diff(wide) > np.diff(narrow)).all()
    assert (ends(model, X, 0.4, likelihood_ratio=lambda r: np.exp(r[:, 0])) != narrow).any()
    assert_allclose(ends(model, X, 0.4, inflation=2), narrow + np.array([-2, 2]))


@pytest.mark.parametrize(
    "method, n, weighted",
    [("cv+", 20_000, False), ("cv+", 20_000, True), ("jackknife+", 2000, True)],
)
def test_memory_stays_bounded_for_20_000_queries(method, n, weighted):
    rng = np.random.default_rng(1)
    rows = rng.normal(size=(20_000, 3))
    ratio = (lambda r: np.exp(r[:, 0] / 2)) if weighted else None
    tracemalloc.start()
    try:
        model = fitted(Ridge(), method, rows[:n], rng.normal(size=n))
        found = ends(model, rows, likelihood_ratio=ratio)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 120e6
    assert_allclose(np.abs(found).mean(), 1.645, atol=0.1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("ratio", [None, lambda rows: np.exp(rows[:, 0] / 3)])
def test_queries_do_not_affect_each_other(method, ratio):
    model = fitted(Ridge(), method)
    singly = [ends(model, X[[q]], 0.2, likelihood_ratio=ratio) for q in range(9)]
    assert_allclose(ends(model, X[:9], 0.2, likelihood_ratio=ratio), np.vstack(singly), atol=1e-12)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("dtype", ["string", "category", object])
def test_rare_and_unseen_categories_give_finite_intervals(method, dtype):
    frame = pd.DataFrame({"x": X[:, 0], "kind": ["once", *"abc" * 13]}).astype({"kind": dtype})
    new = pd.DataFrame({"x": [0.0, 0.0], "kind": ["once", "never"]}).astype({"kind": dtype})
    assert np.isfinite(ends(fitted(LinearRegression(), method, frame), new)).all()


def test_pd_na_in_text_is_missing_and_other_columns_are_untouched():
    kinds = ["a", "b", None, "c"] * 10
    plain = pd.DataFrame({"x": X[:, 0], "kind": pd.Series(kinds, dtype=object)})
    with_na = plain.astype({"kind": "string"})
    before = with_na.copy()
    assert with_na["kind"][2] is pd.NA
    model = fitted(LinearRegression(), "jackknife+", with_na, 3 * X[:, 0])
    assert_allclose(ends(model, with_na), 3 * X[:, [0, 0]], atol=1e-9)
    assert_array_equal(ends(model, plain), ends(model, with_na))
    pd.testing.assert_frame_equal(with_na, before)


@pytest.mark.parametrize("method", METHODS)
def test_a_pipeline_that_selects_columns_by_name_gets_its_dataframe(method):
    frame = pd.DataFrame({"x": X[:, 0], "kind": list("ab" * 20)}, index=range(140, 100, -1))
    columns = make_column_transformer((OneHotEncoder(), ["kind"]), ("passthrough", ["x"]))
    y = X[:, 0] + 5 * (frame["kind"] == "b")
    model = fitted(make_pipeline(columns, Ridge(1e-6)), method, frame, y)
    found = model.predict_interval(frame[["kind", "x"]].iloc[:1]).to_frame()
    assert list(found.index) == [140]
    assert_allclose(found, y[140], atol=1e-3)


def test_a_model_that_reads_categories_itself_gets_them():
    frame = pd.DataFrame({"x": X[:, 0], "kind": pd.Categorical(list("ab" * 20))})
    model = fitted(HistGradientBoostingRegressor(max_iter=2), "split", frame)
    assert model.ensemble_.models[0].is_categorical_.tolist() == [False, True]
