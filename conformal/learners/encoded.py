"""Encoding a typed table so that no statistic comes from a row that it is used to score.

Each model's encoding is fitted on its own subset. Leave-one-out would then lose its closed forms,
so its rows are split into two blocks, and a block's models share the statistics of the other
block. docs/reference/proofs.md proves that jackknife+ keeps its guarantee.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.encoding import Encoding
from conformal.learner import Ensemble, get_all_rows_fit
from conformal.learners.trees import fit_model, predict_model
from conformal.prediction import Prediction
from conformal.schema import TypedTable
from conformal.subsets import Folds, SingleModel, Subsets

BLOCK_COUNT = 2
"""More blocks would weaken the guarantee of 1 - 2 alpha."""

type FitFloats = Callable[[Floats, Floats, Subsets], Ensemble]


def fit_encoded(
    fit: FitFloats,
    table: TypedTable,
    y: Floats,
    subsets: Subsets,
    seed: int,
    use_blocks: bool,
    shares_statistics: bool = False,
    ignores_zero_columns: bool = False,
) -> Ensemble:
    """Run `fit` on the encoded table.

    With `shares_statistics`, `fit` takes statistics of its own from `Folds.get_shared_rows()`, so
    it needs blocks even for a table that needs no encoding. With `ignores_zero_columns`, a block
    keeps the categories that the other block lacks.
    """
    if table.is_plain() and not (use_blocks and shares_statistics):
        return Encoded(Encoding.fit(table), fit(table.values, y, subsets), has_all_rows=True)

    def fit_part(part: Subsets, encoding: Encoding) -> Encoded:
        return Encoded(encoding, fit(encoding.transform(table), y, part))

    if not (use_blocks and isinstance(subsets, Folds)):
        singles = [SingleModel(subsets, model) for model in range(subsets.n_models)]
        parts = [fit_part(single, Encoding.fit(table[single.rows])) for single in singles]
        held_out = subsets.pool(part.held_out() for part in parts)
        return Concatenated(parts, np.arange(len(parts)), held_out)
    blocks = split_blocks(subsets, seed)
    # A category that occurs once outside a block is likely to recur within it.
    encodings = [Encoding.fit(table[b.get_shared_rows()], minimum_count=1) for b in blocks]
    if ignores_zero_columns:
        encodings = [encoding.with_all_levels(table) for encoding in encodings]
    return join_blocks(subsets, blocks, list(map(fit_part, blocks, encodings)))


def split_blocks(subsets: Folds, seed: int) -> list[Folds]:
    """The models of a leave-one-out plan, split at random."""
    order = np.random.default_rng([seed, 0, 2]).permutation(subsets.n_models)
    return [subsets.select_models(np.sort(part)) for part in np.array_split(order, BLOCK_COUNT)]


def join_blocks(subsets: Folds, blocks: list[Folds], parts: Sequence[Ensemble]) -> "Concatenated":
    """One ensemble from those of the blocks."""
    # Any row that a model holds out identifies it.
    models = [np.unique(subsets.fold[block.calibration]) for block in blocks]
    positions = np.concatenate([block.calibration for block in blocks]).argsort()
    labels = np.repeat(np.arange(BLOCK_COUNT), [len(block.calibration) for block in blocks])
    held_out = Prediction.concatenate([part.held_out() for part in parts])[positions]
    held_out = replace(held_out, blocks=labels[positions])
    return Concatenated(parts, np.concatenate(models).argsort(), held_out)


@dataclass(frozen=True)
class Encoded:
    """An ensemble over floats, with the encoding of its table."""

    encoding: Encoding
    ensemble: Ensemble
    has_all_rows: bool = False
    """Whether the encoding was fitted on all rows."""

    def held_out(self) -> Prediction:
        return self.ensemble.held_out()

    def predict(self, X: TypedTable) -> Prediction:
        return self.ensemble.predict(self.encoding.transform(X))

    def on_all_rows(self) -> Self | None:
        ensemble = get_all_rows_fit(self.ensemble) if self.has_all_rows else None
        return None if ensemble is None else replace(self, ensemble=ensemble)


@dataclass(frozen=True)
class Concatenated:
    """Ensembles that each hold some of the models."""

    parts: Sequence[Ensemble]
    positions: Ints
    """[M]: each model's position among those of all parts."""
    calibration: Prediction

    def held_out(self) -> Prediction:
        return self.calibration

    def predict(self, X: TypedTable) -> Prediction:
        prediction = Prediction.concatenate([part.predict(X) for part in self.parts], axis=1)
        return prediction.map_arrays(lambda array: array.take(self.positions, axis=1))


class WithEncoding:
    """A regressor that fits an encoding on the same rows as itself."""

    def __init__(self, regressor: Any) -> None:
        self.regressor = regressor

    def fit(self, X: TypedTable, y: Floats, **params: Any) -> Self:
        self.encoding = Encoding.fit(X)
        fit_model(self.regressor, self.encoding.transform(X).copy(), y, **params)
        return self

    def predict(self, X: TypedTable, **options: Any) -> Any:
        values = self.encoding.transform(X).copy()
        if options:
            return self.regressor.predict(values, **options)
        return predict_model(self.regressor, values)
