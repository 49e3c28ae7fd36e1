"""Cells -> numbers, dates and text, in whichever notation the file uses."""

import re
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.schema import MISSING_MARKS, numerals
from conformal.schema.cells import Cells
from conformal.schema.dates import AMBIGUOUS_ORDER, DateFormat, Timestamps, infer_day_first
from conformal.schema.detection import TextType, detect_type, sample_positions
from conformal.schema.numerals import PERCENT
from conformal.schema.times import SECONDS_PER_DAY, TimeFormat
from tasks.spreadsheets.cells import Dialect, Sheet, as_text, name_key

__all__ = ["Notation", "Values", "as_text", "parse"]

_MARKS_THAT_MAY_BE_LABELS = ("none", "na")
_DATE_NAME = re.compile(r"(?<![a-z])(?<!to[ _-])(date|datetime|timestamp|datum|fecha)(?![a-z])")
_DATE_SERIAL = r"[1-7][0-9]{4}(\.[0-9]+)?"
"""Excel's day numbers from 1927 to 2119."""


@dataclass(frozen=True)
class Notation:
    """The type and notation of each column, by which another file's cells are parsed."""

    kinds: dict[str, TextType]
    dialect: Dialect
    units: dict[str, str]
    formats: dict[str, DateFormat | TimeFormat]
    labels: dict[str, list[str]]
    """The recurring values of each text column, most frequent first, or its ordered levels."""
    magnitudes: dict[str, tuple[float, float]]
    """The median and the maximum absolute value of each numeric column."""


@dataclass(frozen=True)
class Values(Notation):
    """Typed columns, with the notation that was inferred for them."""

    frame: pd.DataFrame


def parse(sheet: Sheet, dialect: Dialect, like: Notation | None = None) -> Values:
    """Type every column. `like` fixes the kinds, and resolves what this file leaves ambiguous."""
    marks = tuple(dict.fromkeys((*(like.dialect.missing if like else ()), *dialect.missing)))
    dialect, cells, kinds = replace(dialect, missing=marks), {}, {}
    for name, column in sheet.cells.items():
        if dialect.decimal is None and (not like or like.kinds[name] == "number"):
            dialect = replace(dialect, decimal="." if _proves_decimal_point(column) else None)
        kind = like.kinds[name] if like else None
        cells[name], kinds[name] = _prepare_column(column, kind, dialect)
    numeric = {name: column for name, column in cells.items() if kinds[name] == "number"}
    temporal = {name: column for name, column in cells.items() if kinds[name] in ("date", "time")}
    numbers, units, decimal = _parse_number_columns(sheet, numeric, dialect, like)
    times, formats, day_first = _parse_temporal_columns(sheet, temporal, kinds, dialect, like)
    parsed, labels = numbers | times, {}
    for name in (name for name in cells if kinds[name] == "text"):
        if like or not _is_ordered(sheet.cells[name]):
            known_labels = like.labels[name] if like else None
            parsed[name], labels[name] = _parse_categories(cells[name], known_labels)
        else:
            order = _normalize_text(pd.Series(sheet.cells[name].cat.categories))
            labels[name] = list(filter(None, dict.fromkeys(order)))
            parsed[name] = cells[name].astype("category").cat.set_categories(labels[name], True)
    frame = pd.DataFrame({name: parsed[name] for name in cells}, index=sheet.cells.index)
    dialect = replace(dialect, decimal=decimal, day_first=day_first)
    magnitudes = {name: _compute_magnitudes(column) for name, column in numbers.items()}
    values = Values(kinds, dialect, units, formats, labels, magnitudes, frame)
    if like:
        _check_percent_signs(sheet, values, like)
    return values


def _prepare_column(
    column: pd.Series, kind: TextType | None, dialect: Dialect
) -> tuple[pd.Series, TextType]:
    """Floats or trimmed text, with `dialect.missing` emptied; and `kind`, inferred if None."""
    if kind is None and _is_ordered(column):
        kind = "text"
    numbers = _cast_plain_numbers(column, dialect.decimal) if kind in (None, "number") else None
    if numbers is None:
        column = _normalize_column(column, dialect.missing, keep_text=kind == "text")
    else:
        column = numbers
    if kind is None:
        kind = _infer_kind(column)
        is_named_date = _DATE_NAME.search(re.sub(r"\B(?=[A-Z][a-z])", " ", column.name).lower())
        if kind == "text" or (kind == "number" and is_named_date):
            kind = "date" if _infer_kind(_convert_date_serials(column)) == "date" else kind
    return _convert_date_serials(column) if kind == "date" else column, kind


def _is_ordered(column: pd.Series) -> bool:
    return isinstance(column.dtype, pd.CategoricalDtype) and bool(column.dtype.ordered)


def _proves_decimal_point(column: pd.Series) -> bool:
    """Whether it holds only plain numbers, one of which cannot have a thousands point."""
    if _cast_plain_numbers(column, ".") is None:
        return False
    return bool(column.str.contains(r"\.(?:[0-9]{1,2}|[0-9]{4,})$").any())


