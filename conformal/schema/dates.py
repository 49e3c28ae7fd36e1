"""Dates, months, quarters and weeks as text, with an optional time and UTC offset."""

import datetime
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from conformal.arrays import Bools, Floats, Ints
from conformal.schema.cells import CELL_REMEDY, Cells, reject_rows
from conformal.schema.times import (
    SECONDS_PER_DAY,
    Time,
    check_zones,
    describe_zone_mismatch,
    parse_time,
)

_MONTH_NAMES = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_NAME = (
    r"(?P<name>jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    r"|sep(?:t|tember)?|oct(?:ober)?|(?:nov|dec)(?:ember)?)\.?"
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_ANY_YEAR = r"(?P<year>\d\d|\d{4})"
_MODERN_YEAR = r"(?P<year>(?:1[6-9]|20)\d\d)"
_DATE_PATTERNS = [
    re.compile(pattern, re.ASCII | re.IGNORECASE)
    for pattern in (
        # pandas writes a weekly Period as its first and last day.
        r"(?P<year>\d{4})[./-](?P<month>\d\d?)[./-](?P<day>\d\d?)(?:/\d{4}-\d\d-\d\d)?",
        rf"{_WEEKDAY}(?P<day>\d\d?)(?P<separator>[./-])(?P<month>\d\d?)[./-]{_ANY_YEAR}",
        rf"{_WEEKDAY}{_DAY}\.?[ /-]?{_NAME},?[ /-]?{_ANY_YEAR}",
        rf"{_WEEKDAY}{_NAME} {_DAY},? (?P<year>\d{{4}})",
        rf"{_NAME}(?:-| (?=\d{{4}})){_ANY_YEAR}",
        rf"{_MODERN_YEAR}[-/m](?P<month>\d\d)",
        rf"(?P<month>\d\d?)[-/]{_MODERN_YEAR}",
        rf"{_MODERN_YEAR}[ /-]?q(?P<quarter>[1-4])",
        rf"q(?P<quarter>[1-4])[ /-]?{_MODERN_YEAR}",
        rf"{_MODERN_YEAR}-?w(?P<week>\d\d)",
    )
]
_TIME_START = re.compile(
    r"(?:,? +|(?<=\d)T)(?=\d\d?(?::\d\d| ?h ?\d\d|\.\d\d[. ap]| ?[ap]\.?m))", re.I
)
_COMPACT_ISO = re.compile(r"(\d{4}-\d\d-\d\d)[ T](\d\d)(\d\d)?(\d\d)?(Z|[-+][\d:]+)?")
_ISO_TIMESTAMP = r"\d{4}-\d\d-\d\d[ T](?:[01]\d|2[0-3]):\d\d(?::\d\d(?:\.\d{1,6})?)?"
_ISO_PATTERNS = {
    False: re.compile(_ISO_TIMESTAMP, re.ASCII),
    True: re.compile(rf"{_ISO_TIMESTAMP}(?:Z|[-+]\d\d:\d\d)", re.ASCII),
}
_EPOCH_ORDINAL = datetime.date(1970, 1, 1).toordinal()
_EARLIEST_SHORT_YEAR = 1930
"""Without four-digit years, a range of two-digit years starts in this year or the next 99."""
AMBIGUOUS_ORDER = "may have its day or its month first"


class DateFields(NamedTuple):
    """A year under 100 lacks its century. With a `separator`, day and month may be swapped."""

    year: int
    month: int
    day: int
    separator: str | None = None

    def is_ambiguous(self) -> bool:
        return bool(self.separator) and self.day != self.month and max(self.day, self.month) <= 12


