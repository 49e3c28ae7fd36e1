"""scikit-learn's trees and forests, fitted and evaluated without validating each tree's input.

On a small table, validation, cloning and joblib take three quarters of a forest's time. These
functions give the same fitted objects and predictions as `fit` and `predict`, which they call for
any other model or input.
"""

from copy import copy
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn import config_context
from sklearn.ensemble import ExtraTreesRegressor, RandomForestRegressor
from sklearn.tree import DecisionTreeRegressor, ExtraTreeRegressor

from conformal.arrays import Floats, Table

FORESTS = (RandomForestRegressor, ExtraTreesRegressor)
TREES = (DecisionTreeRegressor, ExtraTreeRegressor)
MAX_SERIAL_ROWS = 1000
"""On more rows, a forest whose `n_jobs` is set gains more from its own threads."""
MAX_SEED = np.iinfo(np.int32).max


def fit_model(model: Any, X: Table, y: Floats, **params: Any) -> None:
    """`model.fit(X, y, **params)`, for an unfitted model."""
    matrix = _to_tree_input(model, X)
    if matrix is None or model.criterion == "poisson" or not np.isfinite(y).all():
        model.fit(X, y, **params)
    elif type(model) in TREES:
        model.fit(matrix, y, **{"check_input": False, **params})
    elif not params and _has_reproducible_trees(model):
        _fit_forest(model, matrix, y)
    else:
        model.fit(X, y, **params)


def predict_model(model: Any, X: Table) -> Any:
    """`model.predict(X)`"""
    matrix = _to_tree_input(model, X)
    if matrix is None or not _accepts_matrix(model, matrix):
        return model.predict(X)
    trees = [model] if type(model) in TREES else model.estimators_
    total = np.zeros((len(matrix), 1))
    for tree in trees:
        total += tree.tree_.predict(matrix)
    return total[:, 0] / len(trees)


def _to_tree_input(model: Any, X: Table) -> NDArray[np.float32] | None:
    """X as the trees read it. None if the model or X needs scikit-learn's own validation."""
    if (
        type(model) not in FORESTS + TREES
        or getattr(model, "categorical_features", None) is not None
    ):
        return None
    if type(X) is not np.ndarray or X.ndim != 2 or X.dtype.kind not in "fiub" or not X.size:
        return None
    if len(X) > MAX_SERIAL_ROWS and getattr(model, "n_jobs", None) not in (None, 1):
        return None
    with np.errstate(over="ignore"):
        matrix = np.ascontiguousarray(X, dtype=np.float32)
    return matrix if np.isfinite(matrix).all() else None


def _accepts_matrix(model: Any, matrix: NDArray[np.float32]) -> bool:
    """Whether the model was fitted on one target and an array with these columns."""
    shape = getattr(model, "n_features_in_", None), getattr(model, "n_outputs_", None)
    return shape == (matrix.shape[1], 1) and not hasattr(model, "feature_names_in_")


def _has_reproducible_trees(forest: Any) -> bool:
    has_count = type(forest.n_estimators) is int and forest.n_estimators > 1
    return has_count and type(forest.random_state) is int and not forest.oob_score


def _fit_forest(forest: Any, X: NDArray[np.float32], y: Floats) -> None:
    """The forest validates its options and fits the first tree. The others are fitted here.

    As in scikit-learn, the forest's seed gives each tree's seed, and that seeds both the tree's
    bootstrap sample and its splits.
    """
    tree_count, n_jobs = forest.n_estimators, forest.n_jobs
    forest.n_estimators, forest.n_jobs = 1, None
    forest.fit(X, y)
    forest.n_estimators, forest.n_jobs = tree_count, n_jobs
    sample_size = len(forest.estimators_samples_[0])
    # Seeding a RandomState again takes a hundredth of the time of creating one.
    state, weights = np.random.RandomState(forest.random_state), None
    with config_context(skip_parameter_validation=True, assume_finite=True):
        for seed in state.randint(MAX_SEED, size=tree_count)[1:].tolist():
            if forest.bootstrap:
                state.seed(seed)
                weights = np.bincount(state.randint(0, len(y), sample_size), minlength=len(y))
            state.seed(seed)
            tree = copy(forest.estimators_[0])
            tree.random_state = state
            tree.fit(X, y, weights, check_input=False)
            tree.random_state = seed
            forest.estimators_.append(tree)