def _cast_plain_numbers(column: pd.Series, decimal: str | None) -> pd.Series | None:
    """A shortcut for text that needs no inference: plain numbers and empty cells."""
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    text = pa.array(column)
    if decimal != "." and pc.any(pc.match_substring(text, ".")).as_py():
        return None
    try:
        numbers = pc.if_else(pc.equal(text, ""), None, text).cast(pa.float64())
    except pa.ArrowInvalid:
        return None
    return pd.Series(numbers.to_numpy(zero_copy_only=False), column.index, name=column.name)


def _convert_date_serials(column: pd.Series) -> pd.Series:
    """Replace Excel's day numbers by ISO dates."""
    text = as_text(column)
    if not (is_serial := text.str.fullmatch(_DATE_SERIAL)).any():
        return column
    dates = pd.to_datetime(text[is_serial].astype(float), unit="D", origin="1899-12-30")
    return text.mask(is_serial, dates.dt.round("s").dt.strftime("%Y-%m-%d %H:%M:%S"))


def _compute_magnitudes(column: pd.Series) -> tuple[float, float]:
    values = np.abs(column.dropna().to_numpy())
    return (float(np.median(values)), float(values.max())) if len(values) else (0.0, 0.0)


def _parse_number_columns(
    sheet: Sheet, columns: dict[str, pd.Series], dialect: Dialect, like: Notation | None
) -> tuple[dict[str, pd.Series], dict[str, str], str | None]:
    """The values, the units, and the one decimal mark of the file."""
    units = {
        name: _infer_unit(column, like.units.get(name, "") if like else None)
        for name, column in columns.items()
        if column.dtype.kind != "f"
    }
    bare = {name: _strip_unit(sheet, columns[name], unit) for name, unit in units.items()}
    decimal = dialect.decimal
    if decimal is None:
        decimal, ambiguous = numerals.infer_decimal_mark(
            [(bare[name], unit) for name, unit in units.items()],
            like.dialect.decimal if like else None,
            # Locales that group digits by points do not separate cells by commas or spaces.
            may_group_by_points=sheet.separator in (";", "\t", "|"),
        )
        if ambiguous is not None:
            problem = "may hold a decimal or a thousands mark. Pass --decimal . or --decimal ,"
            raise _make_cell_error(sheet, ambiguous, problem)
    parsed = {}
    marks = numerals.parse_numbers(pd.Series(dialect.missing, dtype="string"), ".").dropna()
    for name, column in columns.items():
        unit = units.get(name)
        parsed[name] = numerals.parse_numbers(bare.get(name, column), decimal or ".")
        parsed[name] /= 100 if unit == PERCENT else 1
        if (is_invalid := parsed[name].isna() & _find_present(column)).any():
            expected = f"a number in {unit!r}" if unit else "a number"
            problem = (
                f"is not {expected} ({is_invalid.sum():,} of {len(column):,} cells are not). Fix "
                "them, pass --missing MARK if they mean a missing value, or leave the column out"
            )
            raise _make_cell_error(sheet, column[is_invalid], problem)
        if len(marks):
            parsed[name] = parsed[name].mask(parsed[name].isin(marks))
    return parsed, units, decimal


def _parse_temporal_columns(
    sheet: Sheet,
    columns: dict[str, pd.Series],
    kinds: dict[str, TextType],
    dialect: Dialect,
    like: Notation | None,
) -> tuple[dict[str, pd.Series], dict[str, DateFormat | TimeFormat], bool | None]:
    """The values, the formats, and the one order of day and month of the file."""
    cells = {
        name: Cells.from_column(_convert_to_trimmed_text(column))
        for name, column in columns.items()
    }
    scans = {name: Timestamps.scan(cells[name].text) for name in cells if kinds[name] == "date"}
    day_first = dialect.day_first
    if day_first is None:
        day_first = infer_day_first(scans.values(), like.dialect.day_first if like else None)
    formats: dict[str, DateFormat | TimeFormat] = {}
    for name, scan in scans.items():
        if day_first is None and (is_ambiguous := scan.find_ambiguous()[cells[name].codes]).any():
            problem = f"{AMBIGUOUS_ORDER}. Pass --day-first or --month-first"
            raise _make_cell_error(sheet, columns[name][is_ambiguous], problem)
    parsed = {}
    for name, column in cells.items():
        if like:
            formats[name] = like.formats[name]
        elif name in scans:
            formats[name] = DateFormat.infer(scans[name], day_first)
        else:
            formats[name] = TimeFormat.infer(column)
        try:
            match formats[name]:
                case DateFormat() as date_format:
                    date_format = replace(date_format, day_first=day_first)
                    seconds = date_format.parse_seconds(column, scans[name])
                    parsed[name] = _convert_to_datetimes(seconds, column, date_format.has_zone)
                case TimeFormat(is_duration=True) as time_format:
                    parsed[name] = pd.Series(time_format.parse_cells(column), column.column.index)
                case time_format:
                    seconds = time_format.parse_cells(column) * SECONDS_PER_DAY
                    parsed[name] = _convert_to_datetimes(seconds, column, time_format.has_zone)
        except InputError as error:
            raise InputError(f"{sheet.path}: {error}") from error
    return parsed, formats, day_first


