import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from mapie.regression import CrossConformalRegressor
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.ensemble import RandomForestRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor
from sklearn.utils.estimator_checks import parametrize_with_checks

from conformal import ConformalRegressor
from conformal.errors import InputError
from conformal.learners.refit import Refit
from conformal.methods import METHODS, CVPlus, Full, Split

RNG = np.random.default_rng(0)
X, NEW = RNG.normal(size=(43, 3)), RNG.normal(size=(7, 3))
Y = X[:, 0] + RNG.normal(size=43)


@parametrize_with_checks(
    [
        ConformalRegressor(),
        ConformalRegressor(Ridge(), "full"),
        ConformalRegressor(DecisionTreeRegressor(), CVPlus(2)),
    ]
)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("learner", [Ridge(), DecisionTreeRegressor(random_state=0)], ids=repr)
@pytest.mark.parametrize(
    "ours, cv, theirs",
    [
        ("jackknife+", LeaveOneOut(), "plus"),
        (CVPlus(5), KFold(5), "plus"),
        ("minmax", LeaveOneOut(), "minmax"),
        ("jackknife", LeaveOneOut(), "base"),
    ],
)
def test_agrees_with_mapie(learner, ours, cv, theirs):
    mapie = CrossConformalRegressor(learner, [0.9, 0.8], method=theirs, cv=cv)
    expected = mapie.fit_conformalize(X, Y).predict_interval(NEW)[1]
    model = ConformalRegressor(learner, ours, shuffle=False).fit(X, Y)
    for level, alpha in enumerate([0.1, 0.2]):
        assert_allclose(model.predict_interval(NEW, alpha).to_frame(), expected[..., level])


def test_split_by_hand():
    model = ConformalRegressor(Ridge(), Split(0.25), shuffle=False).fit(X, Y)
    ridge = Ridge().fit(X[:32], Y[:32])
    reach = np.abs(Y[32:] - ridge.predict(X[32:])).max()
    assert_allclose(model.predict(NEW), ridge.predict(NEW))
    assert_allclose(model.predict_interval(NEW).upper, ridge.predict(NEW) + reach)


def test_a_frozen_model_is_only_calibrated():
    frame = pd.DataFrame(X, columns=["id", "b", "c"]).assign(id=range(43))
    ridge = Ridge().fit(frame, -Y)
    model = ConformalRegressor(FrozenEstimator(ridge), "split").fit(frame, Y)
    assert_allclose(model.predict(frame), ridge.predict(frame))


def test_score_is_both_an_option_and_the_r2_method():
    model = clone(ConformalRegressor(method="split").set_params(score="normalized"))
    assert model.get_params()["score"] == "normalized"
    assert model.fit(X, X[:, 0]).score(X, X[:, 0]) > 0.9
    assert model.score_.name == "normalized"
    assert cross_val_score(make_pipeline(StandardScaler(), model), X, X[:, 0], cv=2).min() > 0.8


@pytest.mark.parametrize("learner", [Ridge(), KNeighborsRegressor(20)], ids=repr)
def test_normalized_widths_follow_the_noise(learner):
    rng = np.random.default_rng(1)
    x = rng.uniform(0.1, 2, size=(600, 1))
    model = ConformalRegressor(learner, CVPlus(4), score="normalized", random_state=0)
    found = model.fit(x, x[:, 0] * rng.normal(size=600)).predict_interval([[0.3], [1.8]])
    quiet, loud = found.upper - found.lower
    assert loud > 2 * quiet


@pytest.mark.parametrize("method", ["split", "full"])
def test_a_learner_of_its_own_kind_with_no_scale_gets_a_scale_model(method):
    class Own(Ridge):
        def fit_subsets(self, X, y, plan, *, seed):
            return Refit(Ridge()).fit_subsets(X, y, plan, seed=seed)

    own, plain = (
        ConformalRegressor(learner, method, score="normalized", random_state=0).fit(X, Y)
        for learner in (Own(), Ridge())
    )
    assert_allclose(own.predict_interval(NEW[:1]).upper, plain.predict_interval(NEW[:1]).upper)


