"""Components and their combiner, as an `Ensemble` over typed tables."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from conformal.arrays import Floats, Ints, chunks
from conformal.prediction import Prediction
from conformal.schema import TypedTable
from icl.networks.kernel.fitting import Fitter
from icl.networks.stack.combiner import LEVELS, Combiner
from icl.networks.stack.components import PRIOR, Components
from icl.networks.stack.features import Features
from icl.threads import parallel_map

CPU = torch.device("cpu")
CHUNK_VALUES = 400_000
"""The values that one chunk of queries holds for each component."""
PARTNER_WEIGHT = 0.4
MIN_LOWER_FRACTION = 0.3
"""A target is right-skewed if less of its range than this lies below its median."""
FLOOR_EXCESS = 0.1
"""Up to this distance outside a column's range, in ranges, the floor always applies."""
MARGIN = 0.25
"""How far a median may lie outside the labels, in their ranges, for a query within the table."""


@dataclass(frozen=True)
class Stack:
    """F models: the folds of one block, or a single fit."""

    components: Components
    combiner: Combiner
    leaf_weights: Any  # [nodes, J]
    limits: Floats
    """[3, F]: each model's smallest and largest label, and the floor of its support."""
    partners: Sequence[Components] = ()
    """The blocks' components, whose tuned kernels a fit on all rows averages with its own."""

    @classmethod
    def fit(
        cls,
        components: Components,
        table: TypedTable,
        rows: Ints,
        predictions: Floats,
        leaves_one_out: bool,
    ) -> Self:
        """`predictions` [H, 3, J, F] are held-out ones at `rows`, in the components' units."""
        y, leaf_weights = components.y, components.leaf_weights[:, rows]
        is_used = 1 - np.eye(len(rows)) if leaves_one_out else np.ones((len(rows), 1))
        proximity = _compute_own_proximity(components, leaf_weights, table[rows])
        prior = PRIOR[:, : len(predictions)]
        combiner = Combiner.fit(predictions, y[rows], is_used, proximity, prior)
        order = y.argsort()
        own = rows if leaves_one_out else np.array([-1])
        low, high = (y[np.where(own == o[0], o[1 % len(y)], o[0])] for o in (order, order[::-1]))
        # Zero in the target's units. The tolerance absorbs the rounding of the conversion.
        zero = -components.origin / components.unit
        floor = np.where(low >= zero - 1e-12 * abs(zero), 0.0, -np.inf)
        return cls(components, combiner, leaf_weights, np.stack([low, high, floor]))

    def held_out(self) -> Prediction:
        return Prediction(np.empty(0))

    def predict(self, X: TypedTable) -> Prediction:
        """[Q, F]"""
        row_count, fold_count = len(self.components.y), self.limits.shape[1]
        width = max(fold_count * len(LEVELS) // 4, row_count // 5, 4 * X.shape[1])

        def predict_chunk(rows: slice) -> Prediction:
            features = self.components.scaler.transform(X[rows])
            proximity = _compute_proximity(self.components, self.leaf_weights, features)
            predictions = self._predict_components(X[rows], features)
            mean, *summaries = self._mix(predictions, features.excess[:, None])
            quantiles = self.combiner.compute_quantiles(summaries, proximity)
            return self._finish(mean, summaries, quantiles, features.excess[:, None])

        if not len(X):
            empty = np.empty((0, fold_count))
            return Prediction(empty, empty, np.empty((*empty.shape, len(LEVELS))), LEVELS)
        parts = chunks(len(X), width, min(CHUNK_VALUES, width * max(64, -(-len(X) // 2))))
        return Prediction.concatenate(parallel_map(predict_chunk, parts, CPU))

    def predict_own_rows(self, table: TypedTable, predictions: Floats) -> Prediction:
        """[F]: each fold at the row of `table` that it leaves out, from [H, 3, F]."""
        excess = self.components.scaler.transform(table).excess
        mean, *summaries = self._mix(predictions[:, :, None], excess)[:, 0]
        proximity = _compute_own_proximity(self.components, self.leaf_weights, table)
        quantiles = self.combiner.compute_own_quantiles(summaries, proximity)
        return self._finish(mean, summaries, quantiles, excess)

    def _predict_components(self, X: TypedTable, features: Features) -> Floats:
        predictions = self.components.predict(features)
        if self.partners:
            others = [self.components.from_target(each.predict_tuned(X)) for each in self.partners]
            tuned = predictions[: len(others[0]), ..., 0]
            tuned += PARTNER_WEIGHT * (np.mean(others, axis=0) - tuned)
        return predictions

    def _mix(self, predictions: Floats, excess: Floats) -> Floats:
        median, below, above = self.combiner.mix(predictions)
        low, high, _ = self.limits
        margin = (high - low) * (MARGIN + 2 * excess)
        centers = np.stack([self.combiner.compute_mean(predictions), median])
        return np.stack([*centers.clip(low - margin, high + margin), below, above])

    def _finish(
        self, mean: Floats, summaries: Sequence[Floats], quantiles: Floats, excess: Floats
    ) -> Prediction:
        """Convert to the target's units, and clip to its support."""
        origin, unit, floor = self.components.origin, self.components.unit, self.limits[2]
        # Positive labels are no evidence of a floor where a trend extrapolates below zero.
        is_positive = origin + unit * self.limits[0] > 1e-9 * unit
        # A right-skewed target, such as a price, only approaches zero.
        is_positive &= self.limits[0] < -MIN_LOWER_FRACTION
        is_crossing = is_positive & (excess > FLOOR_EXCESS) & (origin + unit * summaries[0] < 0)
        floor = np.where(is_crossing, -np.inf, floor)
        mean, (_, below, above) = np.maximum(origin + unit * mean, floor), summaries
        quantiles *= unit
        quantiles += origin
        np.maximum(quantiles, floor[..., None], out=quantiles)
        return Prediction(mean, unit * (below + above) / 2, quantiles, LEVELS)


@dataclass(frozen=True)
class Block:
    """The leave-one-out folds of one block."""

    stack: Stack
    calibration: Prediction
    component_predictions: Floats
    """[H, 3, F]: each component at each held-out row, in the target's units."""

    @classmethod
    def fit(cls, fitter: Fitter | None, table: TypedTable, y: Floats, rows: Ints) -> Self:
        components = Components.fit(fitter, table, y, rows)
        predictions = components.predict_inner()
        stack = Stack.fit(components, table, rows, predictions, leaves_one_out=True)
        own = predictions.diagonal(axis1=2, axis2=3)
        return cls(stack, stack.predict_own_rows(table[rows], own), components.to_target(own))

    def held_out(self) -> Prediction:
        return self.calibration

    def predict(self, X: TypedTable) -> Prediction:
        return self.stack.predict(X)


def _compute_proximity(components: Components, leaf_weights: Any, features: Features) -> Floats:
    return np.asarray((components.neighborhoods.find_leaves(features) @ leaf_weights).toarray())


def _compute_own_proximity(components: Components, leaf_weights: Any, table: TypedTable) -> Floats:
    proximity = _compute_proximity(components, leaf_weights, components.scaler.transform(table))
    np.fill_diagonal(proximity, 0)
    return proximity
