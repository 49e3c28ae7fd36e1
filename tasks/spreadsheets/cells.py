"""A table's unparsed cells, the options for reading them, and the size limits."""

from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import pyarrow as pa

from conformal.errors import InputError

MAX_CELLS = 25_000_000
"""Of a table that is held in memory. Streamed text and Parquet files have no limit."""
MAX_COLUMNS = 5_000
TEXT = pd.StringDtype("pyarrow")


@dataclass(frozen=True)
class Dialect:
    """What a file does not always determine. None means inferred, or UTF-8 for `encoding`."""

    encoding: str | None = None
    header: bool | None = None
    decimal: str | None = None
    day_first: bool | None = None
    missing: tuple[str, ...] = ()
    """Marks of a missing value, in addition to `MISSING_MARKS`."""


@dataclass(frozen=True)
class Sheet:
    """A table's cells as they were written, indexed by their row number in the file."""

    path: Path
    cells: pd.DataFrame
    header: list[str] | None
    """The column names as they were written."""
    separator: str | None = None
    skipped_rows: list[int] = field(default_factory=list)
    """The rows that hold titles, units, totals or notes."""
    keys: pd.DataFrame | None = None
    """The unnamed index of a Parquet file, which is copied to the output but never parsed."""
    origin: tuple[str, int] | None = None
    """A workbook's sheet name, and the zero-based index of the table's first column."""
    encoding: str | None = None

    def describe_encoding(self) -> list[str]:
        """A sentence if the text was read in a code page, since the bytes cannot confirm one."""
        if self.encoding is None or self.encoding.startswith("utf"):
            return []
        return [f"Read {self.path} as {self.encoding}. If its letters are wrong, set --encoding."]


def name_key(name: object) -> str:
    """Column names match regardless of case, spacing and a comment's "# "."""
    return " ".join(str(name).split()).casefold().removeprefix("# ")


def cell_text(cell: object) -> str:
    """A workbook stores 2024 as a float, but shows no decimals."""
    return str(cell).removesuffix(".0") if isinstance(cell, float) else str(cell)


def as_text(column: pd.Series) -> pd.Series:
    """Each cell as a spreadsheet would show it, and missing values as empty text."""
    if isinstance(column.dtype, pd.ArrowDtype) and column.dtype.kind in "fiuU":
        column = column.astype(pd.ArrowDtype(pa.large_string()))
    elif not isinstance(column.dtype, pd.StringDtype):
        text = pd.Series(map(cell_text, column), column.index, object, column.name)
        column = text.mask(column.isna())
    return column.astype(TEXT).fillna("")


def check_size(path: Path, row_count: int, column_count: int) -> None:
    if column_count > MAX_COLUMNS:
        raise InputError(
            f"{path} has {column_count:,} columns, and the limit is {MAX_COLUMNS:,}. Remove "
            "columns, or transpose the table if its rows are the variables."
        )
    if row_count * column_count > MAX_CELLS:
        raise InputError(f"{path} has more than {MAX_CELLS:,} cells. Split it into smaller files.")


def name_columns(path: Path, header: list[str] | None, column_count: int) -> list[str]:
    if header is None:
        return [str(index + 1) for index in range(column_count)]
    names = [" ".join(name.split()) or f"Unnamed: {index}" for index, name in enumerate(header)]
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{path} has more than one column named {duplicates[0]!r}. Rename them.")
    return names