def test_sorted_rows_are_shuffled_and_the_seed_fixes_everything():
    order = Y.argsort()
    model = ConformalRegressor(RandomForestRegressor(3), "split", random_state=4)
    first, second = (clone(model).fit(X[order], Y[order]) for _ in range(2))
    assert_array_equal(first.predict_interval(NEW).upper, second.predict_interval(NEW).upper)
    assert abs(first.order_[:21].mean() - 21) < 6


@pytest.mark.parametrize("method", METHODS)
def test_no_queries_pickling_and_later_changes_to_the_table(method):
    rows, y = X.copy(), Y.copy()
    model = ConformalRegressor(Ridge(), method, random_state=0).fit(rows, y)
    options = {"alpha": 0.3, "likelihood_ratio": lambda rows: np.exp(rows[:, 0])}
    before = model.predict_interval(NEW[:2], **options)
    rows[:], y[:] = 0, 0
    after = pickle.loads(pickle.dumps(model)).predict_interval(NEW[:2], **options)
    assert_array_equal(before.upper, after.upper)
    assert pickle.loads(pickle.dumps(before)).guarantee.coverage == before.guarantee.coverage
    assert len(model.predict_interval(NEW[:0], **options)) == len(model.predict(NEW[:0])) == 0


@pytest.mark.parametrize(
    "method, least, words",
    [
        ("split", 0.9, "at least 90%"),
        ("minmax", 0.9, "at least 90%"),
        ("full", 0.9, "at least 90%"),
        ("jackknife+", 0.8, "at least 80% of new rows, typically 90%"),
        ("jackknife+ab", 0.8, "at least 80%"),
        ("cv+", 0.8 - 0.75 / 11, "at least 73.1%"),
        ("jackknife", None, "No guarantee"),
    ],
)
def test_every_result_names_its_guarantee(method, least, words):
    model = ConformalRegressor(method=method, random_state=0).fit(X[:40], Y[:40])
    guarantee = model.predict_interval(NEW).guarantee
    assert guarantee.coverage == pytest.approx(least)
    assert words in guarantee and not guarantee.approximate


@pytest.mark.parametrize(
    "act, message",
    [
        (lambda: ConformalRegressor(method="jacknife").fit(X, Y), "Choose from: split"),
        (lambda: ConformalRegressor(score="squared").fit(X, Y), "Unknown score"),
        (lambda: ConformalRegressor(Ridge).fit(X, Y), r"such as Ridge\(\)"),
        (lambda: ConformalRegressor("ridge").fit(X, Y), r"such as Ridge\(\)"),
        (lambda: ConformalRegressor().fit(X, Y[1:]), "43 rows but y has 42"),
        (lambda: ConformalRegressor().fit(X, ["a"] * 43), "one column of numbers"),
        (lambda: ConformalRegressor().fit(X, X), "one column of numbers"),
        (
            lambda: ConformalRegressor().fit(X, pd.Series([1, None] * 21 + [1], dtype="Int64")),
            "row 1",
        ),
        (lambda: ConformalRegressor().fit(X[:1], Y[:1]), "minimum of 2"),
        (lambda: ConformalRegressor().fit(X, Y).predict_interval(NEW, 90), "alpha must"),
        (lambda: ConformalRegressor().fit(X, Y).predict_interval(NEW, np.nan), "alpha must"),
        (lambda: ConformalRegressor().fit(X, Y).predict_interval(NEW, inflation=-1), "inflation"),
        (lambda: ConformalRegressor().fit(X, Y).predict_interval(NEW[:, :2]), "expecting 3"),
        (lambda: ConformalRegressor().fit(pd.DataFrame(X), Y).predict(pd.DataFrame(Y)), "lack"),
        (lambda: ConformalRegressor().fit([[1, "a"], [2, "b"]], [1, 2]), "as a DataFrame"),
        (lambda: ConformalRegressor(Refit(Ridge())).fit([[1], [np.inf]], [1, 2]), "inf in row 1"),
        (lambda: Full(grid=3), "grid must"),
    ],
)
def test_bad_input_gets_a_clear_message(act, message):
    with pytest.raises(InputError, match=message):
        act()


def test_importing_the_package_loads_no_heavy_library():
    code = "import sys, conformal.errors; sys.exit(bool({'numpy', 'sklearn'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
