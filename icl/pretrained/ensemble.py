"""The batching engine: encode the members of many contexts together, and cache them for queries."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, is_dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from conformal.arrays import Floats
from conformal.prediction import Prediction
from conformal.subsets import Subsets
from icl.pretrained.backend import LEVELS, Backend, Context, Member

PASS_CELLS = 1 << 16
"""The most context cells, by `count_cells`, in one forward pass on a CPU."""
GPU_PASS_FACTOR = 8
MAX_QUERY_ROWS = 4096
"""The most pairs of a member and a query decoded at once. Each has thousands of outputs."""


class ConstantContext:
    """A context with constant labels or no varying column: it predicts its labels' distribution."""

    members: Sequence[Member] = ()

    def __init__(self, y: Floats) -> None:
        median = np.median(y)
        # Centering makes the mean of constant labels exact.
        self.output = np.r_[median + np.mean(y - median), np.quantile(y, LEVELS)]

    def transform_queries(self, X: Floats) -> list[Tensor]:
        return []

    def combine_outputs(self, X: Floats, outputs: Sequence[Tensor]) -> Floats:
        return np.tile(self.output, (len(X), 1))


class EncodedGroup:
    """Contexts whose members share forward passes, with the cache of each pass."""

    @torch.no_grad()
    def __init__(self, backend: Backend, contexts: Sequence[Context]) -> None:
        self.backend, self.contexts = backend, contexts
        self.members = [member for context in contexts for member in context.members]
        self.passes = [
            (indices, backend.encode_members([self.members[index] for index in indices]))
            for indices in _split_passes(backend, self.members)
        ]

    @torch.no_grad()
    def predict(self, queries: Floats) -> Floats:
        """queries [G, Q, P], one table for each of the G contexts -> [G, Q, 1 + L]."""
        outputs = np.empty((*queries.shape[:2], 1 + len(LEVELS)))
        row_count = min(MAX_QUERY_ROWS, 4 * get_pass_cells(self.backend) // queries.shape[2])
        chunk_size = max(1, row_count // max(1, len(self.members)))
        for start in range(0, queries.shape[1], chunk_size):
            chunk = slice(start, start + chunk_size)
            outputs[:, chunk] = self._predict_chunk(queries[:, chunk])
        # Rounding can reverse adjacent quantiles.
        outputs[..., 1:].sort()
        return outputs

    def _predict_chunk(self, queries: Floats) -> list[Floats]:
        pairs = list(zip(self.contexts, map(np.array, queries), strict=True))
        inputs = [rows for context, X in pairs for rows in context.transform_queries(X)]
        outputs: dict[int, Tensor] = {}
        for indices, cache in self.passes:
            members = [self.members[index] for index in indices]
            batch = torch.stack([inputs[index] for index in indices])
            decoded = self.backend.decode_queries(cache, members, batch)
            outputs.update(zip(indices, decoded, strict=True))
        ordered = (outputs[index] for index in range(len(inputs)))
        return [
            context.combine_outputs(X, [next(ordered) for _ in context.members])
            for context, X in pairs
        ]


@dataclass
class CacheBudget:
    remaining_bytes: int

    def reserve_bytes(self, byte_count: int) -> bool:
        """Subtract `byte_count` if that much remains, and return whether it did."""
        if is_available := byte_count <= self.remaining_bytes:
            self.remaining_bytes -= byte_count
        return is_available


class PretrainedEnsemble:
    """One context for each subset. Groups beyond `budget` are refitted by each `predict`."""

    def __init__(
        self, backend: Backend, X: Floats, y: Floats, subsets: Subsets, budget: CacheBudget
    ) -> None:
        self.backend, self.X, self.y, self.subsets = backend, X.copy(), y.copy(), subsets
        self.groups: list[tuple[list[int], EncodedGroup | None]] = []
        held_out: list[Prediction] = []
        for models, contexts in self._group_contexts():
            group = EncodedGroup(backend, contexts)
            unseen = [subsets.unseen(model) for model in models]
            # Rows are repeated to a common length, and the surplus outputs dropped.
            padded = np.stack([np.resize(rows, max(map(len, unseen))) for rows in unseen])
            for output, rows in zip(group.predict(X[padded]), unseen, strict=True):
                held_out.append(_to_prediction(output[: len(rows)]))
            is_cached = budget.reserve_bytes(count_bytes([group.members, group.passes]))
            self.groups.append((models, group if is_cached else None))
            del group  # Frees an uncached group before the next is encoded.
        self._held_out = subsets.pool(held_out)

    def held_out(self) -> Prediction:
        return self._held_out

    def predict(self, X: Floats) -> Prediction:
        outputs = np.empty((len(X), self.subsets.n_models, 1 + len(LEVELS)))
        for models, group in self.groups:
            if group is None:
                group = EncodedGroup(self.backend, [self._fit_context(model) for model in models])
            queries = np.broadcast_to(X, (len(models), *X.shape))
            outputs[:, models] = group.predict(queries).swapaxes(0, 1)
        return _to_prediction(outputs)

    def _fit_context(self, model: int) -> Context:
        rows = self.subsets.seen(model)
        X, y = self.X[rows], self.y[rows]
        if (y == y[0]).all() or (X[0] == X).all():
            return ConstantContext(y)
        return self.backend.fit_context(X, y)

    def _group_contexts(self) -> Iterator[tuple[list[int], list[Context]]]:
        """Consecutive models and their contexts: as many as fit in a pass, and at least one."""
        contexts: dict[int, Context] = {}
        total_cells = 0
        for model in range(self.subsets.n_models):
            context = self._fit_context(model)
            cell_count = sum(map(count_cells, context.members))
            if contexts and total_cells + cell_count > get_pass_cells(self.backend):
                yield list(contexts), list(contexts.values())
                contexts, total_cells = {}, 0
            contexts[model] = context
            total_cells += cell_count
        if contexts:
            yield list(contexts), list(contexts.values())


def get_pass_cells(backend: Backend) -> int:
    return PASS_CELLS * (1 if backend.device.type == "cpu" else GPU_PASS_FACTOR)


def count_cells(member: Member) -> int:
    """A proxy for memory. The networks add up to 128 tokens to a column, and 8 to a row."""
    row_count, column_count = member.x.shape
    return max(row_count, 128) * (column_count + 8)


def count_bytes(value: Any) -> int:
    """The size of the tensors in nested dataclasses, dicts, lists and tuples."""
    if isinstance(value, Tensor):
        return value.nbytes
    if is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        value = list(value.values())
    return sum(map(count_bytes, value)) if isinstance(value, list | tuple) else 0


def _split_passes(backend: Backend, members: Sequence[Member]) -> Iterator[list[int]]:
    """The indices of the members in each forward pass."""
    by_shape = defaultdict(list)
    for index, member in enumerate(members):
        by_shape[member.x.shape].append(index)
    for indices in by_shape.values():
        size = max(1, get_pass_cells(backend) // count_cells(members[indices[0]]))
        size = size if backend.supports_batches else 1
        yield from (indices[start : start + size] for start in range(0, len(indices), size))


def _to_prediction(outputs: Floats) -> Prediction:
    return Prediction(outputs[..., 0].copy(), quantiles=outputs[..., 1:], levels=LEVELS)
