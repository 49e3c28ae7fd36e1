"""One factorisation of a ridge or least-squares problem, from which all its refits follow."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.linear_model import Ridge

from conformal.arrays import Bools, Floats, Ints

EPSILON = float(np.finfo(np.float64).eps)
# Beyond this condition number, the rounding of the largest direction swamps the smallest.
WORST_CONDITION = 1e8
# A residual is divided by 1 - leverage, which must therefore stand clear of its own rounding.
SMALLEST_GAP = 1e-6
# A larger fold is refitted: its downdate costs the cube of its size.
LARGEST_FOLD = 100


@dataclass(frozen=True)
class RidgeSVD:
    """X - centre = U diag(s) V, without null directions. Shapes: U [N, R], s [R], V [R, P]."""

    centre: Floats
    U: Floats
    s: Floats
    V: Floats
    penalty: float
    share: float
    """Each row's share in the intercept: 1 / N, or 0 without one."""
    cutoff: float
    """Least squares takes singular values below this for zero."""

    @classmethod
    def of(cls, regressor: Any, X: Floats) -> Self | None:
        """None where rounding, or the solver's own cutoff, would make a shortcut differ from it."""
        intercept = bool(regressor.fit_intercept)
        centre = X.mean(axis=0) * intercept
        centred = X - centre
        # Under a large offset the first mean is inexact, and would leave a spurious direction.
        centred -= centred.mean(axis=0) * intercept
        U, s, V = np.linalg.svd(centred, full_matrices=False)
        noise = EPSILON * max(X.shape) * s[0]
        if isinstance(regressor, Ridge):
            penalty, cutoff = float(regressor.alpha), 0.0
            smallest = s[: len(X) - intercept].min(initial=s[0])
            sound = s[0] <= WORST_CONDITION * np.sqrt(smallest**2 + penalty)
        else:
            # scikit-learn cuts at the noise before version 1.9, and at `tol` since.
            stated = getattr(regressor, "tol", 0.0) * s[0]
            penalty, cutoff = 0.0, max(noise, stated, s[0] / WORST_CONDITION)
            sound = not ((s > noise) & (s < 2 * cutoff)).any()
            sound = sound and (s[-1] > noise or stated >= noise or not hasattr(regressor, "tol"))
        rank = min(int((s > noise).sum()), len(X) - intercept)
        if not sound:
            return None
        return cls(centre, U[:, :rank], s[:rank], V[:rank], penalty, intercept / len(X), cutoff)

    @property
    def gain(self) -> Floats:
        return self.s / (self.s**2 + self.penalty)

    def solve(self, y: Floats) -> tuple[Floats, Floats]:
        """Parameters [P + 1] (slopes, then the prediction at `centre`) and residuals [N]."""
        level = self.share * y.sum()
        loading = self.gain * (self.U.T @ (y - level))
        return np.append(loading @ self.V, level), y - level - self.U @ (self.s * loading)

    def leave_one_out(self, y: Floats, rows: Ints | slice = slice(None)) -> tuple[Floats, Bools]:
        """Parameters [K, P + 1] of the fit without each of K rows, and where that is unsafe.

        y is [N], or [K, N] where each fit has labels of its own. Deleting row i equals replacing
        y_i by its held-out prediction. With e_i the held-out error, residual_i / (1 - leverage_i),
        the parameters therefore move by e_i times their derivative in y_i.
        """
        (n_rows, rank), U = self.U.shape, self.U[rows]
        level = self.share * y.sum(axis=-1, keepdims=True)
        loading, inverse = (y - level) @ self.U, 1 / (self.s**2 + self.penalty)
        if rank == n_rows - (self.share > 0):
            # A wide table: residual and gap both carry the penalty as a factor. Cancelling it also
            # gives the minimum-norm limit, where every leverage is 1.
            residuals, gap = np.vecdot(U, inverse * loading), U**2 @ inverse
            unsafe = np.zeros(len(U), dtype=bool)
        else:
            own = y[rows] if y.ndim == 1 else y[:, rows].diagonal()
            residuals = own - level[..., 0] - np.vecdot(U, self.s**2 * inverse * loading)
            gap = 1 - self.share - U**2 @ (self.s**2 * inverse)
            # Deleting a row shrinks no singular value by more than the root of its gap.
            smallest = self.s[-1] if rank else np.inf
            unsafe = gap <= max(SMALLEST_GAP, (self.cutoff / smallest) ** 2 * 2)
        errors = (residuals / np.where(unsafe, 1, gap))[:, None]
        slopes = ((loading - errors * U) * self.gain) @ self.V
        return np.hstack([slopes, level - errors * self.share]), unsafe

    def leave_folds_out(self, y: Floats, rows: Ints, folds: Ints) -> Floats:
        """Parameters [F, P + 1] of the fit without each fold of `rows`; NaN where that is unsafe.

        As in `leave_one_out`, with a fold's held-out errors (I - H)^-1 r, where H is its block of
        the hat matrix and r are its residuals.
        """
        full, residuals = self.solve(y)
        sizes, rows = np.bincount(folds), rows[folds.argsort(kind="stable")]
        parameters, starts = np.full((len(sizes), len(full)), np.nan), sizes.cumsum() - sizes
        smallest = self.s[-1] if len(self.s) else np.inf
        smallest_gap = max(SMALLEST_GAP, (self.cutoff / smallest) ** 2 * 2)
        for size in np.unique(sizes[sizes <= LARGEST_FOLD]):
            models = np.flatnonzero(sizes == size)
            members = rows[starts[models, None] + np.arange(size)]
            U = self.U[members]
            gaps = np.eye(size) - self.share - (U * (self.s * self.gain)) @ U.mT
            is_safe = np.linalg.eigvalsh(gaps)[:, 0] > smallest_gap
            errors = np.linalg.solve(gaps[is_safe], residuals[members[is_safe], None])
            slopes = ((errors * U[is_safe]).sum(axis=1) * self.gain) @ self.V
            parameters[models[is_safe]] = full - np.hstack(
                [slopes, self.share * errors.sum(axis=1)]
            )
        return parameters
