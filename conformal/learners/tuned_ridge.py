"""Ridge on standardized columns, with the penalty chosen by leave-one-out."""

from typing import Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

from conformal.arrays import Floats
from conformal.learner import Capabilities

PENALTIES = np.logspace(-3, 3, 13)


class TunedRidge(RegressorMixin, BaseEstimator):
    """Equals `StandardScaler` followed by `RidgeCV(PENALTIES)`, on a finite array of floats.

    That pipeline spends most of a small fit on validation, and can be saved only through skops,
    which imports torch where it is installed.
    """

    def get_capabilities(self) -> Capabilities:
        return Capabilities(("mean",), "floats")

    def fit(self, X: Floats, y: Floats) -> Self:
        X, y = np.asarray(X, np.float64), np.asarray(y, np.float64)
        self.mean_, self.intercept_, deviation = X.mean(axis=0), y.mean(), X.std(axis=0)
        # Rounding in the mean gives a constant column a tiny deviation.
        is_constant = deviation <= len(X) * np.finfo(np.float64).eps * np.abs(self.mean_)
        scale, y = np.where(is_constant, np.inf, deviation), y - self.intercept_
        U, singular_values, Vt = np.linalg.svd((X - self.mean_) / scale, full_matrices=False)
        # The hat matrix is 1/N + U diag(s^2 / (s^2 + penalty)) U'. A row's leave-one-out error is
        # its residual divided by one minus its diagonal entry.
        squares, projection = singular_values[:, None] ** 2, U.T @ y
        shrinkage = squares / (squares + PENALTIES)  # [P, penalties]
        residuals = y[:, None] - U @ (shrinkage * projection[:, None])
        complements = np.maximum(1 - 1 / len(X) - U**2 @ shrinkage, 1e-15)
        self.penalty_ = PENALTIES[((residuals / complements) ** 2).sum(axis=0).argmin()]
        weights = singular_values / (squares[:, 0] + self.penalty_)
        self.coef_ = Vt.T @ (weights * projection) / scale
        return self

    def predict(self, X: Floats) -> Floats:
        return np.asarray((np.asarray(X, np.float64) - self.mean_) @ self.coef_ + self.intercept_)
