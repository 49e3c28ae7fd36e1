"""Write chunks of rows to an .xlsx file, with the number formats of the source workbook."""

import datetime
import math
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import repeat
from pathlib import Path
from typing import Any

import openpyxl
import pandas as pd
from openpyxl.cell import WriteOnlyCell

from conformal.errors import InputError
from tasks.spreadsheets.cells import Sheet
from tasks.spreadsheets.workbooks import WORKBOOK_ERRORS

_MAX_CELL_CHARACTERS = 32_767
# Characters that XML cannot hold, and the underscore of text that resembles their escape.
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_FIRST_DATE = (1900, 3, 1)
"""Excel has no earlier date than 1900, and counts a 29 February in that year."""


def write_workbook(
    path: Path, names: list[str], chunks: Iterable[pd.DataFrame], source: Sheet | None
) -> None:
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    formats = enumerate(_iter_number_formats(source), 1)
    try:
        sheet.append([_create_cell(sheet, name, None) for name in names])
        for chunk in chunks:
            for number, *row in chunk.astype(object).itertuples():
                has_formats = source is not None and source.origin is not None
                row_formats = next(f for n, f in formats if n == number) if has_formats else {}
                sheet.append(
                    [_create_cell(sheet, v, row_formats.get(i)) for i, v in enumerate(row)]
                )
    except WORKBOOK_ERRORS as error:
        raise InputError(
            f"Cannot copy the source workbook's number formats ({error}). Save that workbook "
            "again, or write CSV or Parquet."
        ) from error
    finally:
        book.save(path)


def _iter_number_formats(source: Sheet | None) -> Iterator[dict[int, str]]:
    """For each row of the source sheet, the formats by the table's column index."""
    if source and source.origin and source.path.suffix.lower() in (".xlsx", ".xlsm"):
        name, offset = source.origin
        with source.path.open("rb") as stream:
            sheet = openpyxl.load_workbook(stream, read_only=True)[name]
            sheet.reset_dimensions()
            for row in sheet.iter_rows(min_col=offset + 1, max_col=offset + source.cells.shape[1]):
                yield {index: cell.number_format for index, cell in enumerate(row)}
    yield from repeat({})


def _create_cell(sheet: Any, value: Any, number_format: str | None) -> Any:
    if pd.isna(value) is True or (isinstance(value, str) and not value):
        return None
    if _is_representable(value):
        if number_format in (None, "General"):
            return value
        cell = WriteOnlyCell(sheet, value)
        cell.number_format = number_format
        return cell
    text = _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", str(value))
    if len(text) > _MAX_CELL_CHARACTERS:
        raise InputError(
            f"A workbook cannot hold a cell of {len(text):,} characters; the limit is "
            f"{_MAX_CELL_CHARACTERS:,}. Write CSV or Parquet."
        )
    cell = WriteOnlyCell(sheet, text)
    # By default, openpyxl stores text that starts with "=" as a formula.
    cell.data_type = "s"
    return cell


def _is_representable(value: Any) -> bool:
    if isinstance(value, datetime.date) and (value.year, value.month, value.day) < _FIRST_DATE:
        return False
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta):
        return getattr(value, "tzinfo", None) is None
    if isinstance(value, int):
        return abs(value) < 10**15
    if isinstance(value, Decimal):
        return value.is_finite() and len(value.normalize().as_tuple().digits) <= 15
    return isinstance(value, float) and math.isfinite(value)
