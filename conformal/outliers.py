"""Values so far from all others that they are almost certainly mistakes, such as -9999."""

import numpy as np

from conformal.arrays import Bools, Floats

OUTLIER_DISTANCE = 20
"""An outlier lies this many times the range of the other values outside that range."""
MINIMUM_ROWS = 10


def compute_core_range(values: Floats) -> Floats:
    """values [N, ...] -> [2, ...]: the range without the most extreme 2% on each side."""
    ordered, count = np.sort(values, axis=0), (~np.isnan(values)).sum(axis=0, keepdims=True)
    trimmed = np.where(count < MINIMUM_ROWS, 0, np.maximum(count // 50, 1))
    # Up to 10% on each side are trimmed, if a gap of OUTLIER_DISTANCE ranges sets them apart.
    limit = count // 10
    depths = np.arange(limit.max(initial=0) + 1).reshape(-1, *[1] * (values.ndim - 1))
    depths = np.minimum(depths, limit)
    low, high = (np.take_along_axis(ordered, i, axis=0) for i in (depths, count - 1 - depths))
    sides = []
    for tail, opposite in ((low, high[-1]), (high, low[-1])):
        span, gaps = np.abs(tail[1:] - opposite), np.abs(np.diff(tail, axis=0))
        is_gap = (span > 0) & (gaps > OUTLIER_DISTANCE * span)
        sides.append(np.maximum(trimmed, (depths[1:] * is_gap).max(axis=0, initial=0)))
    return np.take_along_axis(ordered, np.concatenate([sides[0], count - 1 - sides[1]]), axis=0)


def find_outliers(values: Floats, core_range: Floats) -> Bools:
    low, high = core_range
    margin = np.where(high > low, OUTLIER_DISTANCE * (high - low), np.inf)
    return np.asarray((values < low - margin) | (values > high + margin))
