"""A typed table as the components take it, by statistics of the tuning rows alone."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from conformal.arrays import Bools, Floats
from conformal.encoding import Encoding
from conformal.outliers import compute_core_range, find_outliers
from conformal.schema import TypedTable

LINEAR_RANGE = 4
"""Standardized values grow only logarithmically beyond this."""


class Features(NamedTuple):
    standardized: Floats  # [N, P]
    ranks: Floats  # [N, P], in [0, 1]
    codes: Floats  # [N, C], of the categories; NaN equals nothing
    encoded: Floats  # [N, E]: the numbers, and indicators of the most frequent categories
    overshoot: Floats  # [N, P], the part of `standardized` that is outside the column's range
    excess: Floats  # [N], the largest distance outside a column's range, in ranges

    def select(self, rows: Any) -> "Features":
        return Features(*(part[rows] for part in self))


@dataclass(frozen=True)
class Scaler:
    core_range: Floats  # [2, columns]
    encoding: Encoding
    numeric_encoding: Encoding
    center: Floats
    scale: Floats
    knots: list[tuple[Floats, Floats]]
    """For each numeric column, its distinct values and their ranks."""

    @classmethod
    def fit(cls, table: TypedTable) -> Self:
        core_range = np.where(_is_category(table), np.nan, compute_core_range(table.values))
        table = _clip_outliers(table, core_range)
        numeric_encoding = Encoding.fit(_select_numeric(table))
        numbers = numeric_encoding.transform(_select_numeric(table))
        knots = [_compute_rank_knots(column) for column in numbers.T]
        core = numbers.clip(*compute_core_range(numbers))
        # Standardizing a rare indicator would set its rows far from all others.
        is_coarse = np.array([len(values) <= 2 for values, _ in knots]) | (np.ptp(core, 0) == 0)
        scale = np.where(is_coarse, np.ptp(numbers, axis=0) / 2, core.std(axis=0))
        encoding = Encoding.fit(_select_categories(table), minimum_count=1)
        # A constant column has no unit, so it is ignored.
        scale = np.where(scale > 0, scale, np.inf)
        return cls(core_range, encoding, numeric_encoding, core.mean(axis=0), scale, knots)

    def find_outlying_rows(self, table: TypedTable) -> Bools:
        return np.asarray(find_outliers(table.values, self.core_range).any(axis=1))

    def transform(self, table: TypedTable) -> Features:
        table = _clip_outliers(table, self.core_range)
        numbers = self.numeric_encoding.transform(_select_numeric(table))
        ranks = [np.interp(x, *knots) for x, knots in zip(numbers.T, self.knots, strict=True)]
        low, high = np.array([values[[0, -1]] for values, _ in self.knots]).T
        excess = np.maximum(low - numbers, numbers - high) / np.where(
            high > low, high - low, np.inf
        )
        linear = ((numbers - self.center) / self.scale).clip(-1e30, 1e30)
        standardized = _compress(linear)
        return Features(
            standardized,
            np.column_stack(ranks),
            table.values[:, _is_category(table)],
            np.hstack([linear, self.encoding.transform(_select_categories(table))]),
            standardized - _compress((numbers.clip(low, high) - self.center) / self.scale),
            excess.max(axis=1, initial=0),
        )


def _compress(z: Floats) -> Floats:
    inner = z.clip(-LINEAR_RANGE, LINEAR_RANGE)
    return np.asarray(inner + np.sign(z) * np.log1p(np.abs(z - inner)))


def _is_category(table: TypedTable) -> Bools:
    return np.array([kind == "category" for kind in table.kinds], dtype=bool)


def _select_numeric(table: TypedTable) -> TypedTable:
    kinds = tuple(kind for kind in table.kinds if kind != "category")
    return TypedTable(table.values[:, ~_is_category(table)], kinds)


def _select_categories(table: TypedTable) -> TypedTable:
    values = table.values[:, _is_category(table)]
    return TypedTable(values, ("category",) * values.shape[1])


def _clip_outliers(table: TypedTable, core_range: Floats) -> TypedTable:
    is_outlier = find_outliers(table.values, core_range)
    return replace(table, values=np.where(is_outlier, table.values.clip(*core_range), table.values))


def _compute_rank_knots(column: Floats) -> tuple[Floats, Floats]:
    """The mean of the ranks among the rows and among the distinct values."""
    values, counts = np.unique(column, return_counts=True)
    if len(values) == 1:
        return values, np.array([0.5])
    ranks = counts.cumsum() - counts / 2
    return values, ((ranks - ranks[0]) / np.ptp(ranks) + np.linspace(0, 1, len(values))) / 2
