"""Columns of integers that label the rows instead of describing them."""

import re
from collections.abc import Hashable, Sequence

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.schema.columns import Column
from conformal.schema.numerals import NumberFormat

IDENTIFIER = "an identifier"
ROW_COUNTER = "a row counter (shuffle the rows to keep it)"
MINIMUM_COUNTER_ROWS = 10

_IDENTIFIER_NAME = re.compile(
    r"(?i:(.*[ _.-])?(id|uid|uuid)|id[ _.-].*|no\.?|nr\.?|#|index|key|row([ _]?(no|num|number))?"
    r"|unnamed: \d+)|.*[a-z](Id|ID)"
)
_MINIMUM_DISTINCT_FRACTION = 0.9
_CALENDAR_MAXIMA = (51, 52, 53, 59, 364, 365, 366)
"""The last week of a year, minute of an hour, and day of a year."""


def find_identifiers(columns: Sequence[Column], values: Floats) -> dict[int, str]:
    """The index in `columns` and the reason of each column to leave out. `values` is [N, P]."""
    is_integer = ~(values != np.floor(values)).any(axis=0, where=~np.isnan(values))
    candidates = [
        index
        for index in np.flatnonzero(is_integer).tolist()
        if isinstance(column_format := columns[index].format, NumberFormat)
        and not column_format.unit
    ]
    reasons = {i: IDENTIFIER for i in candidates if _is_identifier(columns[i].name, values[:, i])}
    if not candidates:
        return reasons
    # A cheap necessary condition: a counter has many distinct values and mostly steps by 1.
    minimum, maximum = np.nanmin(values, axis=0), np.nanmax(values, axis=0)
    is_plausible = maximum - minimum >= MINIMUM_COUNTER_ROWS - 1
    is_plausible &= (np.abs(np.diff(values, axis=0)) <= 1).sum(axis=0) >= len(values) / 2
    counters = [
        index
        for index in candidates
        if is_plausible[index] and index not in reasons and _is_row_counter(values, index)
    ]
    is_usable = maximum > minimum
    is_usable[[*reasons, *counters]] = False
    # With no other column that varies, the counter is the feature: a series against its time.
    return reasons | dict.fromkeys(counters, ROW_COUNTER) if is_usable.any() else reasons


def _is_identifier(name: Hashable, values: Floats) -> bool:
    if not (isinstance(name, str) and _IDENTIFIER_NAME.fullmatch(name.strip())):
        return False
    present = values[~np.isnan(values)]
    return len(np.unique(present)) > _MINIMUM_DISTINCT_FRACTION * len(present)


def _is_row_counter(table: Floats, index: int) -> bool:
    table = table[~np.isnan(table[:, index])]
    values = table[:, index]
    if _is_count(values) or _is_count(values[::-1]):
        return True
    distinct = pd.unique(values)
    if (_is_count(distinct) or _is_count(distinct[::-1])) and _has_copied_rows(table, index):
        return True
    # Two concatenated files. More restarts, or a calendar's length, indicate a cyclic feature.
    runs = np.split(values, np.flatnonzero(np.diff(values) <= 0)[:2] + 1)
    is_cyclic = values.max() <= 31 or values.max() in _CALENDAR_MAXIMA
    return len(runs) == 2 and not is_cyclic and all(map(_is_count, runs))


def _is_count(values: Floats) -> bool:
    """Whether `values` count up from about 1 or a serial number, with few larger steps."""
    row_count, steps = len(values), np.diff(values)
    if row_count < MINIMUM_COUNTER_ROWS:
        return False
    # Starts in between are ages or doses, and those of recent centuries are years.
    is_serial = values[0] >= 100 and not 1500 <= values[0] <= 2200
    return bool(
        (is_serial or 0 <= values[0] <= np.clip(row_count / 20, 3, 10))
        and (steps > 0).all()
        and (steps > 1).sum() <= row_count / 3
        and values[-1] - is_serial * values[0] <= 2 * row_count
    )


def _has_copied_rows(table: Floats, index: int) -> bool:
    """Whether rows with the same value in column `index` are equal in all columns."""
    _, first_rows, inverse = np.unique(table[:, index], return_index=True, return_inverse=True)
    originals = table[first_rows]
    if not np.array_equal(originals[inverse], table, equal_nan=True):
        return False
    # Columns that derive from a cyclic one, as the season from the month, have few distinct rows.
    others = np.nan_to_num(np.delete(originals, index, axis=1))
    return len({row.tobytes() for row in others}) > len(originals) / 2
