"""Training batches for the `table` architecture: a fixed cycle of shapes of similar cost."""

import dataclasses
import math
import statistics
from typing import Any, NamedTuple

import torch

from icl.priors import Batch
from icl.training.job import Resolved
from icl.training.sampling import Sampler

SHAPE_COUNT = 47
CONTEXT_STRIDE, COLUMN_STRIDE = 17, 33
"""A rank-1 lattice modulo `SHAPE_COUNT`: it covers the plane evenly, and so do adjacent steps."""
MIN_CONTEXT_SIZE, MODAL_CONTEXT_SIZE = 8, 200
MEDIAN_COLUMN_COUNT, COLUMN_COUNT_SIGMA = 10, 0.92
QUERIES_PER_CONTEXT_ROW = 0.4
REFERENCE_CONTEXT_SIZE, REFERENCE_COLUMN_COUNT = 128, 10
"""`recipe.batch` is the number of tables in a step of this shape."""
CUDA_BLOCK_CYCLES, CPU_BLOCK_CYCLES = 32, 4
"""One call of the prior serves a shape for this many cycles, which amortizes kernel launches."""


class Shape(NamedTuple):
    table_count: int
    context_size: int
    row_count: int
    column_count: int


class TableSampler(Sampler):
    """Each shape needs its own CUDA graph, so there are at most `SHAPE_COUNT` of them."""

    def __init__(self, parts: Resolved, seed: int, device: torch.device) -> None:
        super().__init__(parts, seed, device)
        self.shapes = [_create_shape(parts, index) for index in range(SHAPE_COUNT)]
        self.block_cycles = CUDA_BLOCK_CYCLES if device.type == "cuda" else CPU_BLOCK_CYCLES
        self._blocks: dict[int, tuple[int, Batch]] = {}

    def sample(self, step: int) -> tuple[Batch, int]:
        """The batch of `step`, which depends only on the seed and `step`, and its context size."""
        cycle, shape_index = divmod(step, SHAPE_COUNT)
        block_index, offset = divmod(cycle, self.block_cycles)
        stored = self._blocks.get(shape_index)
        if stored is None or stored[0] != block_index:
            stored = block_index, self._sample_block(shape_index, block_index)
            self._blocks[shape_index] = stored
        shape = self.shapes[shape_index]
        start = offset * shape.table_count
        parts = (part[start : start + shape.table_count] for part in stored[1])
        return Batch(*parts), shape.context_size

    def _sample_block(self, shape_index: int, block_index: int) -> Batch:
        shape = self.shapes[shape_index]
        generator = self.seed_generator(shape_index, block_index)
        template: Any = self.parts.prior
        prior = dataclasses.replace(template, dim=shape.column_count)
        block: Batch = prior.sample(
            self.block_cycles * shape.table_count, shape.row_count, generator
        )
        return block


def _create_shape(parts: Resolved, index: int) -> Shape:
    # Index 0 is the median shape, since compiled kernels are tuned for the first one.
    context_rank = (SHAPE_COUNT // 2 + index * CONTEXT_STRIDE) % SHAPE_COUNT
    column_rank = (SHAPE_COUNT // 2 + index * COLUMN_STRIDE) % SHAPE_COUNT
    context_size = _compute_context_size(context_rank, parts.config.max_context)
    column_count = _compute_column_count(column_rank, parts.config.dim)
    queries = parts.recipe.queries
    reference_cost = _estimate_cost(REFERENCE_CONTEXT_SIZE, REFERENCE_COLUMN_COUNT, queries)
    relative_cost = _estimate_cost(context_size, column_count, queries) / reference_cost
    # Sizes of 1 would need their own compilation.
    table_count = max(2, round(parts.recipe.batch / relative_cost))
    return Shape(table_count, context_size, _count_rows(context_size, queries), column_count)


def _compute_context_size(rank: int, maximum: int) -> int:
    """A quantile of a log-triangular distribution; the last `rank` gives `maximum`."""
    if rank == SHAPE_COUNT - 1:
        return maximum
    minimum = min(MIN_CONTEXT_SIZE, maximum)
    low, high = math.log(minimum), math.log(maximum)
    mode = math.log(max(minimum, min(MODAL_CONTEXT_SIZE, maximum / 4)))
    level = (rank + 0.5) / SHAPE_COUNT
    if level * (high - low) < mode - low:
        return round(math.exp(low + math.sqrt(level * (high - low) * (mode - low))))
    return round(math.exp(high - math.sqrt((1 - level) * (high - low) * (high - mode))))


def _compute_column_count(rank: int, maximum: int) -> int:
    """A quantile of a log-normal distribution; the last `rank` gives `maximum`."""
    if rank == SHAPE_COUNT - 1:
        return maximum
    score = statistics.NormalDist().inv_cdf((rank + 0.5) / SHAPE_COUNT)
    return min(maximum, max(2, round(MEDIAN_COLUMN_COUNT * math.exp(COLUMN_COUNT_SIGMA * score))))


def _count_rows(context_size: int, min_query_count: int) -> int:
    """Context and query rows, rounded up to a multiple of 8 for aligned matrix products."""
    return 8 * math.ceil(((1 + QUERIES_PER_CONTEXT_ROW) * context_size + min_query_count) / 8)


def _estimate_cost(context_size: int, column_count: int, min_query_count: int) -> float:
    """The time of one table on a GPU, in units of one cell without attention."""
    cell_cost, row_cost = 1 + context_size / 1000, 9 + context_size / 330
    return _count_rows(context_size, min_query_count) * (column_count * cell_cost + row_cost)