def _convert_to_datetimes(seconds: Floats, cells: Cells, has_zone: bool) -> pd.Series:
    instants = np.round(seconds * 1e6).astype("timedelta64[us]") + np.datetime64(0, "us")
    datetimes = pd.Series(instants, cells.column.index)
    return datetimes.dt.tz_localize("UTC") if has_zone else datetimes


def _normalize_column(column: pd.Series, marks: tuple[str, ...], *, keep_text: bool) -> pd.Series:
    """Floats where the file itself stores numbers, and otherwise trimmed text."""
    marks = tuple(mark.strip().lower() for mark in marks)
    if column.dtype == object and not keep_text:
        all_marks = {*MISSING_MARKS, *marks}
        is_mark = [isinstance(cell, str) and cell.strip().lower() in all_marks for cell in column]
        typed = column.mask(is_mark).infer_objects()
        column = typed if typed.dtype.kind in "fiubmM" and not all(is_mark) else column
    if column.dtype.kind == "m":
        column = column.dt.total_seconds()
    if column.dtype.kind in "fiub" and not keep_text:
        return column.astype("float64")
    text = _normalize_text(column)
    return text.mask(text.str.lower().isin(marks), "") if marks else text


def _normalize_text(column: pd.Series) -> pd.Series:
    text = _convert_to_trimmed_text(column)
    return text if text.str.isascii().all() else text.str.normalize("NFKC")


def _convert_to_trimmed_text(column: pd.Series) -> pd.Series:
    return as_text(column).str.strip()


def _find_present(column: pd.Series) -> pd.Series:
    if column.dtype.kind == "f":
        return column.notna()
    return ~column.str.lower().isin(MISSING_MARKS)


def _infer_kind(column: pd.Series) -> TextType:
    if column.dtype.kind == "f":
        return "number"
    text = column[_find_present(column)]
    return detect_type(text.iloc[sample_positions(len(text))].tolist())


def _infer_unit(column: pd.Series, training_unit: str | None) -> str:
    """New rows keep the training rows' unit. Where those had none, they may add only a sign."""
    if training_unit:
        carried = column.str.lower().str.contains(training_unit, regex=False)
        return training_unit if carried.any() or training_unit != PERCENT else ""
    unit = numerals.infer_unit(column[_find_present(column) & ~column.str.fullmatch(r"[-+.,\d]+")])
    if numerals.is_currency(unit) or unit == PERCENT:
        return unit
    return (
        numerals.infer_unit(column[_find_present(column)]) if unit and training_unit is None else ""
    )


def _strip_unit(sheet: Sheet, column: pd.Series, unit: str) -> pd.Series:
    bare = numerals.strip_unit(column, unit)
    if unit and not numerals.is_currency(unit):
        carried = bare.str.len() < column.str.len()
        if carried.any() and (odd := ~carried & _find_present(column) & column.ne("0")).any():
            raise _make_cell_error(sheet, column[odd], f"lacks the {unit!r} of its column. Fix it")
    return bare


def _check_percent_signs(sheet: Sheet, new: Values, old: Notation) -> None:
    """12% is 0.12, as in a workbook, so a bare 12 in the other file is another quantity."""
    for name in new.magnitudes.keys() & old.magnitudes.keys():
        for signed, bare in ((new, old), (old, new)):
            only_one = signed.units.get(name) == PERCENT != bare.units.get(name)
            if only_one and bare.magnitudes[name][0] > max(1, signed.magnitudes[name][1]):
                raise InputError(
                    f"{sheet.path}, column {name!r}: only one of the two files has percent signs, "
                    "and 12% is read as 0.12. Write the column the same way in both."
                )


def _parse_categories(column: pd.Series, labels: list[str] | None) -> tuple[pd.Series, list[str]]:
    """A single "oslo" or "Oslo." is "Oslo", while "Aa" and "aa" both recur and stay distinct."""
    text, is_missing = _convert_to_trimmed_text(column), ~_find_present(column)
    if labels is None:
        # If missing values have another mark, a recurring "None" or "NA" is a category.
        marks = text[is_missing].str.lower().value_counts()
        words = [mark for mark in _MARKS_THAT_MAY_BE_LABELS if 1 < marks.get(mark, 0) < marks.sum()]
    else:
        words = [label.lower() for label in labels]
    text = text.mask(is_missing & ~text.str.lower().isin(words), "")
    if labels is None:
        labels = [value for value, count in text.value_counts().items() if count > 1]
    spellings = {_normalize_label(label): label for label in reversed(labels)}
    mapping = {value: spellings.get(_normalize_label(value), value) for value in text.unique()}
    return text.map(mapping | {label: label for label in labels}).astype("category"), labels


def _normalize_label(value: str) -> str:
    """A workbook drops the leading zeros of a code."""
    return re.sub(r"^0+(?=\d+$)", "", name_key(value).rstrip("."))


def _make_cell_error(sheet: Sheet, cells: pd.Series, problem: str) -> InputError:
    return InputError(
        f"{sheet.path}, row {cells.index[0]}, column {cells.name!r}: "
        f"{str(cells.iloc[0])!r} {problem}."
    )
