"""Fixed-size ring buffers, which keep the cost of a step independent of the history.

For the few values of one step, Python floats are several times faster than NumPy calls.
"""

import math
from collections.abc import Sequence

import numpy as np

from conformal.arrays import Floats


class DelayLine:
    """Holds the row for horizon h for h steps, until its target is observed."""

    def __init__(self, horizon: int, *shape: int) -> None:
        self.values = np.full((horizon * horizon, *shape), np.nan)
        self.horizon, self.start = horizon, 0
        self.due_offsets = np.arange(horizon) * (1 - horizon)

    def push(self, values: Floats) -> None:
        """Store values [H, ...] for the next H steps."""
        self.start = (self.start + self.horizon) % len(self.values)
        self.values[self.start : self.start + self.horizon] = values

    def get_due(self) -> Floats:
        """[H, ...]: what each horizon stored for the next step, or NaN."""
        if self.horizon == 1:
            return self.values.copy()
        # Negative indices wrap around.
        return self.values.take(self.due_offsets + self.start, axis=0)


class SlidingWindow:
    """The most recent `size` values of each horizon. Unused slots hold infinity."""

    def __init__(self, horizon: int, size: int) -> None:
        self.values = np.full((horizon, size), np.inf)
        self.total_counts = [0] * horizon

    def append(self, values: Floats) -> None:
        """Add values [H], skipping NaN."""
        size = self.values.shape[1]
        for index, value in enumerate(values.tolist()):
            if not math.isnan(value):
                self.values[index, self.total_counts[index] % size] = value
                self.total_counts[index] += 1

    def get_counts(self) -> list[int]:
        size = self.values.shape[1]
        return [min(count, size) for count in self.total_counts]

    def compute_conformal_quantiles(self, alphas: Sequence[float]) -> list[float]:
        """For each horizon's alpha, the value of rank ceil((1 - alpha)(n + 1))."""
        return self.select_ranks(list(map(compute_rank, alphas, self.get_counts())))

    def select_ranks(self, ranks: Sequence[int]) -> list[float]:
        """Each horizon's value of that rank, or infinity beyond ranks 1 to n."""
        ordered = np.sort(self.values)
        return [
            -math.inf if rank < 1 else math.inf if rank > count else ordered.item(index, rank - 1)
            for index, (rank, count) in enumerate(zip(ranks, self.get_counts(), strict=True))
        ]

    def interpolate_quantiles(self, levels: Floats) -> Floats:
        """levels [L] -> [H, L], finite. A horizon with no values gives 0."""
        counts = np.array(self.get_counts())[:, None]
        last = np.maximum(counts - 1, 0)
        positions = np.clip(levels * (counts + 1) - 1, 0, last)
        below, ordered = positions.astype(np.intp), np.where(counts, np.sort(self.values), 0)
        rows = np.arange(len(counts))[:, None]
        lower, upper = ordered[rows, below], ordered[rows, np.minimum(below + 1, last)]
        return np.asarray(lower + (positions - below) * (upper - lower))


def compute_rank(alpha: float, count: int) -> int:
    return math.ceil((1 - alpha) * (count + 1) - 1e-9)
