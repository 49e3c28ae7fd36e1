"""A scale for a regressor that has none."""

from copy import deepcopy
from typing import Any, Self

import numpy as np

from conformal.arrays import Floats, Table, copy_table, take_rows
from conformal.learners.fit_params import select_rows
from conformal.learners.outputs import predict_column
from conformal.learners.trees import fit_model

# This much of the mean error is added to every scale, so that one near zero cannot blow up a score.
FLOOR = 0.25
FEWEST_ROWS = 4


class WithScale:
    """An unfitted regressor, and a second copy of it that predicts the size of its errors.

    The errors come from two-fold cross-fitting within the rows given to `fit`: a forest's errors on
    its own training rows say little, and no other row may be looked at.
    """

    def __init__(self, regressor: Any) -> None:
        self.regressor = regressor

    def fit(self, X: Table, y: Floats, **params: Any) -> Self:
        self.mean = self._fit_copy(X, y, params)
        self.size, self.floor = None, 1.0
        if len(y) < FEWEST_ROWS:
            return self
        errors = np.empty(len(y))
        # Consecutive halves keep a bag's repeats of a row on one side.
        halves = slice(len(y) // 2), slice(len(y) // 2, None)
        for seen, unseen in (halves, halves[::-1]):
            model = self._fit_copy(take_rows(X, seen), y[seen], select_rows(params, seen, len(y)))
            errors[unseen] = np.abs(y[unseen] - predict_column(model, take_rows(X, unseen)))
        if errors.any():
            self.size, self.floor = self._fit_copy(X, errors, params), FLOOR * float(errors.mean())
        return self

    def predict(self, X: Table, return_std: bool = True) -> tuple[Floats, Floats]:
        mean = predict_column(self.mean, X)
        size = np.zeros(len(mean)) if self.size is None else predict_column(self.size, X)
        return mean, np.maximum(size, 0) + self.floor

    def _fit_copy(self, X: Table, y: Floats, params: dict[str, Any]) -> Any:
        model = deepcopy(self.regressor)
        fit_model(model, copy_table(X), y.copy(), **params)
        return model