@dataclass(frozen=True)
class Timestamps:
    """D texts, split into a date and a time. The order of day and month is not yet applied."""

    dates: list[DateFields | None]
    """The distinct dates; None for text that is not a date."""
    date_index: Ints  # [D]
    seconds: Floats  # [D], NaN for an invalid time
    has_zone: Bools  # [D]

    @classmethod
    def scan(cls, texts: Sequence[str]) -> Self:
        for has_zone, pattern in _ISO_PATTERNS.items():
            if all(pattern.fullmatch(text) for text in texts if text):
                return cls._scan_iso(texts, has_zone)
        indices: dict[str, int] = {}
        date_index, times = [], []
        parse_cached_time, midnight, invalid = cache(parse_time), Time(0.0), Time(math.nan)
        for text in texts:
            date, *rest = _TIME_START.split(text, maxsplit=1)
            if not rest and (match := _COMPACT_ISO.fullmatch(text)):
                date, hours, minutes, seconds, zone = match.groups("")
                rest = [f"{hours}:{minutes or '00'}:{seconds or '00'}{zone}"]
            date_index.append(indices.setdefault(date, len(indices)))
            time = parse_cached_time(rest[0]) if rest else midnight
            times.append(invalid if time is None or time.is_duration else time)
        return cls(
            [parse_date_fields(date) for date in indices],
            np.array(date_index),
            np.array([time.seconds for time in times]),
            np.array([time.has_zone for time in times]),
        )

    @classmethod
    def _scan_iso(cls, texts: Sequence[str], has_zone: bool) -> Self:
        """A vectorized shortcut for ISO 8601 timestamps, which seldom repeat."""
        parsed = pd.to_datetime(list(texts), format="ISO8601", errors="coerce", utc=True)
        instants = parsed.tz_localize(None).to_numpy()
        days = instants.astype("datetime64[D]")
        distinct, date_index = np.unique(days, return_inverse=True)
        dates = [parse_date_fields(str(day)) for day in distinct]
        seconds = (instants - days) / np.timedelta64(1, "s")
        return cls(dates, date_index, seconds, np.full(len(texts), has_zone))

    def find_dates(self) -> Bools:
        """[D]: the texts that start with a date."""
        return np.asarray(
            np.take([date is not None for date in self.dates], self.date_index), dtype=bool
        )

    def find_ambiguous(self) -> Bools:
        """[D]: the texts such as 01/02/2020."""
        is_ambiguous = [date is not None and date.is_ambiguous() for date in self.dates]
        return np.asarray(np.take(is_ambiguous, self.date_index), dtype=bool)


@dataclass(frozen=True)
class DateFormat:
    """Dates as days since 1970, in UTC if they have a zone."""

    has_zone: bool
    middle_year: float
    """A two-digit year takes the century that is closest to this year."""
    day_first: bool | None = None
    """None if no cell determined it; a date such as 01/02/2020 is then refused."""

    @classmethod
    def infer(cls, timestamps: Timestamps, day_first: bool | None) -> Self:
        has_zone = timestamps.has_zone[timestamps.find_dates()].mean() > 0.5
        years = np.array([date.year for date in timestamps.dates if date])
        return cls(bool(has_zone), _compute_middle_year(years), day_first)

    @classmethod
    def from_datetimes(cls, column: pd.Series) -> Self:
        """For a column of a datetime or period dtype with at least one value."""
        index = _convert_to_datetimes(column)
        return cls(index.tz is not None, (index.min().year + index.max().year) / 2)

    def parse_column(self, column: pd.Series) -> Floats:
        if not has_datetime_dtype(column):
            cells = Cells.from_column(column)
            return self.parse_cells(cells, Timestamps.scan(cells.text))
        index = _convert_to_datetimes(column)
        if (index.tz is not None) != self.has_zone:
            reject_rows(column, index.notna(), describe_zone_mismatch(self.has_zone))
        instants = (index if index.tz is None else index.tz_convert(None)).to_numpy()
        return np.asarray((instants - np.datetime64(0, "s")) / np.timedelta64(1, "D"))

    def parse_cells(self, cells: Cells, timestamps: Timestamps) -> Floats:
        return self.parse_seconds(cells, timestamps) / SECONDS_PER_DAY

    def parse_seconds(self, cells: Cells, timestamps: Timestamps) -> Floats:
        """[N]: seconds since 1970. `timestamps` is the scan of `cells.text`."""
        if self.day_first is None:
            cells.reject_values(
                timestamps.find_ambiguous(),
                f"which {AMBIGUOUS_ORDER}. Convert the column with pd.to_datetime and its "
                "`format` argument, or write the dates as 2024-01-31",
            )
        days = np.array([self._count_days(date) if date else np.nan for date in timestamps.dates])
        seconds = days[timestamps.date_index] * SECONDS_PER_DAY + timestamps.seconds
        example = {None: "2024-01-31", True: "31/01/2024", False: "01/31/2024"}[self.day_first]
        cells.reject_values(
            cells.is_present & np.isnan(seconds),
            f"where a date such as {example} is expected. {CELL_REMEDY}",
        )
        check_zones(cells, timestamps.has_zone, self.has_zone)
        return np.asarray(seconds[cells.codes])

    def _count_days(self, date: DateFields) -> float:
        year, month, day, separator = date
        if separator and (month > 12 if self.day_first is None else not self.day_first):
            month, day = day, month
        if year < 100:
            year += 100 * round((self.middle_year - year) / 100)
        try:
            return datetime.date(year, month, day).toordinal() - _EPOCH_ORDINAL
        except ValueError:
            return math.nan


