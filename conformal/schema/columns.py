"""The type and the notation of one column."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.schema.cells import Cells, convert_arrow_dictionary
from conformal.schema.dates import DateFormat, Timestamps, has_datetime_dtype, infer_day_first
from conformal.schema.detection import detect_type, sample_positions
from conformal.schema.numerals import NumberFormat
from conformal.schema.times import TimeFormat

type Kind = Literal["number", "date", "category"]

EMPTY_COLUMN = "an empty column"
FREE_TEXT = "text that seldom repeats"
PLAIN_FORMAT = NumberFormat()


class Format(Protocol):
    def parse_column(self, column: pd.Series) -> Floats:
        """[N] floats, each a function of its own row only."""


@dataclass(frozen=True)
class LabelFormat:
    """A value's index in `labels`, or NaN if it is not among them."""

    labels: tuple[str, ...]

    def parse_column(self, column: pd.Series) -> Floats:
        cells = Cells.from_column(column)
        indices = {label: index for index, label in enumerate(self.labels)}
        values = np.array([indices.get(label, np.nan) for label in cells.get_labels()], float)
        return np.asarray(values[cells.codes])


# A tuple, because a wide table creates hundreds and a frozen dataclass is slower to construct.
class Column(NamedTuple):
    """Ordered categories and durations have the kind "number", and clock times the kind "date"."""

    name: Hashable
    position: int
    kind: Kind
    levels: tuple[str, ...] = ()
    """The sorted labels of a "category". Missing values in training have the label ""."""
    format: Format = PLAIN_FORMAT


def infer_column(column: pd.Series, position: int) -> tuple[Column, Floats] | str:
    """The type and the values of a non-numeric dtype, or the reason to leave the column out."""
    name, column = column.name, convert_arrow_dictionary(column)
    if column.dtype.kind == "c":
        raise InputError(f"Complex data not supported: split column {name!r} in two.")
    if column.isna().all():
        return EMPTY_COLUMN
    if typed := _infer_from_dtype(column):
        kind, column_format = typed
        return Column(name, position, kind, (), column_format), column_format.parse_column(column)
    cells = Cells.from_column(column)
    # A categorical dtype is honoured, unless its values are too distinct to be categories.
    if isinstance(column.dtype, pd.CategoricalDtype) and (result := _infer_levels(cells, position)):
        return result
    if not cells.is_present.any():
        return EMPTY_COLUMN
    if parsed := _infer_from_text(cells):
        kind, column_format, values = parsed
        return Column(name, position, kind, (), column_format), values
    return _infer_levels(cells, position) or FREE_TEXT


def _infer_from_dtype(column: pd.Series) -> tuple[Kind, Format] | None:
    if has_datetime_dtype(column):
        return "date", DateFormat.from_datetimes(column)
    if column.dtype.kind == "m":
        return "number", TimeFormat(is_duration=True)
    if isinstance(column.dtype, pd.CategoricalDtype) and column.dtype.ordered:
        cells = Cells.from_column(pd.Series(column.dtype.categories))
        labels = cells.get_labels()
        return "number", LabelFormat(tuple(labels[code] for code in cells.codes))
    return None


def _infer_from_text(cells: Cells) -> tuple[Kind, Format, Floats] | None:
    codes = cells.codes[cells.is_present[cells.codes]]
    match detect_type([cells.text[code] for code in codes[sample_positions(len(codes))]]):
        case "number":
            number_format = NumberFormat.infer(cells)
            return "number", number_format, number_format.parse_cells(cells)
        case "date":
            timestamps = Timestamps.scan(cells.text)
            date_format = DateFormat.infer(timestamps, infer_day_first([timestamps]))
            return "date", date_format, date_format.parse_cells(cells, timestamps)
        case "time":
            time_format = TimeFormat.infer(cells)
            kind: Kind = "number" if time_format.is_duration else "date"
            return kind, time_format, time_format.parse_cells(cells)
    return None


def _infer_levels(cells: Cells, position: int) -> tuple[Column, Floats] | None:
    """None if fewer than half of the rows have a label that recurs."""
    label_codes, labels = pd.factorize(np.array(cells.get_labels(), dtype=object))
    codes = label_codes[cells.codes]
    counts = np.bincount(codes)
    if counts[counts > 1].sum() < len(codes) / 2:
        return None
    order = labels.argsort()
    levels = tuple(labels[order])
    column = Column(cells.column.name, position, "category", levels, LabelFormat(levels))
    return column, order.argsort()[codes].astype(np.float64)
