"""Whether the rows of a table form a time series, as opposed to being independent and sorted."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from conformal.arrays import Floats
from conformal.frames import to_pandas
from conformal.metrics import read_floats

MIN_ROW_COUNT, MAX_ROW_COUNT, MAX_COLUMN_COUNT = 30, 5000, 200
DISTANT_LAGS = range(3, 9)
MIN_Z_SCORE, MIN_STRENGTH = 4.0, 0.2
SORTED_FRACTION = 0.7


@dataclass(frozen=True)
class SerialDependence:
    strength: float
    """1 minus the mean squared difference of adjacent residuals over that of rows 3 to 8 apart."""
    time_column: Any
    """The date column in whose order the rows are dependent, or None for their own order."""


def find_serial_dependence(X: Any, y: Any) -> SerialDependence | None:
    """Evidence that adjacent rows are more alike than their features explain, or None.

    Sorting independent rows adds a smooth trend to the residuals. That makes rows a few positions
    apart as alike as adjacent ones, so the statistic compares the two. The order of the rows is
    not tested if the target or a measured feature is sorted.
    """
    frame = pd.DataFrame(to_pandas(X)).reset_index(drop=True).infer_objects()
    target = read_floats("y", y)
    if len(target) < MIN_ROW_COUNT:
        return None
    dates = frame.select_dtypes(["datetime", "datetimetz"])
    features = frame.drop(columns=dates.columns).iloc[:, :MAX_COLUMN_COUNT]
    orders = {
        name: column.dropna().sort_values(kind="stable").index.to_numpy()
        for name, column in dates.items()
        if column.nunique() > max(0.9 * len(column), MIN_ROW_COUNT)
    }
    if not _is_sorted_by_value(features, target):
        orders[None] = np.arange(len(target))
    for name, order in orders.items():
        rows = order[-MAX_ROW_COUNT:]
        strength = _compute_strength(_compute_residuals(features.iloc[rows], target[rows]))
        # For independent rows, the sample autocorrelations are uncorrelated, with variance 1 / n.
        standard_error = np.sqrt((1 + 1 / len(DISTANT_LAGS)) / len(rows))
        if strength > max(MIN_Z_SCORE * standard_error, MIN_STRENGTH):
            return SerialDependence(strength, name)
    return None


def _is_sorted_by_value(features: pd.DataFrame, target: Floats) -> bool:
    """Whether a column mostly moves one way, as a sort key does. A counter of steps is exempt."""
    numbers = features.select_dtypes("number").to_numpy(np.float64, na_value=np.nan)
    for index, column in enumerate([target, *numbers.T]):
        changes = np.diff(column[np.isfinite(column)])
        steps = changes[changes != 0]
        if not len(steps) or max(np.mean(steps > 0), np.mean(steps < 0)) < SORTED_FRACTION:
            continue
        is_counter = np.isclose(changes, np.median(steps), rtol=0.1, atol=0).mean() > 0.7
        # With few changes it labels blocks, whose means the residuals exclude.
        if index == 0 or (not is_counter and len(steps) > len(changes) / 10):
            return True
    return False


def _compute_residuals(features: pd.DataFrame, target: Floats) -> Floats:
    """Of a linear fit, less the mean of each category. A flexible model would interpolate time."""
    numbers = features.select_dtypes("number").astype(float)
    numbers = numbers.where(np.isfinite(numbers))
    design = ((numbers - numbers.mean()) / numbers.std()).fillna(0).to_numpy(np.float64)
    centred = target - target.mean()
    residuals = centred - design @ np.linalg.lstsq(design, centred)[0]
    for name, column in features.items():
        codes, labels = pd.factorize(column, use_na_sentinel=False)
        if len(labels) <= len(target) / (10 if name in numbers else 2):
            residuals -= (np.bincount(codes, residuals) / np.bincount(codes))[codes]
    # The rounding errors of an exact fit are no evidence.
    return np.asarray(np.where(np.abs(residuals) > 1e-9 * centred.std(), residuals, 0))


def _compute_strength(residuals: Floats) -> float:
    ranks = rankdata(residuals)
    adjacent, *distant = (np.mean((ranks[lag:] - ranks[:-lag]) ** 2) for lag in (1, *DISTANT_LAGS))
    return float(1 - adjacent / np.mean(distant)) if np.mean(distant) else 0.0
