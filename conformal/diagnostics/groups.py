"""Columns that identify groups of rows, where the new rows come from other groups."""

import re
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import pandas as pd

from conformal.arrays import Floats, Table
from conformal.diagnostics.tables import factorize_pair, read_frame_pair
from conformal.errors import InputError
from conformal.novelty import compute_unseen_p_value

FALSE_ALARM_RATE = 0.001
MINIMUM_GROUP_COUNT = 3

_IDENTIFIER_WORDS = {"id", "uid", "uuid", "key", "code"}
_TIME_WORDS = {
    *("year", "yr", "fy", "quarter", "month", "week", "day", "hour"),
    *("date", "time", "timestamp", "period", "season"),
}
_YEAR = r"(?:19|20)\d\d"
_MONTH = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
_TIME_VALUE = re.compile(
    rf"(?:fy ?)?{_YEAR}(?:(?:0[1-9]|1[0-2])(?:[0-3]\d)?)?"  # 2020, 202001, 20200131
    rf"|{_YEAR}[-/.]\d\d?(?:[-/.]\d\d?(?:[ t].*|/{_YEAR}.*)?)?"  # 2020-01, 2020-01-31 12:00
    rf"|\d\d?[-/.](?:\d\d?[-/.](?:\d\d)?\d\d|{_YEAR})(?: .*)?"  # 31/01/2020, 01/2020
    rf"|{_YEAR}[- ]?[qhwm]\d\d?|q[1-4][- /]?{_YEAR}"  # 2020Q1, Q1 2020
    rf"|(?:\d+[- ])?{_MONTH}(?:[-, ]+\d+)*",  # Jan, 31 January 2020
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Candidate:
    name: Hashable
    p_value: float
    unseen_fraction: float
    group_count: int
    priority: int
    """0 for text and identifier-like integers, 1 for other integers, 2 for other numbers."""


def find_group_columns(X_train: Table, X_new: Table) -> list[Hashable]:
    """The columns whose values repeat in X_train and are mostly unseen in X_new, best first.

    The unseen values must be significantly more than the Good-Turing estimate predicts. Dates and
    years are excluded. Identifiers come first, then other integers, then floats; ties go to the
    larger unseen fraction, then to the coarser grouping. Only columns of both tables are examined.
    """
    train, new = read_frame_pair(X_train, X_new)
    names = [name for name in train.columns if name in new.columns]
    if not names:
        raise InputError("X_train and X_new have no column name in common. Rename the columns.")
    candidates = [c for name in names if (c := _examine_column(name, train[name], new[name]))]
    candidates.sort(key=lambda c: (c.priority, -c.unseen_fraction, c.group_count))
    level = FALSE_ALARM_RATE / max(len(candidates), 1)
    return [c.name for c in candidates if c.unseen_fraction > 0.5 and c.p_value < level]


def _examine_column(name: Hashable, train: pd.Series, new: pd.Series) -> _Candidate | None:
    """None if the column cannot identify groups."""
    if train.dtype.kind in "Mmc":
        return None
    train_codes, new_codes, levels = factorize_pair(train, new)
    train_codes, new_codes = train_codes[train_codes >= 0], new_codes[new_codes >= 0]
    seen, counts = np.unique(train_codes, return_counts=True)
    repeated_count = counts[counts > 1].sum()
    if len(seen) < MINIMUM_GROUP_COUNT or repeated_count < len(train) / 2 or not len(new_codes):
        return None
    unseen = new_codes[np.isin(new_codes, seen, invert=True)]
    words = set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", str(name)).lower()))
    is_identifier = bool(words & _IDENTIFIER_WORDS)
    numbers = pd.to_numeric(pd.Series(levels), errors="coerce").to_numpy(float, na_value=np.nan)
    is_numeric = bool(np.isfinite(numbers).all())
    priority = _get_priority(numbers[seen]) if is_numeric and not is_identifier else 0
    if not is_identifier:
        is_time = bool(words & _TIME_WORDS) or _has_time_values(numbers if is_numeric else levels)
        # Serial identifiers advance too, but a measurement that leaves its range has drifted.
        is_advancing = not is_numeric or _is_mostly_outside(numbers[seen], numbers[unseen])
        if is_advancing and (is_time or priority == 2):
            return None
    p_value = compute_unseen_p_value(len(unseen), len(new_codes), counts)
    return _Candidate(name, p_value, len(unseen) / len(new_codes), len(seen), priority)


def _get_priority(levels: Floats) -> int:
    if (levels % 1 != 0).any():
        return 2
    is_serial = np.ptp(levels) < 2 * len(levels)
    return 0 if is_serial else 1


def _has_time_values(levels: Floats | pd.Index) -> bool:
    return all(_TIME_VALUE.fullmatch(str(level).removesuffix(".0")) for level in levels)


def _is_mostly_outside(train: Floats, new: Floats) -> bool:
    return bool(((new < train.min()) | (new > train.max())).sum() > 0.9 * len(new))
