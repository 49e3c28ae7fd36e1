"""Full conformal sets for any learner, by trying labels."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from conformal.arrays import Bools, Floats, Table, take_rows
from conformal.errors import InputError
from conformal.full.pieces import WHOLE_LINE, merge_intervals
from conformal.inputs import stack_rows
from conformal.learner import SupportsMultiTarget
from conformal.quantile import QuantileLevel
from conformal.scores import Score

# The first labels extend this many ranges of y from the prediction, and are densest near it.
RANGE_COUNT = 8.0
CONCENTRATION = 7.0
# Each round subdivides the intervals at the set's two outer ends. Few rounds keep batches large.
ROUNDS = 3


@dataclass(frozen=True)
class GridSets:
    """Each run of accepted labels is widened to the rejected labels beside it, or to infinity."""

    learner: SupportsMultiTarget
    X: Table
    y: Floats
    grid: int
    seed: int

    def compute_pieces(
        self, X: Table, centers: Floats, level: QuantileLevel, names: Any, *options: Any
    ) -> list[Floats]:
        return [
            self._search(take_rows(X, slice(q, q + 1)), center, level[q], names[q], *options)
            for q, center in enumerate(centers)
        ]

    def _search(
        self,
        query: Table,
        center: float,
        level: QuantileLevel,
        name: Any,
        score: Score,
        inflation: float,
        bounds: tuple[float, float],
    ) -> Floats:
        if np.isinf(level.quantile(np.zeros(len(self.y)))):
            return WHOLE_LINE
        accepts = partial(self._accepts, query, level, name, score, inflation)
        cuts, center = self.grid // (4 * ROUNDS), float(np.clip(center, *bounds))
        steps = np.linspace(-1, 1, (self.grid - 2 * ROUNDS * cuts - 1) // 2 * 2 + 1)
        span = max(np.ptp(np.append(self.y, center)), 1e-6 * abs(center)) or 1e-6
        offsets = RANGE_COUNT * span * np.sinh(CONCENTRATION * steps) / np.sinh(CONCENTRATION)
        labels = np.unique((center + offsets).clip(*bounds))
        accepted = accepts(labels, is_first_round=True)
        # A superset is still valid, and this gives the search a starting point.
        accepted[np.abs(labels - center).argmin()] = True
        for _ in range(ROUNDS):
            first, last = np.flatnonzero(accepted)[[0, -1]]
            edges = [edge for edge in (first - 1, last) if 0 <= edge < len(labels) - 1]
            if not edges:
                break
            new = np.concatenate(
                [np.linspace(labels[edge], labels[edge + 1], cuts + 2)[1:-1] for edge in edges]
            )
            indices = np.repeat(edges, cuts) + 1
            accepted = np.insert(accepted, indices, accepts(new))
            labels = np.insert(labels, indices, new)
        is_adjacent = np.append(False, accepted) | np.append(accepted, False)
        return merge_intervals(np.r_[bounds[0], labels, bounds[1]], is_adjacent)

    def _accepts(
        self,
        query: Table,
        level: QuantileLevel,
        name: Any,
        score: Score,
        inflation: float,
        labels: Floats,
        is_first_round: bool = False,
    ) -> Bools:
        # A learner may depend on order, so the query takes a uniformly random index.
        index = int(np.random.default_rng([self.seed, 1]).integers(len(self.y) + 1))
        parts = take_rows(self.X, slice(index)), query, take_rows(self.X, slice(index, None))
        y = np.insert(np.tile(self.y, (len(labels), 1)), index, labels, axis=1)
        fitted = self.learner.fitted_values(stack_rows(parts), y, seed=self.seed)
        # A label that the learner cannot fit is not a possible target.
        accepted = ~np.isnan(fitted.mean).all(axis=1)
        if not accepted.any():
            if is_first_round:
                raise InputError(
                    f"The learner cannot be fitted with new row {name} added, whatever its label. "
                    "Check that row's features."
                )
            return accepted
        y = y[accepted]
        scores = score.compute(y, score.prepare(fitted[accepted], [name] * len(y)))
        threshold = level.quantile(np.delete(scores, index, axis=1))
        # A learner that interpolates leaves scores that are ties, but for rounding.
        rounding = 1e-12 * np.abs(y).max(axis=1) * (score.output == "mean")
        accepted[accepted] = scores[:, index] <= threshold + inflation + rounding
        return np.asarray(accepted)
