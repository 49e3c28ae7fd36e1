"""The structure of the calibration rows: weights, groups, strata and blocks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from conformal.arrays import Floats, Ints
from conformal.weights import effective_sample_size

UNSEEN_STRATUM = -1


@dataclass(frozen=True)
class Design:
    """Each array has one value for each of the C calibration rows."""

    row_count: int
    weights: Floats | None = None
    """Likelihood ratios."""
    groups: Ints | None = None
    strata: Ints | None = None
    blocks: Ints | None = None
    group_sizes: Ints | None = None
    """The number of rows in each row's group, over all strata."""

    def select(self, rows: Ints) -> Self:
        arrays = self.weights, self.groups, self.strata, self.blocks, self.group_sizes
        selected: list[Any] = [None if array is None else array[rows] for array in arrays]
        return type(self)(len(rows), *selected)

    def count_units(self) -> int:
        """The number of exchangeable units: groups if there are any, and otherwise rows."""
        return self.row_count if self.groups is None else len(np.unique(self.groups))

    def get_mass(self) -> float:
        """As `count_units`, with each group counted by the fraction of its rows that are here."""
        if self.group_sizes is None:
            return self.count_units()
        return round(float((1 / self.group_sizes).sum()), 9)

    def has_partial_groups(self) -> bool:
        """Whether a group of this stratum also has rows in another stratum."""
        if self.groups is None or self.group_sizes is None:
            return False
        return bool((np.bincount(self.groups)[self.groups] < self.group_sizes).any())

    def get_effective_size(self) -> float:
        return self.count_units() if self.weights is None else effective_sample_size(self.weights)

    def get_strata_rows(self) -> dict[int, Ints]:
        return {} if self.strata is None else _split_by_value(self.strata)

    def match_strata(self, query_strata: Ints | None) -> Iterator[tuple[Ints | None, Any]]:
        """The calibration rows (None for all) and the queries of each stratum that has both."""
        if query_strata is None:
            yield None, slice(None)
            return
        strata_rows = self.get_strata_rows()
        for stratum, queries in _split_by_value(query_strata).items():
            rows = strata_rows.get(stratum)
            if rows is not None and (self.weights is None or self.weights[rows].any()):
                yield rows, queries


@dataclass(frozen=True)
class Queries:
    """What is known of the Q queries apart from their features."""

    names: Any
    weights: Floats | None = None
    strata: Ints | None = None

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: Any) -> Self:
        arrays = self.names, self.weights, self.strata
        return type(self)(*(None if array is None else array[rows] for array in arrays))


def _split_by_value(codes: Ints) -> dict[int, Ints]:
    # NumPy sorts 16-bit integers by radix, which is several times faster.
    keys = codes.astype(np.int16) if codes.max(initial=0) < 2**15 else codes
    order = keys.argsort(kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(keys[order])) + 1)
    return {int(codes[part[0]]): part for part in parts if len(part)}
