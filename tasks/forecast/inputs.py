"""The series in a file."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, tzinfo

import numpy as np
import pandas as pd

from conformal.errors import InputError
from tasks.forecast.options import ForecastOptions
from tasks.spreadsheets.cells import Sheet, as_text
from tasks.spreadsheets.dataset import find_column, parse_numeric_target
from tasks.spreadsheets.sheet import read_sheet
from tasks.spreadsheets.values import parse

_DIGIT_FORMATS = {"%Y%m%d": r"(19|20)\d{6}", "%Y%m": r"(19|20)\d{4}"}


@dataclass(frozen=True)
class SeriesTable:
    sheet: Sheet
    target: str
    time: str | None
    by: str | None
    rows: pd.DataFrame
    """Columns `value`, `label` and, with --time, `time`; indexed by the row in the file."""
    digit_format: str | None
    """The format of dates that the file writes as integers, such as 20240131."""
    decimal: str | None
    zone: tzinfo | None
    """The UTC offset of the latest time, if the file writes one. `rows` holds UTC times."""


def read_series_table(options: ForecastOptions) -> SeriesTable:
    requested = [name for name in (options.target, options.time, options.by) if name is not None]
    known = [name for name in requested if not name.isdigit() and name not in ("first", "last")]
    sheet = read_sheet(options.file, options.dialect, known)
    target = find_column(sheet, options.target)
    time, by = (name and find_column(sheet, name) for name in (options.time, options.by))
    if len({target, time, by} - {None}) < len(requested):
        raise InputError("--target, --time and --by must name different columns.")
    values = parse(
        replace(sheet, cells=sheet.cells[[target, *filter(None, [time])]]), options.dialect
    )
    if values.kinds[target] != "number":
        values = parse_numeric_target(replace(sheet, cells=sheet.cells[[target]]), values, target)
    rows = pd.DataFrame({"value": values.frame[target].astype(float), "label": ""})
    if rows["value"].isna().all():
        raise InputError(f"The target {target!r} has no values in {sheet.path}. Choose another.")
    _check_cells(sheet, target, np.isinf(rows["value"]), "is infinite. Correct or empty it")
    lower, upper = options.bounds or (None, None)
    is_outside = rows["value"].clip(lower, upper).ne(rows["value"]) & rows["value"].notna()
    _check_cells(sheet, target, is_outside, "is outside --bounds. Widen them, or correct it")
    digit_format = zone = None
    if by:
        rows["label"] = as_text(sheet.cells[by]).str.strip()
        is_unlabelled = rows["label"].eq("") & rows["value"].notna()
        _check_cells(sheet, by, is_unlabelled, "is empty. Name the row's series")
        rows = rows[rows["label"] != ""]
    if time:
        if values.kinds[time] == "text":
            raise InputError(
                f"The time column {time!r} must hold dates or numbers, but holds text such as "
                f"{sheet.cells[time].iloc[0]!r}. Write dates as 2024-01-31, or omit --time."
            )
        rows["time"], digit_format = _convert_times(values.frame[time])
        is_undated = rows["time"].isna() & rows["value"].notna()
        _check_cells(sheet, time, is_undated, "is missing. Fill it in or drop the row")
        rows = rows.dropna(subset="time")
        zone = _find_zone(sheet.cells[time], rows["time"])
    return SeriesTable(sheet, target, time, by, rows, digit_format, values.dialect.decimal, zone)


def _find_zone(cells: pd.Series, times: pd.Series) -> tzinfo | None:
    cell = cells[times.idxmax()] if isinstance(times.dtype, pd.DatetimeTZDtype) else None
    if not isinstance(cell, str):
        return None
    match = re.search(r"[-+]\d\d:?\d\d$", cell.strip())
    return datetime.strptime(match[0], "%z").tzinfo if match else None


def _check_cells(sheet: Sheet, column: str, is_invalid: pd.Series, problem: str) -> None:
    if is_invalid.any():
        raise InputError(f"{sheet.path}, row {is_invalid.idxmax()}: {column!r} {problem}.")


def _convert_times(times: pd.Series) -> tuple[pd.Series, str | None]:
    """Integers as such, or as dates if all are like 20240131 or 202401, with that format."""
    present = times.dropna()
    if times.dtype.kind != "f" or not ((present % 1 == 0) & (present.abs() < 2**63)).all():
        return times, None
    integers = times.astype("Int64")
    text = integers.dropna().astype(str)
    for digit_format, pattern in _DIGIT_FORMATS.items():
        if text.str.fullmatch(pattern).all():
            dates = pd.to_datetime(text, format=digit_format, errors="coerce")
            if dates.notna().all():
                return dates.reindex(times.index), digit_format
    return integers, None
