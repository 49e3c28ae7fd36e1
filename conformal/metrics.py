"""Metrics of intervals. Endpoints may be infinite; `lower > upper` is an empty interval.

Arguments are arrays or Series of any library, paired by position. pandas Series whose indexes
hold the same labels in different orders are refused.
"""

from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from conformal.arrays import Bools, Floats
from conformal.errors import InputError
from conformal.frames import to_pandas
from conformal.validation import check_finite_targets, check_fraction, check_rows, check_same_order


def read_floats(name: str, column: Any) -> Floats:
    """An array or a Series of any library as floats, with NaN for missing values."""
    column = to_pandas(column)
    try:
        values = np.asarray(column)
        if values.dtype.kind in "mMc":
            raise TypeError(f"its dtype is {values.dtype}")
        if values.dtype.kind == "O" and hasattr(column, "iloc"):
            values = column.to_numpy(na_value=np.nan)
        return np.atleast_1d(np.asarray(values, dtype=np.float64))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must hold real numbers: {error}. Convert it.") from error


def check_pairwise_order(**columns: Any) -> None:
    """`check_same_order` for every pair, since the first column may have unrelated labels."""
    for pair in combinations(columns.items(), 2):
        check_same_order(**dict(pair))


def _read_columns(**columns: ArrayLike) -> list[Floats]:
    """Validated arrays, in the order given: optionally `y`, then `lower` and `upper`."""
    check_pairwise_order(**columns)
    arrays = {name: read_floats(name, column) for name, column in columns.items()}
    # A column against a row would silently broadcast to every pair.
    if len({array.shape for array in arrays.values()}) > 1:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise InputError(f"Targets and interval endpoints must have one shape; got {shapes}.")
    for name in ("lower", "upper"):
        check_rows(~np.isnan(arrays[name]), arrays[name], f"The {name} endpoint", "Drop the row.")
    if "y" in arrays:
        check_finite_targets(arrays["y"])
    return list(arrays.values())


def covered(y: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> Bools:
    y, lower, upper = _read_columns(y=y, lower=lower, upper=upper)
    return (lower <= y) & (y <= upper)


def coverage(y: ArrayLike, lower: ArrayLike, upper: ArrayLike) -> float:
    return float(covered(y, lower, upper).mean())


def widths(lower: ArrayLike, upper: ArrayLike) -> Floats:
    lower, upper = _read_columns(lower=lower, upper=upper)
    # Equal infinite endpoints would otherwise give NaN.
    return np.asarray(np.subtract(upper, lower, out=np.zeros_like(lower), where=upper > lower))


def mean_width(lower: ArrayLike, upper: ArrayLike) -> float:
    return float(widths(lower, upper).mean())


def interval_score(y: ArrayLike, lower: ArrayLike, upper: ArrayLike, alpha: float) -> float:
    """Winkler's score: the width, plus 2 / alpha times the distance of a miss. Lower is better."""
    check_fraction("alpha", alpha)
    y, lower, upper = _read_columns(y=y, lower=lower, upper=upper)
    miss = np.maximum(lower - y, 0) + np.maximum(y - upper, 0)
    return float((widths(lower, upper) + 2 / alpha * miss).mean())
