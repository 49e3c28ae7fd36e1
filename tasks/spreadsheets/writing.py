"""Write the new rows' own cells, with the results beside them, as CSV, Excel or Parquet."""

import os
import pickle
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from conformal.errors import InputError
from conformal.schema import MISSING_MARKS
from tasks.files import atomic
from tasks.spreadsheets.cells import TEXT, Sheet, as_text
lazy from tasks.spreadsheets.workbook_writing import write_workbook

SEPARATORS = {".csv": ",", ".txt": ",", ".tsv": "\t"}
SUFFIXES = (*SEPARATORS, ".xlsx", ".parquet")
WORKBOOK_ROWS = 2**20 - 1

_FORMULA = r"^\s*[-+=@]"
_SIGNED_NUMBER = r"^\s*[-+]([$€£ ]*[\d.,' ]+([eE][-+]?\d+)?[ %$€£]*|[iI]nf)\s*$"
# What a float holds without loss: no leading zeros, and at most 15 digits before the mark.
_EXACT_INTEGER = r" *-?(0|[1-9][0-9]{0,14})"
_OBJECT_TYPES = {
    "empty": pa.null(),
    "integer": pa.int64(),
    "floating": pa.float64(),
    "mixed-integer-float": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.timestamp("us"),
    "datetime": pa.timestamp("us"),
    "time": pa.time64("us"),
    "timedelta": pa.duration("us"),
}


def check_output_path(path: Path, suffixes: tuple[str, ...] = SUFFIXES) -> None:
    """Refuse a path that `atomic` could not write, or that is read-only."""
    target = Path(os.path.realpath(path))
    if path.suffix.lower() not in suffixes:
        raise InputError(f"Cannot write {path}: end its name in {', '.join(suffixes)}.")
    if not target.parent.is_dir():
        raise InputError(f"Cannot write {path}: create the directory {path.parent} first.")
    if target.exists() and not target.is_file():
        raise InputError(f"Cannot write {path}: it is not a regular file. Use another name.")
    for each in (target, target.parent):
        if each.exists() and not os.access(each, os.W_OK):
            raise InputError(f"Cannot write {path}: {each} is read-only. Use another path.")


@dataclass
class TableWriter:
    """Appends chunks that have the same columns. Create it with `open_table_writer`."""

    stream: IO[bytes]
    suffix: str
    row_count: int = 0
    escaped_count: int = 0
    """The cells that got an apostrophe, so that a spreadsheet does not run them as formulas."""
    names: list[str] = field(default_factory=list)
    _decimal: str = "."
    _separator: str = ","
    _types: list[pa.DataType | None] = field(default_factory=list)
    _sheet: Sheet | None = None

    def write(self, sheet: Sheet, results: pd.DataFrame, decimal: str | None = None) -> None:
        """Append the rows of `sheet`, whose decimal mark is `decimal`, and then `results`."""
        parts = [sheet.keys, sheet.cells, results.set_axis(sheet.cells.index)]
        table = pd.concat([part for part in parts if part is not None], axis=1)
        if self._sheet is None:
            self._start(sheet, list(results.columns), decimal)
        self.row_count += len(table)
        if self.suffix in SEPARATORS:
            self._write_lines([column for _, column in table.items()])
            return
        if self.suffix == ".xlsx" and self.row_count > WORKBOOK_ROWS:
            raise InputError(f"A workbook cannot hold over {WORKBOOK_ROWS:,} rows. Write Parquet.")
        # A column's type depends on all chunks, so they are spooled to a private temporary file.
        pickle.dump(table, self.stream)
        self._types = [
            _unify_types(previous, _infer_type(column, self._decimal))
            for previous, (_, column) in zip(self._types, table.items(), strict=True)
        ]

    def _start(self, sheet: Sheet, result_names: list[str], decimal: str | None) -> None:
        names = [*(sheet.header or sheet.cells.columns), *result_names]
        keys = [] if sheet.keys is None else list(sheet.keys.columns)
        self.names = [*(f"_{key}" if key in names else key for key in keys), *names]
        self._sheet, self._types = sheet, [pa.null()] * len(self.names)
        self._decimal = "," if decimal == "," and sheet.separator else "."
        if self.suffix == ".parquet" and len(set(self.names)) < len(self.names):
            raise InputError("Parquet needs a different name for each column. Write CSV.")
        if self.suffix in SEPARATORS:
            self._separator = SEPARATORS[self.suffix]
            if self._separator == self._decimal and sheet.separator == ";":
                self._separator = ";"
            self._write_lines([pd.Series([name], dtype=TEXT) for name in self.names])

    def _write_lines(self, columns: list[pd.Series]) -> None:
        # Arrow's CSV writer would quote every cell of a text column.
        separator, newline, empty = (
            pa.scalar(text, pa.large_string()) for text in (self._separator, "\n", "")
        )
        lines = pc.binary_join_element_wise(*map(self._format_column, columns), separator)
        lines = pc.binary_join_element_wise(lines, empty, newline)
        self.stream.write("".join(lines.to_pylist()).encode())

    def _format_column(self, column: pd.Series) -> pa.Array:
        if column.dtype.kind in "fiu":
            text = as_text(pd.Series(pd.arrays.ArrowExtensionArray(pa.array(column))))
            if self._decimal == ".":
                return pa.array(text, pa.large_string())
            text = text.str.replace(".", self._decimal)
        else:
            text, count = _escape_formulas(as_text(column))
            self.escaped_count += count
        if (needs_quotes := text.str.contains(f'["\r\n{self._separator}]')).any():
            text = text.mask(needs_quotes, '"' + text.str.replace('"', '""') + '"')
        return pa.array(text, pa.large_string())

    def _iter_typed_chunks(self) -> Iterator[pd.DataFrame]:
        end = self.stream.tell()
        self.stream.seek(0)
        while self.stream.tell() < end:
            table = pickle.load(self.stream)
            columns = [
                # A workbook has a type for each cell, so its cells need no common type.
                column
                if self.suffix == ".xlsx" and column.dtype == object
                else _convert_column(column, arrow_type, self._decimal)
                for arrow_type, (_, column) in zip(self._types, table.items(), strict=True)
            ]
            yield pd.concat(columns, axis=1).set_axis(self.names, axis=1)

    def _save(self, path: Path) -> None:
        if self.suffix == ".xlsx":
            write_workbook(path, self.names, self._iter_typed_chunks(), self._sheet)
            return
        with ExitStack() as stack:
            file = None
            for chunk in self._iter_typed_chunks():
                table = pa.Table.from_pandas(chunk, file and file.schema, preserve_index=False)
                if file is None:
                    file = stack.enter_context(pq.ParquetWriter(path, _widen_schema(table.schema)))
                file.write_table(table.cast(file.schema))