def has_datetime_dtype(column: pd.Series) -> bool:
    return column.dtype.kind == "M" or isinstance(column.dtype, pd.PeriodDtype)


def parse_date_fields(text: str) -> DateFields | None:
    """A month, a quarter or a week is represented by its first day."""
    match = next(filter(None, (pattern.fullmatch(text) for pattern in _DATE_PATTERNS)), None)
    if match is None:
        return None
    fields = match.groupdict()
    year, month, day = int(fields["year"]), int(fields.get("month", 1)), int(fields.get("day", 1))
    if "week" in fields:
        try:
            monday = datetime.date.fromisocalendar(year, int(fields["week"]), day=1)
        except ValueError:
            return None
        return DateFields(monday.year, monday.month, monday.day)
    if "name" in fields:
        month = _MONTH_NAMES.index(fields["name"][:3].lower()) + 1
    elif "quarter" in fields:
        month = 3 * int(fields["quarter"]) - 2
    separator = fields.get("separator")
    low, high = sorted((month, day)) if separator else (month, day)
    is_valid = 1 <= low <= 12 and 1 <= high <= 31 and (year >= 100 or len(fields["year"]) == 2)
    return DateFields(year, month, day, separator) if is_valid else None


def infer_day_first(columns: Iterable[Timestamps], default: bool | None = None) -> bool | None:
    """By majority of the dates with a field over 12; else `default`; else True for 01.02.2020."""
    dates = [date for column in columns for date in column.dates if date and date.separator]
    if votes := [date.day > 12 for date in dates if max(date.day, date.month) > 12]:
        return 2 * sum(votes) > len(votes)
    if default is None and dates and all(date.separator == "." for date in dates):
        return True
    return default


def _convert_to_datetimes(column: pd.Series) -> pd.DatetimeIndex:
    if isinstance(column.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(column).to_timestamp()
    return pd.DatetimeIndex(column)


def _compute_middle_year(years: Ints) -> float:
    """The middle of the four-digit years, or else of the shortest range with these last digits."""
    if len(full_years := years[years >= 100]):
        return float(full_years.min() + full_years.max()) / 2
    offsets = np.unique((years - _EARLIEST_SHORT_YEAR) % 100)
    steps = np.diff(offsets, prepend=offsets[-1] - 100)
    return float(_EARLIEST_SHORT_YEAR + offsets[steps.argmax()] + (100 - steps.max()) / 2)
