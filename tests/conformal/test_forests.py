"""The shortcuts for trees and forests, against scikit-learn's own `fit` and `predict`."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import make_friedman1
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor

from conformal import ConformalRegressor
from conformal.learners.trees import fit_model, predict_model
from conformal.methods import JackknifePlusAB

X, Y = make_friedman1(90, 6, noise=1, random_state=0)
X, Y, QUERIES = X[:60], Y[:60], X[60:]


class RefittedForest(RandomForestRegressor):
    """A subclass gets no shortcut."""


@pytest.mark.parametrize(
    "model",
    [
        RandomForestRegressor(6),
        RandomForestRegressor(6, max_features="sqrt", max_samples=0.5, min_samples_leaf=0.05),
        RandomForestRegressor(6, bootstrap=False, max_features=2, max_leaf_nodes=9, n_jobs=1),
        RandomForestRegressor(6, criterion="absolute_error", ccp_alpha=0.05, max_samples=25),
        RandomForestRegressor(6, monotonic_cst=[1, 0, 0, 0, 0, -1], warm_start=True),
        RandomForestRegressor(6, criterion="poisson"),
        ExtraTreesRegressor(6),
        ExtraTreesRegressor(6, bootstrap=True, min_weight_fraction_leaf=0.1),
        DecisionTreeRegressor(max_features=3),
    ],
    ids=repr,
)
@pytest.mark.parametrize("case", ["plain", "weights", "missing"])
def test_fit_model_equals_fit(model, case):
    model, rows = clone(model).set_params(random_state=3), X.copy()
    params = {"sample_weight": 1 + X[:, 0]} if case == "weights" else {}
    if case == "missing" and model.monotonic_cst is None and model.criterion == "squared_error":
        rows[::7, 1] = np.nan
    expected = clone(model).fit(rows, Y, **params)
    fit_model(model, rows, Y, **params)
    assert repr(model) == repr(expected) and vars(model).keys() == vars(expected).keys()
    assert repr(getattr(model, "estimators_", 0)) == repr(getattr(expected, "estimators_", 0))
    assert_array_equal(model.feature_importances_, expected.feature_importances_)
    for queries in (QUERIES, rows):
        assert_array_equal(predict_model(model, queries), expected.predict(queries))


def test_invalid_input_gets_the_errors_of_scikit_learn():
    forest = RandomForestRegressor(3, random_state=0)
    with pytest.raises(ValueError, match="too large"), np.errstate(over="ignore"):
        fit_model(clone(forest), X * 1e300, Y)
    with pytest.raises(ValueError, match="expecting 6 features"):
        predict_model(clone(forest).fit(X, Y), X[:, :2])
    for method in ("cv+", "jackknife+ab"):
        for name in ("max_depth", "max_samples", "n_estimators"):
            with pytest.raises(ValueError, match=name):
                ConformalRegressor(clone(forest).set_params(**{name: -1}), method).fit(X, Y)


@pytest.mark.parametrize("score", ["absolute", "normalized"])
def test_cv_plus_equals_plain_refits(score):
    actual, expected = (
        ConformalRegressor(forest(4), "cv+", score=score, random_state=0)
        .fit(X, Y)
        .predict_interval(QUERIES)
        for forest in (RandomForestRegressor, RefittedForest)
    )
    assert_array_equal([actual.lower, actual.upper], [expected.lower, expected.upper])


@pytest.mark.parametrize(("max_samples", "size"), [(None, 60), (0.5, 30), (20, 20)])
def test_forest_bags_equal_the_literal_algorithm(max_samples, size):
    forest = RandomForestRegressor(max_samples=max_samples, min_samples_leaf=2, max_features=3)
    model = ConformalRegressor(forest, JackknifePlusAB(6), shuffle=False, random_state=0).fit(X, Y)
    bags, seeds = model.calibration_.subsets.bags, [t.random_state for t in model.ensemble_.models]
    assert bags.shape[1] == size and len(set(seeds)) == len(bags)
    trees = [
        DecisionTreeRegressor(min_samples_leaf=2, max_features=3, random_state=seed).fit(
            X, Y, np.bincount(bag, minlength=60)
        )
        for bag, seed in zip(bags, seeds, strict=True)
    ]
    predictions = np.array([tree.predict(np.r_[X, QUERIES]) for tree in trees])
    means = np.array([predictions[(bags != row).all(axis=1)].mean(axis=0) for row in range(60)])
    errors = np.abs(Y - means.diagonal())[:, None]
    intervals, rank = model.predict_interval(QUERIES), 55  # ceil(0.9 * 61)
    assert_allclose(intervals.upper, np.sort(means[:, 60:] + errors, axis=0)[rank - 1])
    assert_allclose(intervals.lower, np.sort(means[:, 60:] - errors, axis=0)[-rank])
    assert_allclose(model.predict(QUERIES), predictions[:, 60:].mean(axis=0))


@pytest.mark.parametrize(
    ("options", "method", "score", "params"),
    [
        ({"bootstrap": False}, JackknifePlusAB(4), "auto", {}),
        ({"min_samples_leaf": 0.1}, JackknifePlusAB(4), "auto", {}),
        ({}, JackknifePlusAB(4, size=30), "auto", {}),
        ({}, JackknifePlusAB(4), "normalized", {}),
        ({}, JackknifePlusAB(4), "auto", {"sample_weight": 1 + X[:, 0]}),
        ({}, JackknifePlusAB(4), "auto", {"groups": np.arange(60) // 2}),
    ],
)
def test_other_options_refit_a_forest_on_each_bag(options, method, score, params):
    actual, expected = (
        ConformalRegressor(forest(2, **options), method, score=score, random_state=0)
        .fit(X, Y, **params)
        .predict(QUERIES)
        for forest in (RandomForestRegressor, RefittedForest)
    )
    assert_array_equal(actual, expected)


def test_a_tree_does_not_depend_on_a_row_outside_its_bag():
    frame = pd.DataFrame(X).assign(town=np.array(list("abc"))[np.arange(60) % 3])
    frame.iloc[1::5, 0] = np.nan
    changed, queries = frame.copy(), frame.iloc[1:20]
    changed.iloc[0] = [0.99, np.nan, 0.5, 0.5, 0.5, 0.5, "b"]
    models = [
        ConformalRegressor(
            RandomForestRegressor(), JackknifePlusAB(4), shuffle=False, random_state=0
        ).fit(rows, y)
        for rows, y in ((frame, Y), (changed, np.r_[30, Y[1:]]))
    ]
    first, second = (
        m.ensemble_.predict(m._preparation.prepare(queries, impute=False).table).mean
        for m in models
    )
    assert_array_equal((first == second).all(axis=0), models[0].calibration_.subsets.lacks[:, 0])


def test_forest_bags_cover_with_a_binomial_number_of_trees():
    coverages, counts = [], []
    for seed in range(40):
        rows, y = make_friedman1(130, 5, noise=1, random_state=seed)
        forest = RandomForestRegressor(random_state=0)
        model = ConformalRegressor(forest, JackknifePlusAB(5), random_state=seed, n_jobs=1)
        intervals = model.fit(rows[:30], y[:30]).predict_interval(rows[30:], alpha=0.2)
        coverages.append(np.mean((intervals.lower <= y[30:]) & (y[30:] <= intervals.upper)))
        counts.append(len(model.ensemble_.models))
    assert 0.76 < np.mean(coverages) < 0.9
    # Binomial(80, 0.374) has mean 30 and standard deviation 4.3.
    assert 28 < np.mean(counts) < 32 and 3 < np.std(counts) < 6


def test_forest_bags_survive_saving(tmp_path):
    pytest.importorskip("skops")
    from conformal import load_model
    from conformal.persistence.trust import UntrustedTypesError

    model = ConformalRegressor(RandomForestRegressor(), JackknifePlusAB(2), random_state=0)
    model.fit(X, Y).save_model(tmp_path / "model")
    try:
        loaded = load_model(tmp_path / "model")
    except UntrustedTypesError as error:
        loaded = load_model(tmp_path / "model", trusted=error.names)
    assert_array_equal(loaded.predict(QUERIES), model.predict(QUERIES))
    assert_array_equal(loaded.calibration_.scores, model.calibration_.scores)
