"""Find the totals, averages and notes under a table, or under each group of its rows.

"Total" may be a brand and "Max" a name, so a row is data unless its numbers prove otherwise.
"""

import re
import warnings
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd

from conformal.errors import DataWarning
from conformal.schema import numerals
from conformal.schema.detection import detect_type
from tasks.spreadsheets.cells import as_text, cell_text

NOTE = re.compile(r"\s*([*#†]+\s|(data )?(sources?|(foot)?notes?)\s*:)", re.I)

_SUFFIX = r":?( \(.*\)| (of|for|all) .*)?:?"
_TOTAL = r"(?i)\b(?:(?:sub)?totals?|sum)\b"
_STATISTICS = {
    "mean": "average|avg|mean",
    "median": "median",
    "min": "min(imum)?",
    "max": "max(imum)?",
    "count": "count",
    "std": r"st\.?d\.? ?(dev|ev)?\.?",
}
_MAX_FOOTER_ROWS = 50
_MINIMUM_BODY_ROWS = 10
"""Over fewer rows, a data row can equal a statistic of the others by chance."""

type Readings = list[tuple[float, pd.Series]]
"""A cell's value and the values above it, under each decimal mark that parses the cell."""


def may_have_summary_rows(cells: pd.DataFrame) -> bool:
    """A fast necessary condition for `find_summary_rows` to select a row of this block."""
    if _get_labels(cells).str.contains(_TOTAL).any():
        return True
    tail = cells.iloc[-_MAX_FOOTER_ROWS:]
    return _count_footer_candidates(tail) > 0 or _exceeds_rows_above(tail)


def find_summary_rows(path: Path, cells: pd.DataFrame) -> list[int]:
    """The row numbers of the rows that cannot be data."""
    end = len(cells) - _count_footer_candidates(cells.iloc[-_MAX_FOOTER_ROWS:])
    summaries = _find_subtotals(cells)
    body = cells.iloc[:end].drop(index=summaries, errors="ignore")
    if len(body) > _MINIMUM_BODY_ROWS and _is_unlabelled_sum(body):
        summaries, body = [*summaries, body.index[-1]], body.iloc[:-1]
    statistics, has_proof = [], False
    for number, label in _get_labels(cells.iloc[end:]).items():
        row = cells.loc[number]
        if number in summaries:
            continue
        # A label in a column of numbers or dates cannot be one of its values.
        is_misplaced = not _is_text_column(body[next(iter(_get_filled(row)))])
        if len(_get_filled(row)) == 1:
            is_detached = number - 1 not in cells.index and len(row) > 2 and " " in label
            is_prose = is_misplaced and (" " in label or re.search(_TOTAL, label))
            if NOTE.match(label) or (is_detached and number - 2 in body.index) or is_prose:
                summaries.append(number)
        elif re.search(_TOTAL, label):
            if is_misplaced or (len(body) > 2 and _is_sum(row, body)):
                summaries.append(number)
                has_proof = True
            elif any(_exceeds(each, 1) for each in _iter_numbers(row, body)):
                warnings.warn(
                    f"{path}: row {number} is labelled {label!r} but is not the sum of the rows "
                    "above, so it is read as data. If it is a total, delete it.",
                    DataWarning,
                    stacklevel=2,
                )
        elif (name := _match_statistic(label)) and (is_misplaced or _has_value(row, body, name)):
            statistics.append(number)
            digit_count = len(re.findall(r"\d", "".join(_get_filled(row).values())))
            is_improbable = name == "mean" and digit_count > 2 and len(body) >= _MINIMUM_BODY_ROWS
            has_proof |= is_misplaced or is_improbable or len(statistics) > 2
    return sorted(summaries + statistics * has_proof)


def _get_labels(cells: pd.DataFrame) -> pd.Series:
    """The first filled cell of each row."""
    labels = as_text(cells.iloc[:, 0]).str.strip()
    for index in range(1, cells.shape[1]):
        if not (is_empty := labels == "").any():
            break
        labels[is_empty] = as_text(cells.iloc[:, index][is_empty]).str.strip()
    return labels


