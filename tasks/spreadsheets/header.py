"""Locate a table's header and its first data row, below any titles, comments and units."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unicodedata import normalize

from conformal.errors import InputError
from conformal.schema import MISSING_MARKS
from tasks.spreadsheets.cells import Dialect, cell_text, check_size, name_key

SAMPLE_ROWS = 200
COMMENT = re.compile(r"\s*#+(\s|$|[-=!*])")

_NUMERAL = re.compile(r"\W*\d[\d\s.,'\N{RIGHT SINGLE QUOTATION MARK}]*(e[-+]?\d+)?\W*", re.I)
_YEAR = re.compile(r"(19|20)\d\d")
_NO_UNIT = re.compile(r"[-:=\N{EN DASH}\N{EM DASH}]*|[(\[][-\N{EN DASH}]?[)\]]")
_UNIT_LABEL = re.compile(r"[(\[].*[)\]]|units?:?|text|string|date|[dmy]+([-./][dmy]+)+", re.I)


@dataclass(frozen=True)
class Layout:
    header: list[str] | None
    column_count: int
    preamble_end: int
    """The number of the last row above the data, or 0."""
    skipped_rows: list[int]


def find_layout(
    path: Path, rows: Mapping[int, Sequence[Any]], dialect: Dialect, known: Mapping[str, bool]
) -> Layout:
    """`rows` maps the numbers of the first non-empty rows to their cells.

    `known` maps the `name_key` of each expected column to whether it is known to hold text.
    """
    if not rows:
        raise InputError(f"{path} is empty. Export the table again.")
    check_size(path, 0, max(map(len, rows.values())))
    numbers, written = list(rows), [list(map(cell_text, row)) for row in rows.values()]
    marks = {*MISSING_MARKS, *map(str.lower, dialect.missing)}
    top = [[normalize("NFKC", cell).strip() for cell in row] for row in written]
    first = _count_comments(top, known)
    header_index, start = _find_header(top[first:], dialect.header, known, marks)
    header_index, start = None if header_index is None else header_index + first, start + first
    column_count = Counter(map(len, top[start:] or top)).most_common(1)[0][0]
    if first and dialect.header is not False:
        # The last comment may name the columns, as NumPy's savetxt writes them.
        names = written[first - 1]
        names = names[1:] if len(names) > column_count and not names[0].strip("#") else names
        is_known = not set(map(name_key, names)).isdisjoint(known)
        has_other = header_index is not None and not (dialect.header or is_known)
        has_other |= not set(map(name_key, top[header_index or first])).isdisjoint(known)
        if len(names) == column_count > 1 and all(names[1:]) and not has_other:
            header_index, start, written[first - 1] = first - 1, first, names
    header = None if header_index is None else written[header_index]
    return Layout(
        header,
        column_count if header is None else len(header),
        numbers[start - 1] if start else 0,
        [numbers[index] for index in range(start) if index != header_index],
    )


def _count_comments(top: list[list[str]], known: Mapping[str, bool]) -> int:
    """The number of leading comment rows. `#id` may also start a header, and `#1` a data row."""
    count = 0
    for index, row in enumerate(top):
        if COMMENT.match(row[0]) or (row[0][:1] == "#" and len(row) != len(top[-1])):
            count = index + 1
            continue
        is_header = not set(map(name_key, row)).isdisjoint(known)
        if row[0][:1] != "#" or is_header or all(map(_NUMERAL.fullmatch, row[1:])):
            break
    return count if count < len(top) else 0


def _find_header(
    top: list[list[str]], has_header: bool | None, known: Mapping[str, bool], marks: set[str]
) -> tuple[int | None, int]:
    """The index of the header, or None, and the index of the first data row."""
    numbers = [{i for i, cell in enumerate(row) if _NUMERAL.fullmatch(cell)} for row in top]
    words = [
        {i for i, cell in enumerate(row) if cell.lower() not in marks} - row_numbers
        for row, row_numbers in zip(top, numbers, strict=True)
    ]
    number_counts, word_counts = (
        Counter(i for row in rows for i in row) for rows in (numbers, words)
    )
    # A title, a name and a unit may stand above even a single number.
    numeric = {i for i, count in number_counts.items() if word_counts[i] <= 3 + count / 10}
    numbers, words = ([row & numeric for row in rows] for rows in (numbers, words))
    filled = [sum(map(bool, row)) for row in top]
    median_filled = sorted(filled)[len(top) // 2]
    full = [index for index, count in enumerate(filled) if count > 0.6 * median_filled] or [0]
    first_data = next((i for i in full if numbers[i] and not words[i]), full[0] + 1)
    matches = [len(set(map(name_key, row)).intersection(known)) for row in top]
    candidates = [i for i in range(first_data) if i in full or matches[i] == filled[i]] or full[:1]
    index = max(candidates, key=lambda i: (matches[i], not numbers[i], len(set(top[i]) - {""})))
    if has_header is None:
        names = [cell for cell in top[index] if cell]
        is_range = names == list(map(str, range(max(len(names), 3))))
        # One word among numbers is an error in a data row, but years can be names.
        year_count = sum(bool(_YEAR.fullmatch(name)) for name in names)
        is_text = words[index] and len(words[index]) + 2 * year_count >= len(numbers[index])
        has_header = bool(is_text or not numeric or is_range or matches[index] > len(known) / 2)
    if not has_header:
        return None, next(i for i in range(len(top)) if i >= full[0] or numbers[i])
    # A word is a unit only in a column whose other cells are numbers.
    later_counts = Counter(i for row in words[first_data:] for i in row)
    unit_columns = {i for i in numeric if later_counts[i] <= number_counts[i] / 10}
    unit_columns -= {i for i, name in enumerate(top[index]) if known.get(name_key(name))}
    start = index + 1
    while start < len(top) - 1 and not numbers[start]:
        if not _is_units_row(top[start], top[index], words[start] & unit_columns):
            break
        start += 1
    return index, start


def _is_units_row(row: list[str], header: list[str], words: set[int]) -> bool:
    """Only dashes, or words at the indices `words` of numeric columns and no value elsewhere."""
    filled = {i for i, cell in enumerate(row) if not _NO_UNIT.fullmatch(cell)}
    if len(row) < 2 or not filled:
        return len(row) > 1
    if not words or any(row[i][0].isdigit() for i in words):
        return False
    others = [i for i in filled - words if row[i : i + 1] != header[i : i + 1]]
    return all(_UNIT_LABEL.fullmatch(row[i]) for i in others) or len({row[i] for i in words}) > 1
