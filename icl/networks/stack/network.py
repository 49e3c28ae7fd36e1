"""The `stack` architecture, as the trainer and the regressor see it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np
import torch

from conformal.arrays import Floats, Ints
from conformal.errors import InputError
from conformal.learner import Capabilities, Ensemble
from conformal.learners.encoded import BLOCK_COUNT, Concatenated, join_blocks, split_blocks
from conformal.prediction import Prediction
from conformal.schema import TypedTable
from conformal.subsets import Folds, Subsets
from icl.networks.kernel import network as kernel
from icl.networks.kernel.fitting import Fitter
from icl.networks.stack.components import Components
from icl.networks.stack.model import CPU, Block, Stack
from icl.threads import parallel_map

MAX_ROWS = 10_000
MAX_COLUMNS = 500
MAX_LEAVE_ONE_OUT_ROWS = 2000
MAX_FITTED_ROWS = 100_000
"""In all the subsets of a plan that has no closed form."""
MAX_DRAWN_ROWS = 200
"""Beyond this, the tuned kernels are as accurate as the drawn ones, and much faster."""
MAX_SINGLE_THREAD_ROWS = 500
"""Up to this many rows, operations are too short to divide among threads."""
VALIDATION_ROWS = 1000
"""A fit on more rows than leave-one-out takes holds out this many to weigh its components."""


class StackNetwork(kernel.KernelNetwork):
    """Its weights, and their training, are those of the `kernel` architecture."""

    runs_on_gpu = False

    def get_capabilities(self) -> Capabilities:
        limits = MAX_ROWS, MAX_LEAVE_ONE_OUT_ROWS, MAX_LEAVE_ONE_OUT_ROWS, 10
        return Capabilities(("mean", "scale", "quantiles"), "typed", *limits)

    def check(self, n_rows: int, n_columns: int) -> None:
        if n_columns > MAX_COLUMNS:
            raise InputError(
                f"Got {n_columns:,} columns; this model takes at most {MAX_COLUMNS}. "
                "Leave some columns out."
            )
        if n_rows > MAX_ROWS:
            raise InputError(
                f"Got {n_rows:,} rows; this model is fitted on at most {MAX_ROWS:,}. "
                'Use method="auto", which calibrates on the rest.'
            )

    @torch.no_grad()
    def fit_table(self, table: TypedTable, y: Floats, subsets: Subsets, seed: int) -> Ensemble:
        is_closed_form = subsets.holds_out_each_row()
        if is_closed_form and len(y) > MAX_LEAVE_ONE_OUT_ROWS:
            raise InputError(
                f"Leave-one-out with this model takes at most {MAX_LEAVE_ONE_OUT_ROWS:,} rows; got "
                f'{len(y):,}. Use method="auto" or "split".'
            )
        self.check(subsets.get_largest_size(), table.shape[1])
        if is_closed_form and isinstance(subsets, Folds):
            folds = split_blocks(subsets, seed)
            rows = [fold.calibration for fold in folds]
            blocks = self._fit_blocks(table, y, rows)
            fit_all = partial(self._fit_from_blocks, table, y, rows, blocks)
            return _LeftOut(join_blocks(subsets, folds, blocks), _Deferred(fit_all))
        if (row_count := subsets.n_models * subsets.get_largest_size()) > MAX_FITTED_ROWS:
            raise InputError(
                f"That is {subsets.n_models:,} fits on {row_count:,} rows in all, and this model "
                f'takes at most {MAX_FITTED_ROWS:,}. Use method="auto" or "split".'
            )
        # A bag's repeated rows would pass for proof that there is no noise.
        seen = [np.unique(subsets.seen(model)) for model in range(subsets.n_models)]
        stacks = [self._fit_rows(table[rows], y[rows]) for rows in seen]
        held_out = subsets.pool(
            stack.predict(table[subsets.unseen(model)])[:, 0] for model, stack in enumerate(stacks)
        )
        return Concatenated(stacks, np.arange(len(stacks)), held_out)

    def _get_fitter(self, table: TypedTable) -> Fitter | None:
        is_small = len(table) <= MAX_DRAWN_ROWS and table.shape[1] <= kernel.MAX_COLUMNS
        # Beside the other components, half as many heads are nearly as accurate.
        heads, kept = (math.ceil(count / 2) for count in (self.config.heads, self.config.kept))
        return self.fitter._replace(heads=heads, kept=kept) if is_small else None

    def _fit_blocks(self, table: TypedTable, y: Floats, blocks: list[Ints]) -> list[Block]:
        return parallel_map(partial(Block.fit, self._get_fitter(table), table, y), blocks, CPU)

    def _fit_rows(self, table: TypedTable, y: Floats) -> Stack:
        """One fit on all rows, whose components are weighed by their held-out errors."""
        order = np.random.default_rng(0).permutation(len(y))
        if len(y) > MAX_LEAVE_ONE_OUT_ROWS:
            table, y = table[order], y[order]
            rows = np.arange(VALIDATION_ROWS, min(len(y), VALIDATION_ROWS + MAX_LEAVE_ONE_OUT_ROWS))
            trial = Components.fit(None, table[rows], y[rows], None)
            features = trial.scaler.transform(table[:VALIDATION_ROWS])
            predictions = trial.to_target(trial.predict(features)[..., 0])
            return self._fit_stack(table, y, np.arange(VALIDATION_ROWS), predictions)
        if len(y) < BLOCK_COUNT:
            table, y, order = table[[0, 0]], y[[0, 0]], np.arange(2)
        blocks = [np.sort(part) for part in np.array_split(order, BLOCK_COUNT)]
        return self._fit_from_blocks(table, y, blocks, self._fit_blocks(table, y, blocks))

    def _fit_from_blocks(
        self, table: TypedTable, y: Floats, rows: list[Ints], blocks: list[Block]
    ) -> Stack:
        predictions = np.concatenate([block.component_predictions for block in blocks], axis=-1)
        stack = self._fit_stack(table, y, np.concatenate(rows), predictions)
        return replace(stack, partners=[block.stack.components for block in blocks])

    @torch.no_grad()
    def _fit_stack(self, table: TypedTable, y: Floats, rows: Ints, predictions: Floats) -> Stack:
        fit = partial(Components.fit, self._get_fitter(table), table, y)
        is_small = len(y) <= MAX_SINGLE_THREAD_ROWS
        components = parallel_map(fit, [None], CPU)[0] if is_small else fit(None)
        predictions = components.from_target(predictions)[..., None]
        return Stack.fit(components, table, rows, predictions, leaves_one_out=False)


@dataclass(frozen=True)
class _Deferred:
    """The fit on all rows, which jackknife+ intervals do not need, made on first use."""

    fit: Callable[[], Stack]

    @cached_property
    def stack(self) -> Stack:
        return self.fit()

    def held_out(self) -> Prediction:
        return self.stack.held_out()

    def predict(self, X: TypedTable) -> Prediction:
        return self.stack.predict(X)


@dataclass(frozen=True)
class _LeftOut:
    folds: Ensemble
    all_rows: Ensemble

    def held_out(self) -> Prediction:
        return self.folds.held_out()

    def predict(self, X: TypedTable) -> Prediction:
        return self.folds.predict(X)

    def on_all_rows(self) -> Ensemble:
        return self.all_rows
