"""The distinct values of a column as text, so that a repeated value is parsed once."""

import datetime
import math
import re
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from numbers import Real
from typing import Any, Self
from unicodedata import normalize

import numpy as np
import pandas as pd

from conformal.arrays import Bools, Floats, Ints
from conformal.errors import InputError

MISSING_MARKS = (
    *("", "?", "??", "-", "--", "---", ".", "\N{EN DASH}", "\N{EM DASH}", "\\n"),
    *("na", "n/a", "n.a.", "n.a", "#n/a", "#na", "<na>", "nan", "nat", "null", "none", "missing"),
    *("#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"),
)
"""The spellings of a missing number or date, in lower case."""
MINIMUM_TYPE_FRACTION = 0.9
"""If this fraction of a column has one type, its other cells are errors, not categories."""
CELL_REMEDY = "Fix the cell, empty it, or leave the column out"

_MISSING_MARK_SET = frozenset(MISSING_MARKS)
_INTEGER_AS_FLOAT = re.compile(r"-?\d+\.0")


@dataclass(frozen=True)
class Cells:
    """A column of N rows, factorized into D values."""

    column: pd.Series
    codes: Ints
    """[N]: the index of each row's value."""
    text: list[str]
    """[D]: trimmed and NFKC-normalized; empty for None and NaN."""
    numbers: Floats
    """[D]: the values that are stored as numbers, and NaN for the others."""

    @classmethod
    def from_column(cls, column: pd.Series) -> Self:
        codes, values = _factorize_column(column)
        if all(type(value) is str for value in values):
            numbers = np.full(len(values), np.nan)
        else:
            values = [_simplify_value(value) for value in values]
            numbers = np.array([_convert_to_float(value) for value in values])
        return cls(column, codes, [normalize("NFKC", str(v)).strip() for v in values], numbers)

    @cached_property
    def is_present(self) -> Bools:
        """[D]: False for the missing marks."""
        return np.array([text.lower() not in _MISSING_MARK_SET for text in self.text], dtype=bool)

    def get_labels(self) -> list[str]:
        """[D]: one spelling per category, since pandas stores 1 as 1.0 beside a missing value."""
        return [
            text[:-2] if text.endswith(".0") and _INTEGER_AS_FLOAT.fullmatch(text) else text
            for text in self.text
        ]

    def reject_values(self, is_invalid: Bools, problem: str) -> None:
        """Raise InputError for the first row whose value is marked in `is_invalid` [D]."""
        if is_invalid.any():
            reject_rows(self.column, is_invalid[self.codes], problem)


def reject_rows(column: pd.Series, is_invalid: Bools, problem: str) -> None:
    """Raise InputError for the first row that is marked in `is_invalid` [N]."""
    if is_invalid.any():
        row, count = int(is_invalid.argmax()), int(is_invalid.sum())
        others = f" This applies to {count:,} of its {len(column):,} cells." if count > 1 else ""
        raise InputError(
            f"Column {column.name!r} holds {str(column.iloc[row])!r} in row {column.index[row]}, "
            f"{problem}.{others}"
        )


def convert_arrow_dictionary(column: pd.Series) -> pd.Series:
    """An Arrow dictionary as a Categorical: pandas cannot factorize one with unsigned indices."""
    if not hasattr(getattr(column.dtype, "pyarrow_dtype", None), "ordered"):
        return column
    return column.array.__arrow_array__().to_pandas().set_axis(column.index).rename(column.name)


def _factorize_column(column: pd.Series) -> tuple[Ints, list[Any]]:
    # Hashing would merge True with 1, and make a row's text depend on the rows before it.
    if column.dtype != object or not pd.api.types.infer_dtype(column).startswith("mixed"):
        try:
            codes, distinct = convert_arrow_dictionary(column).array.factorize()
        except (TypeError, NotImplementedError):
            pass  # Lists and other nested values cannot be hashed.
        else:
            values = distinct.tolist()
            if (codes < 0).any():
                return np.where(codes < 0, len(values), codes), [*values, ""]
            return codes, values
    return np.arange(len(column)), column.tolist()


def _simplify_value(value: Any) -> Any:
    """An equivalent value that is a number, or whose `str` the parsers accept."""
    if isinstance(value, pd.Interval):
        if math.inf in (value.right, value.left) or value.left == -math.inf:
            return value.right if value.left == -math.inf else value.left
        return value.mid
    if isinstance(value, pd.Period):
        return value.start_time
    if isinstance(value, datetime.timedelta | np.timedelta64):
        value = pd.Timedelta(value)
    return "" if pd.isna(value) is True else value


def _convert_to_float(value: Any) -> float:
    return float(value) if isinstance(value, float | Decimal | np.bool_ | Real) else math.nan
