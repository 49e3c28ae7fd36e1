"""The schema of a table, and the table of floats that it reads."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.utils import check_array

from conformal.arrays import Floats, Ints, Table
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.schema.columns import EMPTY_COLUMN, PLAIN_FORMAT, Column, Kind, infer_column
from conformal.schema.identifiers import find_identifiers


@dataclass(frozen=True)
class TypedTable:
    """Numbers, dates as days since 1970, and category codes. NaN is missing or unseen."""

    values: Floats  # [N, P]
    kinds: tuple[Kind, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.values.shape

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, rows: Any) -> Self:
        return replace(self, values=self.values[rows])

    def is_plain(self) -> bool:
        """Whether it holds only numbers, none of them missing, so that no encoding is needed."""
        return set(self.kinds) == {"number"} and not np.isnan(self.values).any()


@dataclass(frozen=True)
class Schema:
    """The type and notation of each column. `read` converts each row independently of the rest."""

    columns: tuple[Column, ...]
    dropped: dict[Hashable, str]
    """The columns that are left out, each with its reason, such as "an identifier"."""
    names: list[Hashable] | None
    """All column names of a DataFrame; None for an array."""
    width: int

    @classmethod
    def infer(cls, X: Table) -> Self:
        X = to_pandas(X)
        frame, is_frame = _convert_to_frame(X), isinstance(X, pd.DataFrame)
        if 0 in frame.shape:
            check_array(np.empty(frame.shape))
        names = frame.columns.tolist()
        columns = [Column(name, position, "number") for position, name in enumerate(names)]
        values, remaining = _read_numeric_columns(frame, columns, np.arange(len(names)))
        reasons = {}
        for position in remaining:
            series = frame.iloc[:, position]
            if series.dtype.kind in "fiub":
                values[:, position] = PLAIN_FORMAT.parse_column(series)
            elif isinstance(result := infer_column(series, position), str):
                reasons[position] = result
            else:
                columns[position], values[:, position] = result
        for position in np.flatnonzero(np.isnan(values).all(axis=0)).tolist():
            reasons.setdefault(position, EMPTY_COLUMN)
        if is_frame:
            usable = [position for position in range(len(names)) if position not in reasons]
            usable_values = values[:, usable] if reasons else values
            identifiers = find_identifiers([columns[p] for p in usable], usable_values)
            reasons |= {usable[index]: reason for index, reason in identifiers.items()}
        return cls(
            tuple(column for column in columns if column.position not in reasons),
            {names[position]: reasons[position] for position in sorted(reasons)},
            names if is_frame else None,
            len(names),
        )

    def read(self, X: Table) -> TypedTable:
        """DataFrames match by name and may lack dropped columns. Others match by position."""
        frame, positions = self._locate_columns(to_pandas(X))
        values, remaining = _read_numeric_columns(frame, self.columns, positions)
        for index in remaining:
            column, series = self.columns[index], frame.iloc[:, positions[index]]
            series.name = column.name
            values[:, index] = column.format.parse_column(series)
        return TypedTable(values, tuple(column.kind for column in self.columns))

    def _locate_columns(self, X: Table) -> tuple[pd.DataFrame, Ints]:
        """A frame, and the position in it of each of `columns`."""
        frame = _convert_to_frame(X)
        if self.names and isinstance(X, pd.DataFrame) and X.columns.tolist() != self.names:
            required = [column.name for column in self.columns]
            if absent := [name for name in required if name not in X.columns]:
                raise InputError(f"The new rows lack the columns {absent}. Add them.")
            frame = frame.loc[:, frame.columns.isin(required)]
            if frame.columns.has_duplicates or len(set(required)) < len(required):
                raise InputError(
                    "Columns cannot be matched by name, because some names repeat. "
                    "Rename them, or pass exactly the training columns in their order."
                )
            return frame, frame.columns.get_indexer(required)
        if frame.shape[1] != self.width:
            raise InputError(
                f"X has {frame.shape[1]} features, but Encoder is expecting "
                f"{self.width} features as input."
            )
        return frame, np.array([column.position for column in self.columns], dtype=np.intp)


def _convert_to_frame(X: Table) -> pd.DataFrame:
    if isinstance(X, pd.DataFrame):
        return X
    if not (isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.kind == "f"):
        # A list that mixes text and numbers must not have its numbers turned into text.
        dtype = object if isinstance(X, list | tuple) else None
        X = check_array(X, dtype=dtype, ensure_all_finite=False, ensure_min_samples=0)
    frame = pd.DataFrame(X, copy=False)
    return frame.infer_objects() if X.dtype == object else frame


def _read_numeric_columns(
    frame: pd.DataFrame, columns: Sequence[Column], positions: Ints
) -> tuple[Floats, list[int]]:
    """Convert the plain numeric columns in one operation.

    Returns the values [N, P], and the indices of the columns that are still to be parsed: those
    of other dtypes or formats, which are NaN, and those with an infinite value to report.
    """
    pairs = zip(columns, frame.dtypes.to_numpy()[positions], strict=True)
    is_numeric = np.array(
        [
            dtype.kind in "fiub"
            and (column.format is PLAIN_FORMAT or column.format == PLAIN_FORMAT)
            for column, dtype in pairs
        ],
        dtype=bool,
    )
    if is_numeric.all() and np.array_equal(positions, np.arange(frame.shape[1])):
        values = np.array(frame.to_numpy(dtype=np.float64, na_value=np.nan), order="C")
    else:
        values = np.full((len(frame), len(columns)), np.nan)
        if is_numeric.any():
            numeric = frame.take(positions[is_numeric], axis=1)
            values[:, is_numeric] = numeric.to_numpy(dtype=np.float64, na_value=np.nan)
    return values, np.flatnonzero(~is_numeric | np.isinf(values).any(axis=0)).tolist()
