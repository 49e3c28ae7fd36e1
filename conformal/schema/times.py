"""Clock times, durations and UTC offsets as text."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from conformal.arrays import Bools, Floats
from conformal.schema.cells import CELL_REMEDY, Cells

SECONDS_PER_DAY = 86400

_TIME = re.compile(
    r"(?:(?P<days>-?\d{1,6}) days?,? \+?)?(?P<hours>\d{1,4})"
    r"(?:(?:[:h]|\.(?=\d\d\.\d\d\b|\d\d ?[ap]))(?P<minutes>[0-5]\d)"
    r"(?:[:.](?P<seconds>[0-5]\d(?:[.,]\d+)?))?)?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)?"
    r" ?(?P<zone>(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<zone_hours>[01]?\d):?(?P<zone_minutes>\d\d)?)?)",
    re.ASCII | re.IGNORECASE,
)
_NAMED_TIMES = {"noon": "12:00", "12 noon": "12:00", "midnight": "0:00", "12 midnight": "0:00"}
_OTHER_SPELLINGS = [
    (re.compile(pattern, re.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"(\d\d?) ?h ?(\d\d)(?: ?m(?:in)?(?: ?(\d\d) ?s)?)?", r"\1:\2:\3"),
        (r"(\d\d?:\d\d(?::\d\d)?) ?(?:h|hrs?\.?|hours)", r"\1"),
        (r"(\d\d?)[:.](\d\d) ?(?:uhr|uur)", r"\1:\2"),
        (r"(?:kl\.?|klo) ?(\d\d?)[:.](\d\d)", r"\1:\2"),
        (r"(\d\d?) ?(?:uhr|uur|o'clock)", r"\1:00"),
    )
]
_RANGE = re.compile(r"\d\d?:\d\d-\d\d?:\d\d")
_MINUTES_WITH_FRACTION = re.compile(r"(\d\d?:\d\d)(\.\d+)")


class Time(NamedTuple):
    seconds: float
    """Since midnight in UTC if there is a zone, so it may be negative or exceed a day."""
    has_zone: bool = False
    has_seconds: bool = False
    is_duration: bool = False


def parse_time(text: str) -> Time | None:
    """14:30, 2:30 PM, 2pm, 14h30, 14.30.00, 14:30:00+09:00, 36:15 or 1 days 12:15:00."""
    match = _TIME.fullmatch(text) or _TIME.fullmatch(_normalize_time(text))
    if not match:
        return None
    days, hour_text, minutes, seconds, meridiem, zone, sign, zone_hours, zone_minutes = (
        match.groups()
    )
    hours = int(hour_text)
    if (hours > 12) if meridiem else (minutes is None):
        return None
    if meridiem:
        hours = hours % 12 + 12 * (meridiem in "pP")
    total = int(days or 0) * SECONDS_PER_DAY + hours * 3600 + int(minutes or 0) * 60.0
    if seconds:
        total += float(seconds.replace(",", "."))
    is_duration = days is not None or total > SECONDS_PER_DAY
    if sign:
        total -= int(f"{sign}1") * (int(zone_hours) * 3600 + int(zone_minutes or 0) * 60)
    return Time(total, bool(zone), seconds is not None, is_duration)


def _normalize_time(text: str) -> str:
    """Rewrite noon, 14 h 30, 14h30m15s, 14:30 Uhr, 14.30 Uhr and kl. 14.30 as 14:30 is written."""
    text = _NAMED_TIMES.get(text.lower(), text)
    for pattern, replacement in _OTHER_SPELLINGS:
        if match := pattern.fullmatch(text):
            return match.expand(replacement).removesuffix(":")
    return text


def parse_standalone_time(text: str) -> Time | None:
    """A time with no date before it: 09:00-17:00 is then a range, and 1:23.45 has minutes first."""
    if _RANGE.fullmatch(text):
        return None
    if match := _MINUTES_WITH_FRACTION.fullmatch(text):
        minutes, seconds = match[1].split(":")
        return Time(int(minutes) * 60 + float(seconds + match[2]), False, True, True)
    return parse_time(text)


@dataclass(frozen=True)
class TimeFormat:
    """Clock times as fractions of a day, or durations as seconds."""

    is_duration: bool
    has_zone: bool = False
    has_seconds: bool = True
    """Fixed for durations only, where 59:30 beside 1:02:03 may be hours or minutes."""

    @classmethod
    def infer(cls, cells: Cells) -> Self:
        times = [time for time in map(parse_standalone_time, cells.text) if time]
        has_zone, has_seconds = (
            Counter(flags).most_common(1)[0][0]
            for flags in ((t.has_zone for t in times), (t.has_seconds for t in times))
        )
        return cls(any(time.is_duration for time in times), has_zone, has_seconds)

    def parse_column(self, column: pd.Series) -> Floats:
        if column.dtype.kind == "m" and self.is_duration and self.has_seconds:
            return np.asarray(pd.TimedeltaIndex(column).to_numpy() / np.timedelta64(1, "s"))
        return self.parse_cells(Cells.from_column(column))

    def parse_cells(self, cells: Cells) -> Floats:
        times = [parse_standalone_time(text) or Time(math.nan) for text in cells.text]
        seconds = np.array([time.seconds for time in times])
        is_invalid, expected = np.isnan(seconds), "a time such as 14:30"
        if self.is_duration:
            is_invalid |= np.array([time.has_seconds != self.has_seconds for time in times], bool)
            expected = f"a duration such as {'1:30:00' if self.has_seconds else '36:15'}"
        cells.reject_values(
            cells.is_present & is_invalid, f"where {expected} is expected. {CELL_REMEDY}"
        )
        check_zones(cells, np.array([time.has_zone for time in times], bool), self.has_zone)
        if not self.is_duration:
            seconds = (seconds % SECONDS_PER_DAY if self.has_zone else seconds) / SECONDS_PER_DAY
        return seconds[cells.codes]


def check_zones(cells: Cells, has_zone: Bools, expects_zone: bool) -> None:
    """A time with no zone is not an instant, so it cannot be compared with one that has a zone."""
    is_mismatch = cells.is_present & (has_zone != expects_zone)
    cells.reject_values(is_mismatch, describe_zone_mismatch(expects_zone))


def describe_zone_mismatch(expects_zone: bool) -> str:
    actual, expected = ("no", "one") if expects_zone else ("a", "none")
    return (
        f"which has {actual} time zone, while training times in that column have {expected}. "
        "Give all of the column's times a zone or an offset such as +09:00, or none of them"
    )
