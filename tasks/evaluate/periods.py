"""The periods over which coverage is reported."""

import numpy as np
import pandas as pd

from conformal.errors import InputError

MAXIMUM_PERIODS = 24
MINIMUM_MEAN_ROWS = 30
"""Coarser periods are chosen until they hold this many labelled rows on average."""
_FORMATS = {
    "h": "%Y-%m-%d %H:00",
    "D": "%Y-%m-%d",
    "W": "%G-W%V",
    "M": "%Y-%m",
    "Q": "%YQ%q",
    "Y": "%Y",
}


def assign_periods(times: pd.Series, is_labelled: pd.Series) -> pd.Series:
    """An ordered categorical of calendar periods for dates, or of ranges for numbers."""
    limit = int(np.clip(is_labelled.sum() // MINIMUM_MEAN_ROWS, 4, MAXIMUM_PERIODS))
    if times.dtype.kind != "M":
        return _assign_ranges(times, limit)
    times = times.dt.tz_localize(None)
    frequencies = list(_FORMATS)[bool((times.dropna() == times.dropna().dt.normalize()).all()) :]
    distinct = times[is_labelled].drop_duplicates()
    fitting = (each for each in frequencies if distinct.dt.to_period(each).nunique() <= limit)
    frequency = next(fitting, "Y")
    periods = times.dt.to_period(frequency).astype("category")
    categories, pattern = periods.cat.categories, _FORMATS[frequency]
    # Only timestamps format ISO weeks, and only periods format quarters.
    labels = (categories.start_time if frequency == "W" else categories).strftime(pattern)
    return periods.cat.rename_categories(labels)


def find_recent(times: pd.Series, is_labelled: pd.Series, day_count: float) -> pd.Series:
    """The rows dated less than `day_count` days before the latest labelled row, or after it."""
    if times.dtype.kind != "M":
        raise InputError("--last-days needs dates, but the column of --time holds numbers.")
    latest = times[is_labelled].max()
    return (
        times.notna()
        if pd.isna(latest)
        else (latest - times).dt.total_seconds() < day_count * 86400
    )


def _assign_ranges(times: pd.Series, limit: int) -> pd.Series:
    """Up to `limit` ranges with similar row counts. Equal values share a range."""
    ranks = times.rank(method="min") - 1
    bins = times if times.nunique() <= limit else ranks * limit // times.count()
    ranges = times.groupby(bins).agg(["min", "max"]).to_numpy()
    labels = [
        f"{low:.15g}" if low == high else f"{low:.15g} to {high:.15g}" for low, high in ranges
    ]
    return bins.astype("category").cat.rename_categories(labels)
