"""Whether a column of text holds numbers, dates, times, or none of them."""

import re
from collections import Counter
from typing import Literal

import numpy as np
import pandas as pd

from conformal.arrays import Bools, Ints
from conformal.schema import numerals
from conformal.schema.cells import MINIMUM_TYPE_FRACTION
from conformal.schema.dates import Timestamps
from conformal.schema.times import parse_standalone_time

type TextType = Literal["number", "date", "time", "text"]

_SAMPLE_SIZE = 1000
# Infinity counts as a number here, so that parsing reports it.
_PLAIN_NUMBER = re.compile(rf"{numerals.PLAIN_NUMBER}|[-+]?inf")
_DIGIT = re.compile(r"\d")
_FRACTION = re.compile(r"[.,]\d")
_FLAGGED_NUMBER = re.compile(
    r"([<>≤≥~≈*]=?|ca?\.|approx\.?)? ?[-+]?[\d.,]+ ?([*†‡+?!#]+|[a-z]{1,3}\.?|[(\[]\w+\.?[)\]])?",
    re.IGNORECASE,
)
_MAX_MARK_COUNT = 3
_MAX_INTEGER_LEVELS = 12


def sample_positions(count: int) -> Ints:
    """The positions that `detect_type` needs. A fixed stride could alias with periodic rows."""
    if count <= _SAMPLE_SIZE:
        return np.arange(count)
    return np.random.default_rng(0).choice(count, _SAMPLE_SIZE, replace=False)


def detect_type(sample: list[str]) -> TextType:
    """The type of at least `MINIMUM_TYPE_FRACTION` of the cells, none of which is missing."""
    if all(_PLAIN_NUMBER.fullmatch(text) or text.lower() in numerals.BOOLEANS for text in sample):
        return "number"
    minimum_count = MINIMUM_TYPE_FRACTION * len(sample)
    if not any(map(_DIGIT.search, sample)):
        boolean_count = sum(text.lower() in numerals.BOOLEANS for text in sample)
        return "number" if boolean_count >= minimum_count else "text"
    # Dates win a tie: 10.03.04 is also a valid time, while 18.00.00 is not a valid date.
    date_count = int(Timestamps.scan(sample).find_dates().sum())
    time_count = sum(parse_standalone_time(text) is not None for text in sample)
    if max(date_count, time_count) >= minimum_count:
        return "date" if date_count >= time_count else "time"
    point, comma = numerals.parse_with_each_mark(pd.Series(sample, dtype="string"))
    is_number = (point.notna() | comma.notna()).to_numpy()
    if is_number.sum() >= minimum_count or _has_flagged_numbers(sample, is_number):
        return "number"
    return "text"


def _has_flagged_numbers(sample: list[str], is_number: Bools) -> bool:
    """Measurements beside cells such as "<0.5", "12.5*" or "ND", which parsing then reports.

    A few integers beside a label such as "5+" are categories.
    """
    numbers = {text for text, flag in zip(sample, is_number, strict=True) if flag}
    has_fractions = len(numbers) > _MAX_MARK_COUNT and any(map(_FRACTION.search, numbers))
    if len(numbers) <= _MAX_INTEGER_LEVELS and not has_fractions:
        return False
    others = [text for text in sample if text not in numbers]
    words = Counter(text for text in others if not _FLAGGED_NUMBER.fullmatch(text))
    mark_count = sum(count for _, count in words.most_common(_MAX_MARK_COUNT))
    return words.total() - mark_count <= (1 - MINIMUM_TYPE_FRACTION) * len(sample)
