"""Full conformal: the candidate targets whose score is at most the conformal quantile."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

import numpy as np
from scipy.sparse import issparse

from conformal.arrays import Floats, Table, take_rows
from conformal.design import Design, Queries
from conformal.errors import InputError
from conformal.full.grid import GridSets
from conformal.full.pieces import WHOLE_LINE, intersect_pieces, keep_side
from conformal.full.ridge import EncodedRidgeSets, RidgeSets, create_ridge_sets
from conformal.learner import SupportsMultiTarget
from conformal.learners.linear import Linear
from conformal.learners.refit import Refit
from conformal.methods import Full
from conformal.options import IntervalOptions
from conformal.plans import AllRows
from conformal.predictors import ChunkedEnsemble, Sets, TrainingData, predict_means
from conformal.quantile import QuantileLevel
from conformal.scores import Absolute, Score, Tail


@dataclass(frozen=True)
class FullPredictor:
    """Uses the exact solver where there is one, and otherwise the grid."""

    point: ChunkedEnsemble
    design: Design
    grid: GridSets
    exact: RidgeSets | EncodedRidgeSets | None

    @classmethod
    def fit(cls, learner: Any, method: Full, score: Score, data: TrainingData) -> Self:
        X, y, seed = data.X, data.y, data.seed
        if issparse(X):
            raise InputError("Full conformal does not support sparse tables. Pass X.toarray().")
        if data.groups is not None:
            raise InputError(
                "Full conformal has no theorem for groups, since it would need all rows of the "
                'new group. Use method="jackknife+" or "split".'
            )
        if not isinstance(learner, SupportsMultiTarget) and not hasattr(learner, "fit"):
            raise InputError(
                f"Full conformal changes labels, and {type(learner).__name__} has no fitted_values "
                "method for that. Use another method."
            )
        point = ChunkedEnsemble(learner.fit_subsets(X, y, AllRows(), seed=seed), 1)
        exact = create_ridge_sets(learner.regressor, X, y) if isinstance(learner, Linear) else None
        if not isinstance(learner, SupportsMultiTarget):
            learner = Refit(learner, scaled=score.output != "mean")
        grid = GridSets(learner, X, y, method.grid, seed)
        return cls(point, Design(len(y), strata=data.strata), grid, exact)

    def get_design(self, weights: Floats | None) -> Design:
        return Design(self.design.row_count, weights, strata=self.design.strata)

    def get_approximations(self, options: IntervalOptions) -> tuple[str, ...]:
        is_exact = all(self._is_exact(tail) for tail in options.get_tails())
        return () if is_exact else ("labels were tried on a grid",)

    def compute_sets(
        self,
        requests: Sequence[IntervalOptions],
        X: Table,
        queries: Queries,
        weights: Floats | None,
    ) -> list[Sets]:
        centers, design = predict_means(self.point, X, queries.names), self.get_design(weights)
        results: list[Sets] = []
        for options in requests:
            pieces = [WHOLE_LINE] * len(queries)
            for rows, members in design.match_strata(queries.strata):
                arguments = take_rows(X, members), centers[members], queries[members]
                tails = [
                    self._compute_pieces(options, tail, design, rows, *arguments)
                    for tail in options.get_tails()
                ]
                for query, *sets in zip(np.arange(len(queries))[members], *tails, strict=True):
                    pieces[query] = reduce(intersect_pieces, sets)
            endpoints = [[each[0, 0] for each in pieces], [each[-1, 1] for each in pieces]]
            results.append((np.array(endpoints), pieces))
        return results

    def _is_exact(self, tail: Tail) -> bool:
        return self.exact is not None and tail.score == Absolute()

    def _compute_pieces(
        self,
        options: IntervalOptions,
        tail: Tail,
        design: Design,
        rows: Any,
        X: Table,
        centers: Floats,
        queries: Queries,
    ) -> list[Floats]:
        stratum = design if rows is None else design.select(rows)
        level = options.get_level(tail.alpha, stratum, queries.weights)
        if rows is not None:
            # The rows of other strata are fitted, but have no weight in the quantile.
            weights = np.zeros(design.row_count)
            weights[rows] = 1 if level.weights is None else level.weights
            level = QuantileLevel(np.broadcast_to(level.mass, len(queries)), weights)
        if self.exact is not None and self._is_exact(tail):
            return self.exact.compute_pieces(X, centers, level, options.inflation)
        search = tail.score, options.inflation, options.bounds
        pieces = self.grid.compute_pieces(X, centers, level, queries.names, *search)
        return [keep_side(each, tail.side) for each in pieces]