def _get_filled(row: pd.Series) -> dict[str, str]:
    return {name: text for name, cell in row.items() if (text := cell_text(cell).strip())}


def _match_statistic(label: str) -> str | None:
    patterns = _STATISTICS.items()
    return next((n for n, p in patterns if re.fullmatch(f"({p}){_SUFFIX}", label, re.I)), None)


def _count_footer_candidates(tail: pd.DataFrame) -> int:
    """The number of trailing rows that have a summary's label, or only a word in column 1."""
    for count, label in enumerate(reversed(_get_labels(tail).tolist()[1:])):
        filled = list(_get_filled(tail.iloc[-1 - count]))
        is_alone = filled == [tail.columns[0]] and tail.shape[1] > 1
        is_note = is_alone and re.search(r"[^\W\d]{3}", label) and detect_type([label]) == "text"
        if not (is_note or re.search(_TOTAL, label) or _match_statistic(label)):
            return count
    return max(len(tail) - 1, 0)


def _is_text_column(column: pd.Series) -> bool:
    sample = [text for text in as_text(column.iloc[-200:]).str.strip() if text]
    return len(sample) < 3 or detect_type(sample) == "text"


def _find_subtotals(cells: pd.DataFrame) -> list[int]:
    """Rows such as "North total", if there are several and each sums the rows since the last."""
    labels = _get_labels(cells)
    indices = np.flatnonzero(labels.str.contains(_TOTAL)).tolist()
    subtotals, has_proof = [], False
    for previous, index in pairwise([-1, *indices]):
        row, group = cells.iloc[index], cells.iloc[previous + 1 : index]
        if group.empty:
            continue
        if not any(_equals(each, "sum") for each in _iter_numbers(row, group)):
            return []
        subtotals.append(cells.index[index])
        has_proof = has_proof or _is_sum(row, group)
    return subtotals if has_proof and len(subtotals) > 1 else []


def _is_sum(row: pd.Series, body: pd.DataFrame) -> bool:
    """A sum that is also one of its terms, such as 0, is no evidence."""
    return any(
        _equals(each, "sum") and not any((column == cell).any() for cell, column in each)
        for each in _iter_numbers(row, body)
    )


def _is_unlabelled_sum(cells: pd.DataFrame) -> bool:
    """Whether every number in the last row is the sum of its column, and far above the rest."""
    if not _exceeds_rows_above(cells.iloc[-_MAX_FOOTER_ROWS:]):
        return False
    numbers = _iter_numbers(cells.iloc[-1], cells.iloc[:-1])
    return all(_equals(each, "sum") and _exceeds(each, 4) for each in numbers)


def _exceeds_rows_above(tail: pd.DataFrame) -> bool:
    results = (_exceeds(each, 4) for each in _iter_numbers(tail.iloc[-1], tail.iloc[:-1]))
    return next(results, False) and all(results)


def _has_value(row: pd.Series, body: pd.DataFrame, statistic: str) -> bool:
    results = [_equals(each, statistic, 0.02) for each in _iter_numbers(row, body)]
    return bool(results) and all(results)


def _equals(readings: Readings, statistic: str, tolerance: float = 1e-3) -> bool:
    return any(np.isclose(cell, column.agg(statistic), tolerance, 0) for cell, column in readings)


def _exceeds(readings: Readings, factor: float) -> bool:
    return any(abs(cell) > factor * column.abs().max() for cell, column in readings)


def _iter_numbers(row: pd.Series, body: pd.DataFrame) -> Iterator[Readings]:
    for name, text in _get_filled(row).items():
        if re.search(r"\d", text):
            column = as_text(body[name]).str.strip()
            column = pd.concat([column, pd.Series([text], dtype=column.dtype)], ignore_index=True)
            parsed = numerals.parse_with_each_mark(column)
            if readings := [(c.iloc[-1], c.iloc[:-1]) for c in parsed if pd.notna(c.iloc[-1])]:
                yield readings