@contextmanager
def open_table_writer(path: Path | None) -> Iterator[TableWriter]:
    """Write to stdout if `path` is None. Otherwise it is replaced only if the block succeeds."""
    if path is None:
        yield TableWriter(sys.stdout.buffer, ".csv")
        sys.stdout.flush()
        return
    check_output_path(path)
    suffix = path.suffix.lower()
    with atomic(path) as temporary:
        if suffix in SEPARATORS:
            with temporary.open("wb") as stream:
                yield TableWriter(stream, suffix)
        else:
            with tempfile.TemporaryFile(dir=temporary.parent) as spool:
                yield (writer := TableWriter(spool, suffix))
                writer._save(temporary)


def write_table(
    table: pd.DataFrame, path: Path | None, separator: str | None = None, decimal: str | None = None
) -> int:
    """Write one frame atomically, without its index. Returns the number of escaped cells.

    `separator` and `decimal` are those of the input file, whose notation the output follows.
    """
    with open_table_writer(path) as writer:
        sheet = Sheet(Path(), table, list(map(str, table.columns)), separator)
        writer.write(sheet, table.iloc[:, :0], decimal)
    return writer.escaped_count


def _escape_formulas(text: pd.Series) -> tuple[pd.Series, int]:
    array = pa.array(text)
    matches = pc.and_not(*(pc.match_substring_regex(array, p) for p in (_FORMULA, _SIGNED_NUMBER)))
    if not (is_formula := pd.Series(matches.to_numpy(zero_copy_only=False), text.index)).any():
        return text, 0
    is_formula &= ~text.str.strip().isin(MISSING_MARKS)
    return text.mask(is_formula, "'" + text), int(is_formula.sum())


def _infer_type(column: pd.Series, decimal: str) -> pa.DataType | None:
    """The type that holds a column of text or objects without loss; None for a typed column."""
    if column.dtype != object and not isinstance(column.dtype, pd.StringDtype):
        return None
    filled = column[column != ""].dropna()
    if column.dtype == object or filled.empty:
        return _OBJECT_TYPES.get(pd.api.types.infer_dtype(filled.astype(object)), pa.large_string())
    pattern = rf"{_EXACT_INTEGER}([{decimal}][0-9]*)?([eE][-+]?[0-9][0-9]?)? *"
    if not filled.str.fullmatch(pattern).all():
        return pa.large_string()
    return pa.float64() if filled.str.contains("[.,eE]").any() else pa.int64()


def _unify_types(first: pa.DataType | None, second: pa.DataType | None) -> pa.DataType | None:
    types = {first, second} - {pa.null()}
    if len(types) < 2:
        return types.pop() if types else pa.null()
    return pa.float64() if types == {pa.int64(), pa.float64()} else pa.large_string()


def _convert_column(column: pd.Series, arrow_type: pa.DataType | None, decimal: str) -> pd.Series:
    if arrow_type is None:
        return column
    if arrow_type in (pa.large_string(), pa.null()):
        return as_text(column)
    if column.dtype != object:
        column = column.str.strip().str.replace(decimal, ".")
    column = column.mask(column == "")
    if pa.types.is_timestamp(arrow_type):
        column = pd.to_datetime(column)
        if column.dt.tz is not None:
            return column
    array = pa.array(column, from_pandas=True).cast(arrow_type)
    return pd.Series(pd.arrays.ArrowExtensionArray(array), column.index)


def _widen_schema(schema: pa.Schema) -> pa.Schema:
    """A later chunk may have more categories than the first chunk's index type can hold."""
    return pa.schema(
        each.with_type(pa.dictionary(pa.int32(), each.type.value_type, each.type.ordered))
        if pa.types.is_dictionary(each.type)
        else each
        for each in schema
    )
