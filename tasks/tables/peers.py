"""The usual learners that need more than scikit-learn's defaults to suit a table in any units."""

import warnings
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.compose import ColumnTransformer
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import RidgeCV
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, PolynomialFeatures, RobustScaler, StandardScaler
from sklearn.utils import Tags

from conformal.arrays import Floats, Table, chunks
from conformal.encoding import Encoder
from conformal.learner import Capabilities
from conformal.learners.inspection import get_capabilities, is_bare, is_frozen

_NUMERIC_STEPS = (Encoder, StandardScaler, MinMaxScaler, RobustScaler, PolynomialFeatures)
"""A pipeline that starts with one of these can take encoded floats in place of a DataFrame."""
GAUSSIAN_PROCESS_MAX_ROWS = 2000


class FloatPipeline(Pipeline):
    """A pipeline that declares float inputs.

    `ConformalRegressor` then reads the table itself, so its checks of rows and columns and its
    widening for unknown cells apply. A plain pipeline would get the DataFrame unchecked.
    """

    def get_capabilities(self) -> Capabilities:
        return replace(get_capabilities(Pipeline(self.steps)), inputs="floats")

    def fit(self, X: Table, y: Any = None, **params: Any) -> Self:
        super().fit(X, y, **params)
        self.is_fitted_ = True
        return self

    def __sklearn_is_fitted__(self) -> bool:
        # `Pipeline` asks its last step, which need not be a scikit-learn estimator.
        return hasattr(self, "is_fitted_")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = isinstance(self.steps[0][1], Encoder)
        return tags


def for_tables(learner: Any) -> Any:
    """The learner, declared to take floats unless it may need the DataFrame itself."""
    is_declared = hasattr(learner, "get_capabilities") or hasattr(learner, "fit_subsets")
    if is_declared or is_bare(learner) or is_frozen(learner):
        return learner
    if not isinstance(learner, Pipeline):
        return FloatPipeline([("regressor", learner)])
    selects_columns = any(isinstance(p, ColumnTransformer) for p in learner.get_params().values())
    if isinstance(learner.steps[0][1], _NUMERIC_STEPS) and not selects_columns:
        return FloatPipeline(learner.steps)
    return learner


def ridge() -> Pipeline:
    """On standardised columns, with the penalty chosen by leave-one-out within each fit."""
    # With its own `Encoder`, it also fits a DataFrame outside `ConformalRegressor`.
    pipeline = make_pipeline(Encoder(), StandardScaler(), RidgeCV(np.logspace(-3, 3, 13)))
    return FloatPipeline(pipeline.steps)


class GaussianProcess(RegressorMixin, BaseEstimator):
    """Matérn 5/2 plus noise, with a length scale for each column (ARD), tuned by evidence."""

    def get_capabilities(self) -> Capabilities:
        return Capabilities(("mean", "scale"), "floats", GAUSSIAN_PROCESS_MAX_ROWS)

    def fit(self, X: Table, y: Floats) -> Self:
        self.scaler_ = make_pipeline(Encoder(), StandardScaler())
        X = self.scaler_.fit_transform(X)
        smooth = kernels.Matern(np.full(X.shape[1], 2.0), (1e-2, 1e3), nu=2.5)
        kernel = kernels.ConstantKernel() * smooth + kernels.WhiteKernel(0.1)
        # A useless column's length scale is meant to end at its bound.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            self.process_ = GaussianProcessRegressor(kernel, normalize_y=True).fit(X, y)
        return self

    def predict(self, X: Table, return_std: bool = False) -> Any:
        X = self.scaler_.transform(X)
        # The kernel between all queries and the training rows may not fit in memory.
        parts = [
            self.process_.predict(X[rows], return_std=return_std)
            for rows in chunks(len(X), len(self.process_.X_train_))
        ]
        values = np.concatenate(parts, axis=-1)
        return tuple(values) if return_std else values

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
