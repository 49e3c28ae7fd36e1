"""Numbers as text: with a unit, thousands separators, and either decimal mark."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.schema.cells import CELL_REMEDY, MINIMUM_TYPE_FRACTION, Cells, reject_rows

PLAIN_NUMBER = r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
PERCENT = "%"
BOOLEANS = {"true": "1", "false": "0"}

_CURRENCY = r"[a-z]{0,2}\$|[€£¥₹₩₽₺₪]|kr\.?|zł|kč|usd|eur|gbp|chf|jpy|cny|inr|cad|aud|[sn][eo]k|dkk"
_DECIMAL_POINT_CURRENCY = r"(us|au?|ca?|nz|hk|s)?\$|[£¥₹₩₪]|usd|gbp|jpy|cny|inr|aud"
# Only these are units without a space before them: "12b" and "4th" are categories.
_UNIT_SYMBOL = r"[kmμ]?g|lbs?|oz|[kcm]?m[23]?|ft|mi|ml|kwh?|hp|cc|mph|km/h|°[cf]?|min|ms|[kmgt]b"
# "1. White" is a numbered label, not a number with a unit.
_UNIT = re.compile(rf"{_CURRENCY}|%|(?<!\d\.) [a-z°μ][a-z./]*[23]?$|(?<=\d)({_UNIT_SYMBOL})$")
_MAGNITUDES = {"k": 3, "m|mm|mn|million": 6, "b|bn|billion": 9}
_GROUP_SEPARATORS = " '\N{RIGHT SINGLE QUOTATION MARK}"
_SAMPLE_SIZE = 1000


@dataclass(frozen=True)
class NumberFormat:
    """The notation of a column of numbers. `decimal` is None if no cell determined it."""

    unit: str = ""
    decimal: str | None = None

    @classmethod
    def infer(cls, cells: Cells) -> Self:
        is_written = cells.is_present & np.isnan(cells.numbers)
        if not is_written.any():
            return cls()
        text = pd.Series(cells.text, dtype="string")
        unit = infer_unit(text.iloc[cells.codes[is_written[cells.codes]]])
        decimal, ambiguous = infer_decimal_mark([(strip_unit(text[is_written], unit), unit)])
        if ambiguous is not None:
            cells.reject_values(text.index.isin(ambiguous.index), _AMBIGUOUS_MARK)
        if decimal is None and re.fullmatch(_DECIMAL_POINT_CURRENCY, unit):
            decimal = "."
        return cls(unit, decimal)

    def parse_column(self, column: pd.Series) -> Floats:
        if column.dtype.kind in "fiub" and self.unit != PERCENT:
            values = np.asarray(column.to_numpy(dtype=np.float64, na_value=np.nan))
            reject_rows(column, np.isinf(values), self._describe_expected())
            return values
        return self.parse_cells(Cells.from_column(column))

    def parse_cells(self, cells: Cells) -> Floats:
        values = cells.numbers.copy()
        is_written = cells.is_present & np.isnan(values)
        if is_written.any():
            bare = strip_unit(pd.Series(cells.text, dtype="string"), self.unit)
            values[is_written] = parse_numbers(bare[is_written], self.decimal or ".")
            if self.decimal is None and any("," in text for text in cells.text):
                is_ambiguous = bare.str.contains(",") & parse_numbers(bare, ",").notna()
                is_ambiguous = is_ambiguous.to_numpy(dtype=bool) & ~np.isnan(values)
                cells.reject_values(is_ambiguous, _AMBIGUOUS_MARK)
        cells.reject_values(cells.is_present & ~np.isfinite(values), self._describe_expected())
        if self.unit == PERCENT:
            lacks_sign = np.array([PERCENT not in text for text in cells.text], dtype=bool)
            cells.reject_values(lacks_sign & (np.abs(values) > 0), _MISSING_PERCENT_SIGN)
            values /= 100
        return values[cells.codes]

    def _describe_expected(self) -> str:
        unit = f" in {self.unit!r}" if self.unit else ""
        decimal = " with a decimal comma" if self.decimal == "," else ""
        return f"where a finite number{unit}{decimal} is expected. {CELL_REMEDY}"


_AMBIGUOUS_MARK = (
    "whose mark may be a decimal mark or a thousands separator. Convert the column to numbers, "
    "for example with the `decimal` and `thousands` options of pd.read_csv"
)
_MISSING_PERCENT_SIGN = (
    "without the percent sign of the training rows, where 12% is read as 0.12. "
    "Write all values of the column in one notation"
)


def is_currency(unit: str) -> bool:
    return bool(re.fullmatch(_CURRENCY, unit))


def infer_unit(text: pd.Series) -> str:
    """The most frequent currency or percent sign, or a suffix of nearly every number; or ""."""
    sample = text.iloc[:: len(text) // _SAMPLE_SIZE + 1].tolist()
    units = [match[0].strip() for cell in sample if (match := _UNIT.search(cell.lower()))]
    if not units:
        return ""
    singular = [unit.removesuffix("s") if len(unit) > 2 else unit for unit in units]
    unit: str = max(dict.fromkeys(singular), key=singular.count)
    is_frequent = singular.count(unit) >= MINIMUM_TYPE_FRACTION * len(sample)
    return unit if is_frequent or is_currency(unit) or unit == PERCENT else ""


def strip_unit(text: pd.Series, unit: str) -> pd.Series:
    if not unit:
        return text
    # A currency or a percent sign may precede the number. "ms" and "mm" are not plurals of "m".
    suffix = r"\s*" if is_currency(unit) or unit == PERCENT else "s?$" if len(unit) > 1 else "$"
    bare = text.str.lower().str.replace(rf"\s*{re.escape(unit)}{suffix}", "", regex=True)
    if is_currency(unit) and bare.str.contains(r"\d ?[kmb]").any():
        for abbreviation, exponent in _MAGNITUDES.items():
            pattern = rf"(\d) ?(?:{abbreviation})(\)?)$"
            bare = bare.str.replace(pattern, rf"\1e{exponent}\2", regex=True)
    # An accounting format shows zero as a currency sign and a dash.
    return bare.mask(bare.eq("-") & text.ne("-"), "0")


def parse_numbers(column: pd.Series, decimal: str) -> pd.Series:
    """Finite floats, with NaN for each cell that is not a number under this decimal mark."""
    if column.dtype.kind != "f":
        if decimal != "." or not column.str.fullmatch(PLAIN_NUMBER).all():
            column = _convert_to_plain(column, decimal)
        column = column.astype("Float64").astype("float64")
    return column.where(np.isfinite(column))


def parse_with_each_mark(text: pd.Series) -> tuple[pd.Series, pd.Series]:
    """The numbers without their unit: under a decimal point, and under a decimal comma."""
    bare = strip_unit(text, infer_unit(text))
    return parse_numbers(bare, "."), parse_numbers(bare, ",")


def infer_decimal_mark(
    columns: Iterable[tuple[pd.Series, str]],
    default: str | None = None,
    *,
    may_group_by_points: bool = False,
) -> tuple[str | None, pd.Series | None]:
    """The decimal mark of (text without unit, unit) pairs, or else the ambiguous cells.

    A cell that parses under only one mark votes for it; 1,234 parses under both and then takes
    `default`. 1.234 is ambiguous only if `may_group_by_points`, or if its column suggests groups.
    """
    votes, ambiguous, is_conventional = {".": 0, ",": 0}, None, True
    for column, unit in columns:
        marked = column[column.str.contains("[.,]")]
        if marked.empty:
            continue
        # Cells such as 1,234 cannot vote, so they must not fill the sample.
        is_neutral = marked.str.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
        marked = pd.concat([marked[~is_neutral][:_SAMPLE_SIZE], marked[is_neutral][:_SAMPLE_SIZE]])
        point, comma = (parse_numbers(marked, mark).notna() for mark in ".,")
        votes["."] += (point & ~comma).sum()
        votes[","] += (comma & ~point).sum()
        if any(votes.values()):
            continue
        # No format with a fixed or a minimal number of decimals writes 1.230 beside 938.
        is_grouped = marked.str.endswith("0").any() and column.str.fullmatch(r"\d+").any()
        is_grouped |= may_group_by_points or is_currency(unit)
        has_comma = marked.str.contains(",")
        if len(candidates := marked[point & comma & (has_comma | is_grouped)]):
            ambiguous = candidates
            is_conventional &= bool(has_comma.all() and re.fullmatch(_DECIMAL_POINT_CURRENCY, unit))
    if any(votes.values()):
        return max(votes, key=votes.__getitem__), None
    if ambiguous is None:
        return None, None
    return (default or ".", None) if default or is_conventional else (None, ambiguous)


def _convert_to_plain(text: pd.Series, decimal: str) -> pd.Series:
    text = text.str.lower().replace(BOOLEANS).str.replace("\N{MINUS SIGN}", "-")
    for negative in (r"^\((.+)\)$", r"^(.+)-$"):
        text = text.str.replace(negative, r"-\1", regex=True)
    group, mark = f"[{_GROUP_SEPARATORS}{',' if decimal == '.' else '.'}]", re.escape(decimal)
    # Indian notation has groups of two digits before the last group.
    integer = rf"(\d+|[1-9]\d{{0,2}}({group}\d{{2,3}})*{group}\d{{3}})"
    pattern = rf"[-+]?({integer}({mark}\d*)?|{mark}\d+)(e[-+]?\d+)?"
    # In Python's engine, \d also matches the digits of other scripts.
    is_valid = text.str.fullmatch(pattern.replace(r"\d", "[0-9]"))
    return text.where(is_valid).str.replace(group, "", regex=True).str.replace(decimal, ".")
