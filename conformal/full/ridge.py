"""Exact full conformal sets for ridge and least squares.

Add a query x with label mu(x) + t. With A the inverse of the penalised Gram matrix, g = x'Ax and
h_i = x_i'Ax, the Sherman-Morrison formula gives the query the residual u = t / (1 + g), and row i
the residual e_i - h_i u. The query outscores row i where |u| > |e_i - h_i u| + inflation:
on each side of 0, an open interval of u. A label is accepted while those rows weigh less than the
level. If no such interval ends, the set's own end is simply the quantile of their starts.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from conformal.arrays import Floats, Table, chunks
from conformal.encoding import Encoding
from conformal.full.pieces import WHOLE_LINE, merge_intervals
from conformal.inputs import stack_rows
from conformal.learners.linear import Linear, get_target_origin
from conformal.learners.ridge_svd import RidgeSVD
from conformal.plans import AllRows
from conformal.quantile import QuantileLevel
from conformal.schema import TypedTable


@dataclass(frozen=True)
class RidgeSets:
    svd: RidgeSVD
    residuals: Floats

    @classmethod
    def create(cls, regressor: Any, X: Table, y: Floats) -> Self | None:
        """None where rounding would make the closed form differ from the regressor."""
        svd = RidgeSVD.of(regressor, np.asarray(X, dtype=np.float64))
        origin = get_target_origin(regressor, y)
        return None if svd is None else cls(svd, svd.solve(y - origin)[1])

    def compute_pieces(
        self, X: Table, centres: Floats, level: QuantileLevel, inflation: float
    ) -> list[Floats]:
        X = np.asarray(X, dtype=np.float64)
        sets: list[Floats] = []
        for rows in chunks(len(X), len(self.residuals), budget=2**16):
            g, h = self._influence(X[rows])
            (low, low_stop), (high, high_stop) = (
                _compute_rejection_intervals(side * self.residuals, h, inflation)
                for side in (-1, 1)
            )
            here = level[rows]
            u = list(np.column_stack([-here.quantile(low), here.quantile(high)])[:, None])
            for q in np.flatnonzero((np.isfinite(low_stop) | np.isfinite(high_stop)).any(axis=1)):
                u[q] = _sweep(
                    np.append(-low_stop[q], high[q]), np.append(-low[q], high_stop[q]), here[q]
                )
            sets += [
                centre + stretch * each if stretch < np.inf else WHOLE_LINE
                for centre, stretch, each in zip(centres[rows], 1 + g, u, strict=True)
            ]
        return sets

    def _influence(self, X: Floats) -> tuple[Floats, Floats]:
        """g [Q] and h [Q, N]."""
        svd = self.svd
        centred = X - svd.centre
        along = centred @ svd.V.T
        across = ((centred - along @ svd.V) ** 2).sum(axis=1)
        g = svd.share + along**2 @ (1 / (svd.s**2 + svd.penalty))
        if svd.penalty:
            g += across / svd.penalty
        elif len(svd.s) < X.shape[1]:
            # Least squares fits any label exactly at a query outside the span of the rows.
            g[across > np.maximum(svd.cutoff**2, 1e-20 * (centred**2).sum(axis=1))] = np.inf
        return g, svd.share + (along * svd.gain) @ svd.U.T


@dataclass(frozen=True)
class EncodedRidgeSets:
    """The encoding must treat the query like the other rows, so each query gets its own."""

    regressor: Any
    table: TypedTable
    y: Floats
    plain: RidgeSets | None
    """The solver for queries that need no encoding, if the table needs none."""

    def compute_pieces(
        self, X: TypedTable, centres: Floats, level: QuantileLevel, inflation: float
    ) -> list[Floats]:
        pieces = {}
        if self.plain is not None:
            rows = np.flatnonzero(~np.isnan(X.values).any(axis=1))
            sets = self.plain.compute_pieces(X.values[rows], centres[rows], level[rows], inflation)
            pieces = dict(zip(rows.tolist(), sets, strict=True))
        return [
            pieces[q] if q in pieces else self._solve(X[q : q + 1], level[q : q + 1], inflation)
            for q in range(len(X))
        ]

    def _solve(self, query: TypedTable, level: QuantileLevel, inflation: float) -> Floats:
        table = stack_rows([self.table, query])
        X, row = np.split(Encoding.fit(table).transform(table), [-1])
        sets = RidgeSets.create(self.regressor, X, self.y)
        if sets is None:
            return WHOLE_LINE
        fit = Linear(self.regressor).fit_dense(X, self.y, AllRows().draw(len(X), 0))
        return sets.compute_pieces(row, fit.predict(row).mean[0], level, inflation)[0]


def create_ridge_sets(regressor: Any, X: Table, y: Floats) -> RidgeSets | EncodedRidgeSets | None:
    if not isinstance(X, TypedTable):
        return RidgeSets.create(regressor, X, y)
    sets = RidgeSets.create(regressor, Encoding.fit(X).transform(X), y)
    if sets is None:
        return None
    return EncodedRidgeSets(regressor, X, y, sets if X.is_plain() else None)


def _compute_rejection_intervals(e: Floats, h: Floats, inflation: float) -> tuple[Floats, Floats]:
    """Where u - inflation > |e - h u|: starts and stops [Q, N], both infinite if nowhere."""
    start, stop = np.zeros_like(h), np.full_like(h, np.inf)
    for slope, limit in ((1 + h, inflation + e), (1 - h, inflation - e)):
        with np.errstate(divide="ignore", invalid="ignore"):
            root = limit / slope
        root[np.isnan(root)] = np.inf
        np.maximum(start, root, out=start, where=slope >= 0)
        np.minimum(stop, root, out=stop, where=slope < 0)
    empty = start >= stop
    start[empty] = stop[empty] = np.inf
    return start, stop


def _sweep(starts: Floats, stops: Floats, level: QuantileLevel) -> Floats:
    """Where the open intervals [2N], one a side for each row, weigh less than the level."""
    weights = np.ones(len(starts)) if level.weights is None else np.tile(level.weights, 2)
    # Zero is always accepted, if need be as a stretch of no length.
    points = np.unique(np.concatenate([starts, stops, [-np.inf, 0, np.inf]]))
    change = np.bincount(points.searchsorted(starts), weights, len(points))
    change -= np.bincount(points.searchsorted(stops), weights, len(points))
    zero = int(points.searchsorted(0))
    accepted = np.insert(change.cumsum()[:-1] < level.mass, zero, True)
    return merge_intervals(np.insert(points, zero, 0), accepted)
