"""A user's series as evenly spaced floats, with NaN for missing values and missing times."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from conformal.arrays import Floats, Ints
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.metrics import read_floats
from conformal.online.timeline import format_time
from conformal.validation import check_rows, check_same_order

MAX_MAGNITUDE = 1e100
MAX_STEPS_PER_VALUE = 5
MAX_UPDATE_GAP = 10_000


def read_series(y: Any, times: Any) -> tuple[Floats, pd.Index | None]:
    """The values in order of time, and their times if `times` or the index of `y` gives them."""
    if times is None and isinstance(y, float) and abs(y) <= MAX_MAGNITUDE:
        return np.array([y]), None  # The usual case of `update`.
    y = np.nan if y is pd.NA else to_pandas(y)
    values = read_floats("y", y)
    values = values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values
    if values.ndim != 1:
        raise InputError(
            f"y must be one series; got shape {values.shape}. Use one forecaster for each series."
        )
    if (is_invalid := np.abs(values) > MAX_MAGNITUDE).any():
        check_rows(~is_invalid, values, "The series", "Correct it, or replace it with NaN.")
    if times is not None:
        check_same_order(y=y, times=times)
    elif not hasattr(y, "iloc") or (times := _find_times(y.index)) is None:
        return values, None
    index = _read_times(times, len(values))
    if not index.is_monotonic_increasing:
        order = index.argsort()
        values, index = values[order], index[order]
    if not index.is_unique:
        raise InputError(
            f"Time {format_time(index[index.duplicated()][0])} is repeated. Keep one value for "
            "each time, or forecast each series separately."
        )
    return values, index


_TIME_TYPES = ("datetime64", "datetime", "date", "period")


def _find_times(index: pd.Index) -> pd.Index | None:
    """The dates in an index or in one of its levels, which may be ISO 8601 text."""
    for level in map(index.get_level_values, range(index.nlevels)):
        if level.inferred_type in _TIME_TYPES:
            return level
        if level.inferred_type == "string" and level.str.match(r"\d{4}-\d\d", na=False).all():
            with suppress(ValueError):
                return pd.to_datetime(level, format="ISO8601")
    if index.dtype.kind == "m" and not index.is_monotonic_increasing:
        raise InputError("y has an index of durations that is not sorted. Call y.sort_index().")
    return None


def _read_times(times: Any, count: int) -> pd.Index:
    times = to_pandas(times)
    index = pd.Index(times if np.ndim(times) else [times])
    if len(index) != count:
        raise InputError(
            f"y has {count} values and times has {len(index)}. Give one time for each."
        )
    if index.hasnans:
        raise InputError(
            f"The time is missing in row {index.isna().argmax()}. Fill it in or drop the row."
        )
    if isinstance(index, pd.PeriodIndex) or not count:
        return index
    if index.dtype.kind in "iuf":
        numbers = index.to_numpy(np.float64 if index.dtype.kind == "f" else np.int64)
        check_rows(np.isfinite(numbers), numbers, "The time", "Correct it or drop the row.")
        return pd.Index(numbers, name=index.name)
    if index.dtype.kind == "M" or index.inferred_type in _TIME_TYPES:
        return pd.DatetimeIndex(index)
    raise InputError(
        f"times must be dates or numbers; got {index[0]!r}. Convert text with pd.to_datetime."
    )


def fill_grid(values: Floats, positions: Ints, times: pd.Index, allowed_gap: int = 0) -> Floats:
    """Put `values` at their increasing `positions`, and NaN at the steps between."""
    step_count = int(positions[-1]) + 1
    if step_count > MAX_STEPS_PER_VALUE * len(values) + allowed_gap:
        gaps = np.diff(positions, prepend=-1)
        raise InputError(
            f"Only {len(values):,} of {step_count:,} time steps have a row: the longest gap is "
            f"{gaps.max() - 1:,} steps, before {format_time(times[gaps.argmax()])}. Correct that "
            "time, add the missing rows, or resample the series to a lower frequency."
        )
    grid = np.full(step_count, np.nan)
    grid[positions] = values
    return grid
