"""Read one sheet of an Excel or OpenDocument workbook."""

import re
import zipfile
import zlib
from collections.abc import Mapping
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import pandas as pd
from python_calamine import CalamineError, CalamineSheet, CalamineWorkbook, SheetVisibleEnum

from conformal.errors import InputError
from tasks.spreadsheets.cells import Dialect, Sheet, cell_text, check_size, name_columns
from tasks.spreadsheets.header import SAMPLE_ROWS, find_layout

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
WORKBOOK_ERRORS = (
    *(CalamineError, zipfile.BadZipFile, zlib.error, EOFError, UnicodeError),
    *(SyntaxError, KeyError, RuntimeError),
)
"""What calamine, zipfile and the XML parser raise for a damaged or encrypted file."""
MAX_UNPACKED_BYTES = 1_000_000_000
MAX_COMPRESSION_RATIO = 100
"""Applies past a twentieth of `MAX_UNPACKED_BYTES`. Real sheets have a ratio of 5 to 20."""
MAX_SPARSE_CELLS = 1_000_000
"""The largest range of which under 1% may be filled: calamine allocates every cell in it."""

_FILLED_CELL = re.compile(rb' r=["\']([A-Z]{1,3})(\d+)["\'][^>]*(?<!/)>(?!</)')


def read_workbook(
    path: Path, sheet_name: str | None, dialect: Dialect, known: Mapping[str, bool]
) -> Sheet:
    """The sheet `sheet_name`, or else the only visible sheet that holds a table."""
    try:
        sheet = _load_sheet(path, sheet_name)
    except WORKBOOK_ERRORS as error:
        raise InputError(
            f"{path} is not a readable workbook ({error}). Save it again, with no password."
        ) from error
    check_size(path, sheet.height, sheet.width)
    top, left = sheet.start or (0, 0)
    grid = sheet.to_python()
    if path.suffix.lower() != ".ods":
        _fill_merged_cells(grid, sheet)
    rows = {n: row for n, row in enumerate(grid, top + 1) if any(str(c).strip() for c in row)}
    layout = find_layout(path, dict(islice(rows.items(), SAMPLE_ROWS)), dialect, known)
    body = {number: row for number, row in rows.items() if number > layout.preamble_end}
    names = name_columns(path, layout.header, sheet.width)
    cells = pd.DataFrame(list(body.values()), list(body), names, dtype=object)
    return Sheet(path, cells, layout.header, None, layout.skipped_rows, origin=(sheet.name, left))


def _load_sheet(path: Path, sheet_name: str | None) -> CalamineSheet:
    parts = _find_sheet_parts(path) if zipfile.is_zipfile(path) else {}
    with path.open("rb") as stream, CalamineWorkbook.from_filelike(stream) as book:
        names = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        if sheet_name in book.sheet_names:
            names = [sheet_name]
        elif sheet_name is not None or not names:
            raise _make_sheet_error(path, book.sheet_names)
        for name in parts.keys() & names:
            _check_extent(path, name, parts[name])
        has_merges = path.suffix.lower() != ".ods"
        sheets = [book.get_sheet_by_name(name, load_merged_cells=has_merges) for name in names]
    tables = [sheet for sheet in sheets if sheet.height > 1]
    candidates = [sheet for sheet in tables if sheet.width > 1] or tables or sheets[:1]
    if len(candidates) > 1:
        raise _make_sheet_error(path, [sheet.name for sheet in tables])
    return candidates[0]


def _make_sheet_error(path: Path, names: list[str]) -> InputError:
    example = f"{path}::{names[0] if names else 'Sheet1'}"
    return InputError(f"{path} has the sheets {names}. Name one, as in '{example}'.")


def _find_sheet_parts(path: Path) -> dict[str, str]:
    """Check the unpacked size, and map each sheet of an .xlsx file to its archive member."""
    with zipfile.ZipFile(path) as archive:
        size = sum(member.file_size for member in archive.infolist())
        limit = max(MAX_UNPACKED_BYTES // 20, MAX_COMPRESSION_RATIO * path.stat().st_size)
        if size > (limit := min(limit, MAX_UNPACKED_BYTES)):
            raise InputError(
                f"{path} unpacks to {size / 1e6:,.0f} MB, and the limit for a workbook of its "
                f"size is {limit / 1e6:,.0f} MB. Export the table as CSV or Parquet."
            )
        if "xl/workbook.xml" not in archive.namelist():
            return {}
        book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
        links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    targets = {link.get("Id"): link.get("Target", "") for link in links}
    return {
        sheet.get("name", ""): "xl/" + targets[value].removeprefix("/").removeprefix("xl/")
        for sheet in book.iterfind(".//{*}sheet")
        for key, value in sheet.items()
        if key.endswith("}id")
    }


def _check_extent(path: Path, sheet_name: str, part: str) -> None:
    """Refuse a sheet from its cell references, before any cell is allocated."""
    letters: set[bytes] = set()
    filled_count = last_row = 0
    with zipfile.ZipFile(path) as archive, archive.open(part) as stream:
        while block := stream.read(2**22):
            if references := _FILLED_CELL.findall(block):
                columns, rows = zip(*references, strict=True)
                letters.update(columns)
                last_row = max(last_row, *map(int, set(rows)))
                filled_count += len(references)
    last_column = max(letters, key=lambda text: (len(text), text), default=b"")
    column_count = sum((code - 64) * 26**power for power, code in enumerate(last_column[::-1]))
    if last_row * column_count > max(MAX_SPARSE_CELLS, 100 * filled_count):
        raise InputError(
            f"Sheet {sheet_name!r} of {path} extends to column {last_column.decode()} and row "
            f"{last_row:,}, but has only {filled_count:,} filled cells. Delete the stray cells "
            "outside the table."
        )
    check_size(path, last_row, column_count)


def _fill_merged_cells(grid: list[list[Any]], sheet: CalamineSheet) -> None:
    """Copy each merged value to its range, unless it is alone in its row, as a title is."""
    top, left = sheet.start or (0, 0)
    for (first_row, first_column), (last_row, last_column) in sheet.merged_cell_ranges:
        start, stop = first_column - left, min(last_column - left + 1, sheet.width)
        if first_row < top or not 0 <= start < stop:
            continue
        rows = grid[first_row - top : last_row - top + 1]
        for row in rows:
            if any(map(cell_text, row[:start] + row[stop:])):
                row[start:stop] = [rows[0][start]] * (stop - start)
