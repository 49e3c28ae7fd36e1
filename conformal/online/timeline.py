"""The regular grid on which the times of a series lie."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from conformal.arrays import Floats, Ints
from conformal.errors import InputError

DAY = 86_400_000_000
"""In microseconds, the unit of clock times here."""
WEEK = 7 * DAY
TOLERANCE = 0.1
"""How far a time may be from the grid, in steps. It absorbs jitter and daylight saving time."""
DAY_TOLERANCE = 3
"""The same for monthly times, in days. It absorbs the first or last business day of a month."""
MAX_SEASON = 2016
BLOCK_LENGTH = 128
"""Future times are computed this many steps at once, because each pandas call is slow."""
MIN_BUSINESS_MONTHS = 12


@dataclass(frozen=True)
class Timeline:
    """A grid that ends `elapsed_steps` after the time `last`.

    `step` is in the `unit` "number", "clock" (microseconds) or "month". A clock grid may skip the
    same steps every week, such as weekends: `slots` then lists the others, counted from `last`.
    """

    unit: Literal["number", "clock", "month"]
    step: float
    last: Any
    slots: tuple[int, ...] = ()
    day_of_month: int = 1
    period_frequency: str | None = None
    elapsed_steps: int = 0
    is_local: bool = False
    """Whether steps shorter than a day follow the local clock, as opening hours do."""
    is_business_day: bool = False
    """Whether a monthly time that falls on a weekend moves to a weekday of the same month."""

    @classmethod
    def infer(cls, times: pd.Index) -> tuple[Self, Ints]:
        """For increasing, distinct times: the grid, and each time's step number from 0."""
        frequency = times.freqstr if isinstance(times, pd.PeriodIndex) else None
        times = _convert_periods(times)
        timeline = cls("number", 1, times[:1], period_frequency=frequency)
        if isinstance(times, pd.DatetimeIndex):
            day = _find_day_of_month(times)
            timeline = replace(timeline, unit="month" if day else "clock", day_of_month=day or 1)
            is_weekday = len(times) >= MIN_BUSINESS_MONTHS and times.day_of_week.max() < 5
            timeline = replace(timeline, is_business_day=bool(day and is_weekday))
            # A first estimate decides whether the second uses the local clock.
            timeline = replace(timeline, step=_estimate_step(np.diff(timeline._to_numbers(times))))
        timeline = replace(timeline, step=_estimate_step(np.diff(timeline._to_numbers(times))))
        if timeline.unit == "clock":
            timeline = replace(timeline, is_local=timeline._has_local_hours(times))
            timeline = replace(timeline, slots=timeline._find_weekly_slots(times))
        positions = np.r_[0, timeline.count_steps(times[1:])]
        return timeline.move_to(times[-1:], int(positions[-1])), positions

    def count_steps(self, times: pd.Index) -> Ints:
        """How many steps after the grid's end each of the increasing `times` lies."""
        if self.elapsed_steps:
            end = self._compute_times(np.array([self.elapsed_steps]))
            return self.move_to(end, 0).count_steps(times)
        times = self._match_type(_convert_periods(times))
        numbers = np.concatenate([self._to_numbers(self.last), self._to_numbers(times)])
        distances = np.diff(numbers) / self.step
        if distances[0] <= 0:
            raise InputError(
                f"Time {format_time(times[0])} is not after the last time, "
                f"{format_time(self.last[0])}. Pass only new values, or fit again."
            )
        counts = np.round(distances)
        is_invalid = (np.abs(distances - counts) > TOLERANCE) | (counts == 0)
        if self.unit == "month":
            is_invalid |= _compute_day_offsets(times, self.day_of_month) > DAY_TOLERANCE
        if is_invalid.any():
            raise InputError(
                f"The times are not evenly spaced: the usual step is {self.describe_step()}, and "
                f"{format_time(times[is_invalid.argmax()])} is not a whole number of steps after "
                "the previous time. Correct it, or resample the series to a regular frequency."
            )
        positions = counts.cumsum().astype(np.intp)
        return self._skip_unused_slots(positions, times) if self.slots else positions

    def get_future(self, count: int) -> pd.Index:
        """The next `count` times, of the same type as those given."""
        # Many long steps would overflow the range of nanosecond timestamps.
        length = max(BLOCK_LENGTH // int(self.step), 1) if self.unit == "month" else BLOCK_LENGTH
        block, offset = divmod(self.elapsed_steps, length)
        if (times := self._blocks.get(block)) is None or len(times) < offset + count:
            times = self._compute_times(np.arange(1, length + count) + block * length)
            times = times.to_period(self.period_frequency) if self.period_frequency else times
            self._blocks.clear()
            self._blocks[block] = times
        return times[offset : offset + count]

    def is_next(self, times: Any) -> bool:
        """Whether `times`, an index or a single time, are exactly the next steps."""
        if isinstance(times, pd.Index):
            expected = self.get_future(len(times))
            return bool(times.dtype == expected.dtype and times.equals(expected))
        return isinstance(times, pd.Timestamp | pd.Period) and times == self.get_future(1)[0]

    @cached_property
    def _blocks(self) -> dict[int, pd.Index]:
        return {}

    def move_to(self, last: pd.Index | None, step_count: int) -> Self:
        """The grid `step_count` steps later. `last` holds that step's time, if it was given."""
        if last is None:
            # The copy shares `_blocks`, which depends only on the other fields.
            moved = object.__new__(type(self))
            vars(moved).update(vars(self), elapsed_steps=self.elapsed_steps + step_count)
            return moved
        steps = np.array([self.elapsed_steps + step_count])
        last = self._match_type(_convert_periods(last)).rename(self.last.name)
        if not self.slots:
            return replace(self, last=last, elapsed_steps=0)
        slots = (np.array(self.slots) - self._add_unused_slots(steps)) % self._count_week_steps()
        return replace(self, last=last, elapsed_steps=0, slots=tuple(sorted(slots.tolist())))

    def get_season(self) -> int | None:
        """The steps in a day, or else in a week, or else in a year. None for plain numbers."""
        if self.unit == "month":
            return 12 // int(self.step) if 12 % self.step == 0 else 1
        if self.unit == "number":
            return None
        if self.step == WEEK:
            return 52
        if self.step == DAY:
            return len(self.slots) or 7
        if DAY % self.step or DAY // self.step > MAX_SEASON:
            return None
        day_steps = int(DAY // self.step)
        if not self.slots:
            return day_steps
        active_steps = len({slot % day_steps for slot in self.slots})
        is_daily = len(self.slots) % active_steps == 0
        return active_steps if is_daily else min(len(self.slots), MAX_SEASON)

    def describe_step(self) -> str:
        count, name = self.step, {"number": "", "month": "month", "clock": "second"}[self.unit]
        if self.unit == "clock":
            units = {"week": WEEK, "day": DAY, "hour": DAY // 24, "minute": DAY // 1440}
            name = next((name for name, size in units.items() if count % size == 0), name)
            count /= units.get(name, 1e6)
        return f"{count:g} {name}{'s' * (bool(name) and count != 1)}".strip()

    def _uses_local_clock(self) -> bool:
        """Whether steps follow the local clock across daylight saving time, not elapsed time."""
        return self.unit == "month" or self.is_local or self.step >= 0.9 * DAY

    def _has_local_hours(self, times: pd.DatetimeIndex) -> bool:
        """Whether times use fewer local hours than UTC hours, or as many and skip some weekly."""
        if times.tz is None or not (local := times.tz_localize(None)).is_unique:
            return False
        local_count, utc_count = local.hour.nunique(), times.tz_convert(None).hour.nunique()
        if local_count == utc_count:
            return bool(replace(self, is_local=True)._find_weekly_slots(times))
        return bool(local_count < utc_count)

    def _to_numbers(self, times: pd.Index) -> Any:
        if self.unit == "number":
            return times.to_numpy()
        if self.unit == "month":
            return (12 * times.year + times.month).to_numpy()
        return (times.tz_localize(None) if self._uses_local_clock() else times).as_unit("us").asi8

    def _match_type(self, times: pd.Index) -> pd.Index:
        kind, expected = _describe_type(times), _describe_type(self.last)
        if kind != expected:
            raise InputError(f"The new times are {kind}, but those given to fit were {expected}.")
        return times.tz_convert(self.last.tz) if getattr(times, "tz", None) else times

    def _compute_times(self, steps: Ints) -> pd.Index:
        offsets = self._add_unused_slots(steps) * self.step
        if self.unit == "number":
            return pd.Index(self.last.values + offsets, name=self.last.name)
        if self.unit == "clock" and self.last.tz is None:
            # NumPy's arithmetic is much faster than that of pandas on a few times.
            values = self.last.values + offsets.astype("timedelta64[us]")
            return pd.DatetimeIndex(values, name=self.last.name, copy=False)
        last = self.last[0]
        start = last.tz_localize(None) if self._uses_local_clock() else last
        if self.unit == "month":
            times = self._compute_days(start, offsets.astype(int)) + (start - start.normalize())
        else:
            times = start + pd.to_timedelta(offsets.astype("timedelta64[us]"))
        if times.tz is None and last.tz is not None:
            is_first = np.ones(len(times), dtype=bool)
            times = times.tz_localize(last.tz, ambiguous=is_first, nonexistent="shift_forward")
        return times.rename(self.last.name)

    def _compute_days(self, start: pd.Timestamp, month_counts: Ints) -> pd.DatetimeIndex:
        months = start.to_datetime64().astype("M8[M]") + month_counts.astype("m8[M]")
        last_days = (months + np.timedelta64(1, "M")).astype("M8[D]") - np.timedelta64(1, "D")
        days = np.minimum(months + np.timedelta64(self.day_of_month - 1, "D"), last_days)
        if self.is_business_day:
            days = np.busday_offset(days, 0, roll="modifiedfollowing")
        return pd.DatetimeIndex(days).as_unit(start.unit)

    def _count_week_steps(self) -> int:
        return int(WEEK // self.step)

    def _find_weekly_slots(self, times: pd.Index) -> tuple[int, ...]:
        """The steps of the week that occur, if the others are absent too often for chance."""
        if WEEK % self.step or not 1 < self._count_week_steps() <= 7 * MAX_SEASON:
            return ()
        numbers, week_steps = self._to_numbers(times), self._count_week_steps()
        positions = np.round((numbers - numbers[0]) / self.step).astype(np.intp)
        slots, week_count = np.unique(positions % week_steps), positions[-1] // week_steps
        absent_fraction = max(1 - len(times) / (len(slots) * (positions[-1] + 1) / week_steps), 0)
        is_systematic = week_count >= 2 and week_steps * absent_fraction**week_count < 0.05
        return tuple(slots.tolist()) if is_systematic and len(slots) < week_steps else ()

    def _add_unused_slots(self, steps: Ints) -> Ints:
        if not self.slots:
            return steps
        weeks, indices = np.divmod(steps, len(self.slots))
        return np.asarray(weeks * self._count_week_steps() + np.array(self.slots)[indices])

    def _skip_unused_slots(self, positions: Ints, times: pd.Index) -> Ints:
        weeks, slots = np.divmod(positions, self._count_week_steps())
        if not (is_used := np.isin(slots, self.slots)).all():
            raise InputError(
                f"Time {format_time(times[is_used.argmin()])} is in a part of the week that the "
                "fitted series always skips. Drop it, or fit again on a series that includes it."
            )
        return np.asarray(weeks * len(self.slots) + np.searchsorted(self.slots, slots))


def format_time(time: Any) -> str:
    return str(time).removesuffix(" 00:00:00")


def _convert_periods(times: pd.Index) -> pd.Index:
    return times.to_timestamp() if isinstance(times, pd.PeriodIndex) else times


def _describe_type(times: pd.Index) -> str:
    if not isinstance(times, pd.DatetimeIndex):
        return "numbers"
    return f"dates with {'no' if times.tz is None else 'a'} time zone"


def _find_day_of_month(times: pd.DatetimeIndex) -> int | None:
    """The day of the month that most times have, with 31 for the last, if all are near it."""
    if not (12 * times.year + times.month).is_unique:
        return None
    # `is_month_end` depends on the index's frequency, which may be business months.
    day = (
        31
        if (times.day == times.days_in_month).mean() > 0.6
        else int(np.bincount(times.day).argmax())
    )
    return day if (_compute_day_offsets(times, day) <= DAY_TOLERANCE).all() else None


def _compute_day_offsets(times: pd.DatetimeIndex, day: int) -> Ints:
    return np.asarray(np.abs(times.day - np.minimum(day, times.days_in_month)))


def _estimate_step(distances: Floats) -> float:
    """The smallest distance that is common, and divides the median distance."""
    median = np.quantile(distances, 0.5, method="lower")
    smallest = np.quantile(distances, 0.1, method="lower")
    ratio = median / smallest
    step = smallest if abs(ratio - round(ratio)) <= TOLERANCE else median
    near = distances[np.abs(distances / step - 1) <= TOLERANCE]
    values, counts = np.unique(near, return_counts=True)
    if 2 * counts.max() > len(near) and (distances.dtype.kind != "f" or np.ptp(near) == 0):
        return values[counts.argmax()].item()
    # With jitter or rounded times, the mean is the most accurate estimate.
    return float(near.mean())
