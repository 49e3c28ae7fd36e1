"""Warn of numbers such as -999 that probably stand for a missing value."""

import re
import warnings
from collections import defaultdict
from pathlib import Path

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.errors import DataWarning
from conformal.validation import format_some

_MINIMUM_DISTINCT_VALUES = 6
_MINIMUM_STEP_RATIO = 10


def warn_of_sentinels(path: Path, frame: pd.DataFrame) -> None:
    """The values stay as they are, since only the user knows whether they are measurements."""
    counts_by_value: dict[str, dict[str, int]] = defaultdict(dict)
    for name, column in frame.select_dtypes("float").items():
        for value, count in _find_sentinels(column.dropna().to_numpy()):
            counts_by_value[str(value).removesuffix(".0")][name] = count
    for mark, counts in counts_by_value.items():
        warnings.warn(
            f"{path}: {mark} is far from all other values, and fills {sum(counts.values()):,} "
            f"cells of {format_some(list(counts))}. If it marks a missing value, pass "
            f"--missing={mark}.",
            DataWarning,
            stacklevel=2,
        )


def _find_sentinels(values: Floats) -> list[tuple[float, int]]:
    """The minimum or maximum, with its count, if it recurs far from the rest."""
    distinct, counts = np.unique(values, return_counts=True)
    if len(distinct) < _MINIMUM_DISTINCT_VALUES:
        return []
    sentinels = []
    for index, rest in ((0, distinct[1:]), (-1, distinct[:-1])):
        value, distance = distinct[index], abs(distinct[index] - rest[index])
        has_only_nines = re.fullmatch(r"9{2,}(\.9+|\.0)", str(abs(value)))
        if counts[index] < 2 or value == 0 or not (value.is_integer() or has_only_nines):
            continue
        # -200 among positive values, or 999, needs less distance than other numbers.
        is_conventional = value < 0 <= rest[0] or (has_only_nines and value.is_integer())
        is_isolated = distance > _MINIMUM_STEP_RATIO * np.median(np.diff(rest))
        if is_isolated and (is_conventional or distance > np.ptp(rest)):
            sentinels.append((float(value), int(counts[index])))
    return sentinels
