"""The support of the training rows, in the columns where the target rows significantly leave it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from conformal.arrays import Bools, Floats, Ints, Table, get_row_names
from conformal.novelty import compute_exceedance_p_value, compute_unseen_p_value
from conformal.schema import Schema

FALSE_ALARM_RATE = 1e-4
"""For the whole table: the probability that exchangeable rows get any limit."""


@dataclass(frozen=True)
class _Limits:
    """The supported values of one column. The defaults support every value."""

    minimum: float = -np.inf
    maximum: float = np.inf
    allows_nan: bool = True
    """NaN is a missing value or an unseen category."""

    def find_violations(self, values: Floats) -> Bools:
        is_outside = (values < self.minimum) | (values > self.maximum)
        return np.asarray(is_outside | (np.isnan(values) & (not self.allows_nan)))


@dataclass(frozen=True)
class Support:
    """Limits for each column of `schema`. Without a schema, every row is supported."""

    schema: Schema | None = None
    limits: tuple[_Limits, ...] = ()

    @classmethod
    def fit(cls, X_train: Table, X_target: Table) -> Self:
        schema = Schema.infer(X_train)
        train, target = schema.read(X_train), schema.read(X_target)
        # Bonferroni's correction, for up to three tests in each column.
        level = FALSE_ALARM_RATE / max(3 * len(train.kinds), 1)
        limits = tuple(
            (_fit_category_limits if kind == "category" else _fit_range_limits)(old, new, level)
            for kind, old, new in zip(train.kinds, train.values.T, target.values.T, strict=True)
        )
        return cls(schema, limits) if set(limits) - {_Limits()} else cls()

    def find_unsupported(self, X: Table) -> pd.DataFrame:
        """Booleans [Q, columns], for the columns in which X has an unsupported value."""
        cells: dict[Hashable, Bools] = {}
        if self.schema is not None:
            columns = zip(
                self.schema.columns, self.limits, self.schema.read(X).values.T, strict=True
            )
            for column, limits, values in columns:
                if (violations := limits.find_violations(values)).any():
                    # Column names need not be unique.
                    cells[column.name] = violations | cells.get(column.name, False)
        return pd.DataFrame(cells, index=get_row_names(X), dtype=bool)

    def find_supported_rows(self, X: Table) -> Ints:
        return np.flatnonzero(~self.find_unsupported(X).to_numpy(dtype=bool).any(axis=1))


def _fit_range_limits(train: Floats, target: Floats, level: float) -> _Limits:
    def is_significant(is_outside: Bools) -> bool:
        return compute_exceedance_p_value(int(is_outside.sum()), len(target), len(train)) < level

    minimum, maximum = float(np.nanmin(train)), float(np.nanmax(train))
    return _Limits(
        minimum if is_significant(target < minimum) else -np.inf,
        maximum if is_significant(target > maximum) else np.inf,
        bool(np.isnan(train).any()) or not is_significant(np.isnan(target)),
    )


def _fit_category_limits(train: Floats, target: Floats, level: float) -> _Limits:
    if np.isnan(train).any():
        return _Limits()
    level_counts = np.unique(train, return_counts=True)[1]
    p_value = compute_unseen_p_value(int(np.isnan(target).sum()), len(target), level_counts)
    return _Limits(allows_nan=p_value >= level)
