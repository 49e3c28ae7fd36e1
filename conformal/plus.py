"""The endpoints of jackknife+ and its relatives.

The upper endpoint is a quantile, over the rows i, of the largest target that row i's predictor
accepts at row i's score R_i. For a band score that is m_i + s_i R_i, and most of the Q x C
candidates need not be formed. Let r be the same quantile of the scores alone. The endpoint lies
between the smallest and the largest m + s r, so a row whose score is far below r is certainly below
the endpoint, and one far above r is certainly above. Only the window of rows between is evaluated.
It is narrow whenever the models agree, and the result is exact whatever its width.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from conformal.arrays import Floats, Ints, chunks
from conformal.calibration import Calibration
from conformal.prediction import Prediction
from conformal.quantile import QuantileLevel, compute_quantile
from conformal.scores import BandScore

BATCH_SIZE = 2**16
"""The candidates evaluated at once, which should fit the processor's cache."""


def compute_plus_endpoints(
    calibration: Calibration, query: Prediction, level: QuantileLevel
) -> Floats:
    """query [Q, M] -> [2, Q]: lower and upper endpoints."""
    score, query_count = calibration.score, len(query.mean)
    endpoints = np.empty((2, query_count))
    if not isinstance(score, BandScore) or level.block_factors is not None:
        for rows in chunks(query_count, len(calibration.y) * (1 + len(query.levels)), 2**19):
            endpoints[:, rows] = _evaluate_all(calibration, query[rows], level[rows])
        return endpoints
    scores = _SortedScores(calibration, level.weights)
    width = (int(calibration.subsets.predictor.max()) + 1) * (1 + len(query.levels))
    for rows in chunks(query_count, width):
        lower, upper, scale = score.get_band(query[rows].map_arrays(calibration.subsets.predictors))
        if lower is upper:
            endpoints[:, rows] = scores.compute_endpoints(upper, scale, level[rows], (-1, 1))
        else:
            endpoints[0, rows] = scores.compute_endpoints(lower, scale, level[rows], (-1,))[0]
            endpoints[1, rows] = scores.compute_endpoints(upper, scale, level[rows], (1,))[0]
    return endpoints


def _evaluate_all(calibration: Calibration, query: Prediction, level: QuantileLevel) -> Floats:
    by_row = query.map_arrays(calibration.subsets.predictors)[:, calibration.predictor]
    is_finite = np.isfinite(calibration.scores)
    lower, upper = calibration.score.invert(np.where(is_finite, calibration.scores, 0), by_row)
    lower, upper = np.where(is_finite, -lower, np.inf), np.where(is_finite, upper, np.inf)
    return np.stack([-level.quantile(lower), level.quantile(upper)])


class _SortedScores:
    """The calibration rows with finite scores, in order of score."""

    def __init__(self, calibration: Calibration, weights: Floats | None) -> None:
        order = calibration.scores.argsort()[: np.isfinite(calibration.scores).sum()]
        self.scores = calibration.scores[order]
        self.predictor = calibration.predictor[order]
        self.weights = None if weights is None else weights[order]
        masses = np.ones(len(order)) if self.weights is None else self.weights
        self.mass_below = np.append(0, masses.cumsum())

    def compute_endpoints(
        self, center: Floats, scale: Floats | None, level: QuantileLevel, signs: Sequence[int]
    ) -> Floats:
        """center and scale [Q, K] -> [S, Q]: the lower endpoint for sign -1, the upper for 1."""
        center = np.ascontiguousarray(center)
        scale = None if scale is None else np.ascontiguousarray(scale)
        endpoints = np.outer(signs, np.full(len(center), np.inf))
        pivot = compute_quantile(self.scores, self.weights, level.mass)
        pivot = np.broadcast_to(pivot, len(center))
        start, stop = self._find_windows(center, scale, pivot)
        for batch in _batch_by_width(np.flatnonzero(np.isfinite(pivot)), stop - start):
            if level.mass.ndim == 0:
                # All queries seek one rank, so their windows nest and the widest serves for all.
                rows, mass = np.arange(start[batch].min(), stop[batch].max()), level.mass
            else:
                width, mass = (stop - start)[batch].max(), level.mass[batch]
                first = np.minimum(start[batch], len(self.scores) - width)
                rows = first[:, None] + np.arange(width)
            weights = None if self.weights is None else self.weights[rows]
            mass = mass - self.mass_below[rows[..., 0]]
            cells = batch[:, None] * center.shape[1] + self.predictor[rows]
            centers, margins = center.take(cells), self.scores[rows]
            if scale is not None:
                margins = margins * scale.take(cells)
            for index, sign in enumerate(signs):
                candidates = margins + centers if sign > 0 else margins - centers
                endpoints[index, batch] = sign * compute_quantile(candidates, weights, mass)
        return endpoints

    def _find_windows(
        self, center: Floats, scale: Floats | None, pivot: Floats
    ) -> tuple[Ints, Ints]:
        pivot = np.where(np.isfinite(pivot), pivot, 0)
        low, high = center.min(axis=1), center.max(axis=1)
        scale = np.ones((1, 1)) if scale is None else scale
        scales = np.stack([scale.min(axis=1), scale.max(axis=1)])
        # The margin keeps rows that rounding could carry across the endpoint.
        spread = high - low + 1e-14 * (np.abs(low) + np.abs(high) + scales[1] * np.abs(pivot))
        # Scores may be negative, so either extreme scale can give either limit.
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            below = (((scales * pivot).min(axis=0) - spread) / scales).min(axis=0)
            above = (((scales * pivot).max(axis=0) + spread) / scales).max(axis=0)
        return self.scores.searchsorted(below), self.scores.searchsorted(above, side="right")


def _batch_by_width(queries: Ints, widths: Ints) -> Iterator[Ints]:
    """Group queries of similar width, so that one outlying query does not widen every window."""
    queries = queries[np.argsort(-widths[queries])]
    while len(queries):
        size = max(BATCH_SIZE // widths[queries[0]], 1)
        yield queries[:size]
        queries = queries[size:]
