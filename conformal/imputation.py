"""Intervals for queries with a missing value or a category that training seldom has.

An encoding fills such a cell with a typical value, and the model is then as confident as if that
value were known. So the query is also predicted with the values of its nearest training rows, and
its interval is widened towards the hull of those intervals. A wider interval keeps its guarantee.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from conformal.arrays import Bools, Floats, Ints, chunks
from conformal.encoding import MAX_LEVELS
from conformal.schema import TypedTable

DONOR_COUNT = 20
POOL_SIZE = 500
"""Donors come from at most this many training rows."""
FADE_START, FADE_END = 5, 15
"""The widening fades out between these numbers of training rows with such a cell, since the model
and the calibration then account for them. Below 100 rows, they are percentages."""


@dataclass(frozen=True)
class Imputation:
    """The A affected queries of a table, and D completed versions of each."""

    rows: Ints
    cells: Bools  # [A, P]
    strength: Floats  # [A], in (0, 1]
    table: TypedTable  # [A * D, P]

    def get_sources(self, query_count: int) -> Ints:
        """The query behind each row of the table followed by its completed rows."""
        return np.concatenate([np.arange(query_count), self.rows.repeat(DONOR_COUNT)])

    def merge_means(self, values: Floats) -> Floats:
        """[Q + A * D] -> [Q]"""
        own, completed = self._split(values)
        own[self.rows] += self.strength * (completed - own[self.rows, None]).mean(axis=1)
        return own

    def merge_endpoints(self, endpoints: Floats) -> Floats:
        """[2, Q + A * D] -> [2, Q]"""
        return np.stack([-self._widen(-endpoints[0]), self._widen(endpoints[1])])

    def _widen(self, upper: Floats) -> Floats:
        own, completed = self._split(upper)
        with np.errstate(invalid="ignore"):
            own[self.rows] += self.strength * np.fmax(completed.max(axis=1) - own[self.rows], 0)
        return own

    def _split(self, values: Floats) -> tuple[Floats, Floats]:
        query_count = len(values) - len(self.table)
        return values[:query_count].copy(), values[query_count:].reshape(-1, DONOR_COUNT)


@dataclass(frozen=True)
class Imputer:
    """It depends on the training rows alone, so no query affects another."""

    pool: TypedTable
    strength: Floats  # [P]
    rare_levels: dict[int, Floats]

    @classmethod
    def fit(cls, table: TypedTable, groups: Ints | None) -> Self:
        """The rows must be in random order."""
        is_unknown, rare_levels = np.isnan(table.values), {}
        for index in [index for index, kind in enumerate(table.kinds) if kind == "category"]:
            column = table.values[:, index]
            # A level that one group has to itself is unseen whenever that group is held out.
            units = column if groups is None else np.unique([column, groups], axis=1)[0]
            levels, counts = np.unique(units[~np.isnan(units)], return_counts=True)
            is_rare = counts == 1
            is_rare[np.argsort(-counts, kind="stable")[MAX_LEVELS:]] = True
            rare_levels[index] = levels[is_rare]
            is_unknown[:, index] |= np.isin(column, rare_levels[index])
        counts = is_unknown.sum(axis=0) * max(1, 100 / len(table))
        strength = ((FADE_END - counts) / (FADE_END - FADE_START)).clip(0, 1)
        # Donors have nothing to offer in a constant column.
        strength *= np.fmin.reduce(table.values) < np.fmax.reduce(table.values)
        return cls(table[np.arange(min(POOL_SIZE, len(table)))], strength, rare_levels)

    def impute(self, table: TypedTable) -> Imputation | None:
        cells = np.isnan(table.values)
        for index, levels in self.rare_levels.items():
            cells[:, index] |= np.isin(table.values[:, index], levels)
        if not cells.any():
            return None
        cells &= (self.strength > 0) & ~np.isnan(self.pool.values).all(axis=0)
        rows = np.flatnonzero(cells.any(axis=1))
        if not len(rows):
            return None
        cells = cells[rows]
        completed = table.values[rows, None].repeat(DONOR_COUNT, axis=1)
        for part in chunks(len(rows), self.pool.values.size, 2**20):
            self._fill(completed[part], cells[part])
        completed_table = TypedTable(completed.reshape(-1, table.shape[1]), table.kinds)
        return Imputation(rows, cells, (cells * self.strength).max(axis=1), completed_table)

    def _fill(self, completed: Floats, cells: Bools) -> None:
        """Overwrite the `cells` [A, P] of completed [A, D, P] with the donors' values."""
        pool = self.pool.values
        is_category = np.array(self.pool.kinds) == "category"
        deviation = np.ma.masked_invalid(pool).std(axis=0).filled(0)
        differences = np.where(cells, np.nan, completed[:, 0])[:, None] - pool
        differences /= np.where(is_category | (deviation == 0), 1, deviation)
        # Two different categories are as far apart as two random values of a numeric column.
        squares = np.where(is_category, 2 * np.sign(np.abs(differences)), differences**2)
        nearest = np.nan_to_num(squares, nan=2, posinf=1e300).sum(axis=2).argsort(kind="stable")
        for index in np.flatnonzero(cells.any(axis=0)):
            values = pool[nearest[cells[:, index]], index]
            known = values[~np.isnan(values)].reshape(len(values), -1)
            completed[cells[:, index], :, index] = known[:, np.arange(DONOR_COUNT) % known.shape[1]]
