"""Tables -> finite floats. No target is read."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted

from conformal.arrays import Floats, Table
from conformal.errors import InputError
from conformal.schema import Column, Kind, Schema, TypedTable

MAX_LEVELS = 32
"""A category column gets one indicator for each of its most frequent values, up to this many."""
MAX_FULL_LEVELS = 256
_YEAR = 365.2425
_CALENDAR_SUFFIXES = ("", "_year_sin", "_year_cos", "_weekday", "_day_sin", "_day_cos")


class Encoder(TransformerMixin, BaseEstimator):
    """Turn a DataFrame or a 2-D array into finite floats.

    - Numbers and booleans pass through unscaled; ordered categoricals become their rank, and
      durations seconds. Missing values get the median, and an indicator column if the fitted
      table had any.
    - Dates, periods and clock times become days, and the season, weekday and time of day where
      those vary.
    - Text that spells numbers, dates or times is parsed in the notation of the fitted table.
    - Other text and categoricals become indicators. Rare and unseen values have none, or lie
      midway if the column has only two values.
    - Row counters, identifiers and text that seldom repeats are dropped, and listed in `dropped_`.

    DataFrame columns are matched by name, and anything else by position.
    """

    def fit(self, X: Table, y: Any = None) -> Self:
        self.schema_ = Schema.infer(X)
        self.n_features_in_ = self.schema_.width
        names = self.schema_.names
        if names and all(isinstance(name, str) for name in names):
            self.feature_names_in_ = np.array(names, dtype=object)
        elif hasattr(self, "feature_names_in_"):
            del self.feature_names_in_
        self.encoding_ = Encoding.fit(self.schema_.read(X))
        constant = [column.name for column in self.schema_.columns if len(column.levels) == 1]
        self.dropped_: list[Any] = [*self.schema_.dropped, *constant]
        return self

    def transform(self, X: Table) -> Floats:
        check_is_fitted(self)
        return self.encoding_.transform(self.schema_.read(X))

    def get_feature_names_out(
        self, input_features: Sequence[str] | None = None
    ) -> NDArray[np.object_]:
        """Distinct names of the output columns, such as "age", "age_missing" and "town_Oslo"."""
        check_is_fitted(self)
        fitted_names = getattr(self, "feature_names_in_", None)
        names = fitted_names if input_features is None else input_features
        if names is None:
            names = [f"x{position}" for position in range(self.n_features_in_)]
        if len(names) != self.n_features_in_:
            raise InputError(
                "input_features should have length equal to the number of features "
                f"({self.n_features_in_}), got {len(names)}."
            )
        if fitted_names is not None and list(names) != list(fitted_names):
            raise InputError(f"input_features is not equal to feature_names_in_: {list(names)}.")
        output_names = [
            f"{names[column.position]}{suffix}"
            for column, code in zip(self.schema_.columns, self.encoding_.codes, strict=True)
            for suffix in code.get_suffixes(column)
        ]
        return np.array(_deduplicate_names(output_names or ["constant"]), dtype=object)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags


class _Code(Protocol):
    def encode(self, values: Floats) -> Floats: ...

    def get_suffixes(self, column: Column) -> list[str]:
        """What each output column appends to the name of the input column."""


@dataclass(frozen=True)
class Encoding:
    """The statistics that encoding takes from the rows: medians, levels and calendar parts."""

    codes: list[_Code]
    is_plain: bool

    @classmethod
    def fit(cls, table: TypedTable, minimum_count: int = 2) -> Self:
        """A category needs `minimum_count` rows to get an indicator."""
        if is_plain := table.is_plain():
            medians = np.median(table.values, axis=0)
            return cls([_Numbers(median, has_indicator=False) for median in medians], is_plain)
        columns = zip(table.kinds, table.values.T, strict=True)
        return cls([_fit_code(kind, values, minimum_count) for kind, values in columns], is_plain)

    def with_all_levels(self, table: TypedTable) -> Self:
        """One indicator for every category of `table`, in columns of at most `MAX_FULL_LEVELS`.

        For a learner that ignores columns of zeros this equals an indicator for every possible
        category, so it takes nothing from the rows.
        """
        codes = list(self.codes)
        for index, (kind, values) in enumerate(zip(table.kinds, table.values.T, strict=True)):
            if kind == "category" and len(levels := np.unique(values)) <= MAX_FULL_LEVELS:
                codes[index] = _Levels(levels)
        return replace(self, codes=codes)

    def transform(self, table: TypedTable) -> Floats:
        if self.is_plain and table.is_plain():
            return table.values
        columns = zip(self.codes, table.values.T, strict=True)
        encoded = np.hstack([np.empty((len(table), 0)), *(c.encode(v) for c, v in columns)])
        # Learners need at least one column, even if only the target's distribution is left.
        return encoded if encoded.shape[1] else np.zeros((len(table), 1))


@dataclass(frozen=True)
class _Numbers:
    fill: float
    has_indicator: bool

    def encode(self, values: Floats) -> Floats:
        return _fill_missing(values[:, None], self.fill, self.has_indicator)

    def get_suffixes(self, column: Column) -> list[str]:
        return ["", "_missing"] if self.has_indicator else [""]


@dataclass(frozen=True)
class _Dates:
    parts: list[int]
    fill: Floats
    has_indicator: bool

    def encode(self, values: Floats) -> Floats:
        return _fill_missing(
            _compute_calendar(values)[:, self.parts], self.fill, self.has_indicator
        )

    def get_suffixes(self, column: Column) -> list[str]:
        return [_CALENDAR_SUFFIXES[part] for part in self.parts] + ["_missing"] * self.has_indicator


@dataclass(frozen=True)
class _Levels:
    levels: Floats
    binary: bool = False
    """Of two values, the second indicator would be redundant."""

    def encode(self, values: Floats) -> Floats:
        indicators = np.asarray(values[:, None] == self.levels, dtype=np.float64)
        return (1 + indicators[:, :1] - indicators[:, 1:]) / 2 if self.binary else indicators

    def get_suffixes(self, column: Column) -> list[str]:
        codes = self.levels[:1] if self.binary else self.levels
        return [f"_{column.levels[int(code)] or 'missing'}" for code in codes]


def _fit_code(kind: Kind, values: Floats, minimum_count: int) -> _Code:
    known = values[~np.isnan(values)]
    has_indicator = len(known) < len(values)
    if not len(known):
        return _Levels(np.empty(0))
    if kind == "number":
        return _Numbers(float(np.median(known)), has_indicator)
    if kind == "date":
        calendar, span = _compute_calendar(known), np.ptp(known)
        # A cycle that is longer than the span of the dates only repeats the trend. Clock times
        # never span a full day, so half a day is enough for the daily cycle.
        is_spanned = np.array([True, *[span > _YEAR] * 2, span > 14, *[span > 0.5] * 2])
        parts = [0, *(1 + np.flatnonzero((is_spanned & (np.ptp(calendar, axis=0) > 1e-6))[1:]))]
        return _Dates(parts, np.median(calendar[:, parts], axis=0), has_indicator)
    levels, counts = np.unique(known, return_counts=True)
    order = np.argsort(-counts, kind="stable")
    if len(levels) <= 2:
        return _Levels(levels[order], binary=True) if len(levels) == 2 else _Levels(np.empty(0))
    return _Levels(levels[order[counts[order] >= minimum_count][:MAX_LEVELS]])


def _deduplicate_names(names: list[str]) -> list[str]:
    """Append "_2", "_3" and so on to repeated names, which polars does not accept."""
    result: dict[str, None] = {}
    for name in names:
        candidate, count = name, 1
        while candidate in result:
            count += 1
            candidate = f"{name}_{count}"
        result[candidate] = None
    return list(result)


def _compute_calendar(days: Floats) -> Floats:
    """[N] -> [N, 6]: trend, season (two), weekday, time of day (two)."""
    year, day = 2 * np.pi * days / _YEAR, 2 * np.pi * (days % 1)
    weekday = (np.floor(days) + 3) % 7
    return np.column_stack([days, np.sin(year), np.cos(year), weekday, np.sin(day), np.cos(day)])


def _fill_missing(values: Floats, fill: Floats | float, has_indicator: bool) -> Floats:
    is_missing = np.isnan(values)
    filled = np.where(is_missing, fill, values)
    return np.hstack([filled, is_missing[:, :1]]) if has_indicator else filled
