"""Ridge and least squares: leave-one-out in closed form, and all models as one matrix."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.sparse import issparse
from sklearn.base import clone
from sklearn.linear_model import Ridge
from sklearn.utils import check_array

from conformal.arrays import Floats, Ints, Table
from conformal.learner import Ensemble, Prediction
from conformal.learners.encoded import fit_encoded
from conformal.learners.refit import Refit
from conformal.learners.ridge_svd import WORST_CONDITION, RidgeSVD
from conformal.plans import Plan
from conformal.schema import TypedTable
from conformal.subsets import Folds, Subsets

# Up to this many cells, a whole SVD costs less than scikit-learn spends on checking its input.
SMALL = 10_000


def get_target_origin(regressor: Any, y: Floats) -> float:
    """Fitting y minus this keeps a constant target exact, and a large offset harmless."""
    return float(np.median(y[:1001])) if regressor.fit_intercept else 0.0


@dataclass(frozen=True)
class Linear:
    """Equal to `Refit(regressor)`. Any fit that the closed form cannot vouch for is refitted."""

    regressor: Any
    n_jobs: int | None = None

    def fit_subsets(self, X: Table, y: Floats, plan: Plan, *, seed: int) -> Ensemble:
        if issparse(X):
            return Refit(self.regressor, self.n_jobs).fit_subsets(X, y, plan, seed=seed)
        subsets = plan.draw(len(y), seed)
        if isinstance(X, TypedTable):
            return fit_encoded(
                self.fit_dense,
                X,
                y,
                subsets,
                seed,
                subsets.is_leave_one_out,
                ignores_zero_columns=True,
            )
        # check_array costs as much as a small fit.
        is_floats = type(X) is np.ndarray and X.dtype == np.float64 and X.ndim == 2 and X.size > 0
        if not (is_floats and np.isfinite(X).all()):
            X = check_array(X, dtype=np.float64)
        return self.fit_dense(X, y, subsets)

    def fit_dense(self, X: Floats, y: Floats, subsets: Subsets) -> "LinearModels":
        origin = get_target_origin(self.regressor, y)
        if isinstance(subsets, Folds) and subsets.n_models == 1:
            return self._fit_single(X, y - origin, origin, subsets)
        y, centre = y - origin, self._compute_centre(X)
        centred, rows, all_rows = X - centre, subsets.calibration, None
        if subsets.holds_out_single_rows():
            svd = RidgeSVD.of(self.regressor, X)
            parameters = self.without_each(centred, svd, y, rows)
            if svd is not None:
                all_rows = svd.solve(y)[0][None]
                all_rows[0, -1] += origin + (centre - svd.centre) @ all_rows[0, :-1]
        else:
            parameters = np.full((subsets.n_models, X.shape[1] + 1), np.nan)
            # Only groups make folds so many that one factorisation beats a solve for each.
            has_groups = isinstance(subsets, Folds) and subsets.groups is not None
            if has_groups and subsets.n_models > 10 and (svd := RidgeSVD.of(self.regressor, X)):
                parameters = svd.leave_folds_out(y, rows, subsets.predictor)
            for model in np.flatnonzero(np.isnan(parameters[:, -1])).tolist():
                seen = subsets.seen(model)
                parameters[model] = self._solve(centred.take(seen, axis=0), y[seen])
        parameters[:, -1] += origin
        if isinstance(subsets, Folds):
            own = parameters[subsets.predictor]
            held_out = Prediction(np.vecdot(centred[rows], own[:, :-1]) + own[:, -1])
        else:
            held_out = subsets.pool(
                Prediction(centred[subsets.unseen(m)] @ row[:-1] + row[-1])
                for m, row in enumerate(parameters)
            )
        return LinearModels(centre, parameters, held_out, all_rows)

    def _fit_single(self, X: Floats, y: Floats, origin: float, subsets: Folds) -> "LinearModels":
        """One model, with no copy of X if it is fitted on the first rows, as under split."""
        seen = subsets.seen(0)
        rows = slice(len(seen)) if np.array_equal(seen[-1:], [len(seen) - 1]) else seen
        parameters = self._solve(X[rows], y[rows])
        parameters[-1] += origin
        held_out = Prediction((X @ parameters[:-1])[subsets.calibration] + parameters[-1])
        return LinearModels(np.zeros(X.shape[1]), parameters[None], held_out)

    def without_each(
        self, centred: Floats, svd: RidgeSVD | None, y: Floats, rows: Ints | slice
    ) -> Floats:
        """`RidgeSVD.leave_one_out`, with a refit wherever that is unsafe."""
        dropped = np.arange(len(centred))[rows]
        if svd:
            parameters, unsafe = svd.leave_one_out(y, rows)
        else:
            parameters = np.empty((len(dropped), centred.shape[1] + 1))
            unsafe = np.ones(len(dropped), dtype=bool)
        for model in np.flatnonzero(unsafe).tolist():
            rest = (
                np.delete(a, dropped[model], 0) for a in (centred, y[model] if y.ndim > 1 else y)
            )
            parameters[model] = self._solve(*rest)
        return parameters

    def _solve(self, X: Floats, y: Floats) -> Floats:
        """[P + 1]: slopes, then the intercept."""
        if X.size <= SMALL and (svd := RidgeSVD.of(self.regressor, X)):
            parameters = svd.solve(y)[0]
            parameters[-1] -= svd.centre @ parameters[:-1]
            return parameters
        if isinstance(self.regressor, Ridge) and X.shape[0] > X.shape[1]:
            centre, level = self._compute_centre(X), y.mean() * bool(self.regressor.fit_intercept)
            centred = X - centre
            gram = centred.T @ centred + self.regressor.alpha * np.eye(X.shape[1])
            if np.isfinite(gram).all() and np.linalg.cond(gram) < WORST_CONDITION:
                slopes = np.linalg.solve(gram, (y - level) @ centred)
                return np.append(slopes, level - centre @ slopes)
        fitted = clone(self.regressor).fit(X, y)
        return np.append(fitted.coef_, fitted.intercept_)

    def _compute_centre(self, X: Floats) -> Floats:
        # A product is several times faster than a mean along the first axis.
        return np.asarray(np.ones(len(X)) @ X / len(X) * bool(self.regressor.fit_intercept))

    def fitted_values(self, X: Table, labels: Floats, *, seed: int) -> Prediction:
        return Refit(self.regressor, self.n_jobs).fitted_values(X, labels, seed=seed)


@dataclass(frozen=True)
class LinearModels:
    centre: Floats
    parameters: Floats
    """[M, P + 1]: slopes, then the prediction at `centre`."""
    calibration: Prediction
    all_rows: Floats | None = None
    """[1, P + 1]: the parameters of the fit on all rows, if they came for free."""

    def on_all_rows(self) -> "LinearModels | None":
        if self.all_rows is None:
            return None
        return LinearModels(self.centre, self.all_rows, Prediction(np.empty(0)))

    def held_out(self) -> Prediction:
        return self.calibration

    def predict(self, X: Table) -> Prediction:
        if len(self.parameters) == 1 and not issparse(X):
            slopes, intercept = self.parameters[:, :-1].T, self.parameters[0, -1]
            X = np.asarray(X, dtype=np.float64)
            return Prediction((X - self.centre if self.centre.any() else X) @ slopes + intercept)
        return Prediction(design_matrix(X, self.centre) @ self.parameters.T)


def design_matrix(X: Table, centre: Floats) -> Floats:
    X = X.toarray() if issparse(X) else np.asarray(X, dtype=np.float64)
    return np.column_stack([X - centre, np.ones(len(X))])
