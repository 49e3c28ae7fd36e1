"""Leave-one-out of `WithScale` in closed form, for ridge and least squares.

Without row i, one half of the rows is complete and the other is not. So the cross-fitted errors
come from one fit and from one set of leave-one-out fits, and the model of their size is a
leave-one-out fit whose labels differ from row to row.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.utils import check_array

from conformal.arrays import Floats, Table, chunks
from conformal.learner import Ensemble, Prediction
from conformal.learners.encoded import fit_encoded
from conformal.learners.linear import Linear, LinearModels, design_matrix
from conformal.learners.refit import Refit
from conformal.learners.ridge_svd import RidgeSVD
from conformal.learners.scale import FEWEST_ROWS, FLOOR
from conformal.plans import AllRows, LeaveOneOut, Plan
from conformal.schema import TypedTable
from conformal.subsets import Subsets

BLOCK = 2**19
"""Errors held at once."""
MINIMUM_FLOOR = 1e-8
"""Errors below this fraction of the targets' range drown in the rounding of a downdate."""


@dataclass(frozen=True)
class ScaledLinear:
    """Equal to `Refit(regressor, scaled=True)`, which serves every other plan."""

    regressor: Any
    n_jobs: int | None = None

    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> Ensemble:
        subsets = plan.draw(len(y), seed)
        if issparse(X) or not subsets.holds_out_single_rows():
            return self._refit().fit_subsets(X, y, subsets, seed=seed)
        if isinstance(X, TypedTable):
            return fit_encoded(self._fit_dense, X, y, subsets, seed, subsets.is_leave_one_out, ignores_zero_columns=True)
        return self._fit_dense(check_array(X, dtype=np.float64), y, subsets)

    def _fit_dense(self, X: Floats, y: Floats, subsets: Subsets) -> Ensemble:
        if len(y) <= FEWEST_ROWS or not subsets.holds_out_single_rows():
            return self._refit().fit_subsets(X, y, subsets, seed=0)
        linear = Linear(self.regressor)
        means, svd = linear.fit_dense(X, y, subsets), RidgeSVD.of(self.regressor, X)
        design = design_matrix(X, means.centre)
        sizes, floors = np.empty(design.shape), np.empty(len(y))
        for rows, errors in _cross_fitted_errors(linear, X, y):
            sizes[rows] = linear.without_each(design[:, :-1], svd, errors, rows)
            floors[rows] = FLOOR * errors.sum(axis=1) / (len(y) - 1)
        if floors.min() < MINIMUM_FLOOR * np.ptp(y):
            return self._refit().fit_subsets(X, y, subsets, seed=0)
        floors[floors == 0] = 1
        design, sizes, floors = (array[subsets.calibration] for array in (design, sizes, floors))
        scales = np.maximum(np.vecdot(design, sizes), 0) + floors
        return ScaledModels(means, sizes, floors, Prediction(means.held_out().mean, scales))

    def fitted_values(self, X: Table, labels: Floats, *, seed: int) -> Prediction:
        return self._refit().fitted_values(X, labels, seed=seed)

    def _refit(self) -> Refit:
        return Refit(self.regressor, self.n_jobs, scaled=True)


@dataclass(frozen=True)
class ScaledModels:
    means: LinearModels
    sizes: Floats
    """[M, P + 1], laid out as the means' parameters."""
    floors: Floats
    calibration: Prediction

    def held_out(self) -> Prediction:
        return self.calibration

    def predict(self, X: Table) -> Prediction:
        scale = design_matrix(X, self.means.centre) @ self.sizes.T
        return Prediction(self.means.predict(X).mean, np.maximum(scale, 0, out=scale) + self.floors)


def _cross_fitted_errors(linear: Linear, X: Floats, y: Floats) -> Iterator[tuple[slice, Floats]]:
    """Runs of K left-out rows, with the errors [K, N] of the other rows and zero for their own."""
    n, half = len(y), (len(y) - 1) // 2
    for dropped, reduced, complete in (
        (half, slice(0, half + 1), slice(half + 1, n)),
        (n - half, slice(half, n), slice(0, half)),
    ):
        one = linear.fit_dense(X[complete], y[complete], AllRows().draw(len(y[complete]), 0))
        many = linear.fit_dense(X[reduced], y[reduced], LeaveOneOut().draw(len(y[reduced]), 0))
        shared, design = one.predict(X[reduced]).mean[:, 0], design_matrix(X[complete], many.centre)
        for part in chunks(dropped, n, BLOCK):
            rows = slice(reduced.start + part.start, reduced.start + part.stop)
            errors = np.empty((part.stop - part.start, n))
            errors[:, reduced] = np.abs(y[reduced] - shared)
            errors[:, complete] = np.abs(y[complete] - many.parameters[part] @ design.T)
            np.fill_diagonal(errors[:, rows], 0)
            yield rows, errors
