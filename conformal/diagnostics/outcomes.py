"""Targets and intervals, validated and reduced to one outcome for each row."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from conformal import metrics
from conformal.arrays import Bools, Floats
from conformal.errors import InputError
from conformal.frames import to_pandas


@dataclass(frozen=True)
class Outcomes:
    is_covered: Bools  # [N]
    widths: Floats  # [N]
    lower: Floats  # [N]


def read_outcomes(y: Any, intervals: Any, **paired: Any) -> Outcomes:
    """`paired` holds the caller's other row-wise arguments, whose index order is checked too."""
    lower, upper = _read_endpoints(intervals)
    metrics.check_pairwise_order(y=y, lower=lower, upper=upper, **paired)
    is_covered = metrics.covered(y, lower, upper)
    if is_covered.ndim != 1 or not len(is_covered):
        raise InputError(
            f"y and the endpoints have shape {is_covered.shape}. Pass one-dimensional columns "
            "with at least one row."
        )
    return Outcomes(is_covered, metrics.widths(lower, upper), metrics.read_floats("lower", lower))


def check_row_count(name: str, row_count: int, outcomes: Outcomes) -> None:
    if row_count != len(outcomes.is_covered):
        raise InputError(
            f"{name} has {row_count} rows, but y has {len(outcomes.is_covered)}. "
            "Pass the same rows in both."
        )


def _read_endpoints(intervals: Any) -> tuple[Any, Any]:
    table = to_pandas(intervals)
    if isinstance(table, pd.DataFrame):
        if not {"lower", "upper"} <= set(table.columns):
            raise InputError(
                f"intervals has the columns {list(table.columns)}. Name two of them 'lower' and "
                "'upper', or pass a tuple (lower, upper)."
            )
        if table is intervals:
            return table["lower"], table["upper"]
        # Other libraries have no index, so the one from the conversion must not be compared.
        return table["lower"].to_numpy(), table["upper"].to_numpy()
    if isinstance(intervals, tuple) and len(intervals) == 2:
        return intervals[0], intervals[1]
    if isinstance(intervals, np.ndarray) and intervals.shape[1:] == (2,):
        return intervals[:, 0], intervals[:, 1]
    if not isinstance(intervals, str) and hasattr(intervals, "lower"):
        if isinstance(index := getattr(intervals, "index", None), pd.Index):
            return pd.Series(intervals.lower, index), pd.Series(intervals.upper, index)
        return intervals.lower, intervals.upper
    raise InputError(
        "intervals must be the result of predict_interval, a tuple (lower, upper), an [N, 2] array "
        f"or a DataFrame with columns 'lower' and 'upper'; got {type(intervals).__name__}."
    )
