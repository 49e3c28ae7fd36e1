"""Read delimited or whitespace-separated text in blocks of rows."""

import bz2
import codecs
import csv
import gzip
import io
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from compression import zstd
from dataclasses import dataclass, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from conformal.errors import InputError
from conformal.schema.detection import detect_type
from tasks.spreadsheets.cells import TEXT, Dialect, Sheet, name_columns, name_key
from tasks.spreadsheets.footers import NOTE
from tasks.spreadsheets.header import COMMENT, SAMPLE_ROWS, Layout, find_layout

BLOCK_CHARACTERS = 1_000_000
SAMPLE_BYTES = 4_000_000
ENCODINGS = ["utf_8", "utf_16", "cp1252"]

_OPENERS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": zstd.open,
}
# On a tie the earlier one wins: a comma may be a decimal mark, and a space part of a name.
_SEPARATORS = "\t;|, "
_SPACED_NUMBERS = re.compile(r"(?!-?\d{1,3}( \d{3})+([.,]\d+)?$)[-+.,\deE?]+( +[-+.,\deE?]+)+")
_QUOTED = re.compile(r'(?<! )"[^"]*"')
_DIRECTIVE = re.compile(r'"?sep=."?\s*$|```')
_SAMPLE_CHARACTERS = 200_000

type Row = tuple[int, list[str]]


@dataclass(frozen=True)
class _Tokenizer:
    separator: str
    skips_padding: bool

    @classmethod
    def create(cls, separator: str, sample: list[str]) -> _Tokenizer:
        """Padding is kept, unless it would hide the quote that opens a cell."""
        hides_quote = f'{separator} "' in _QUOTED.sub("", "".join(sample))
        return cls(separator, separator == " " or hides_quote)

    def split_rows(self, lines: Iterable[str], *, strict: bool = False) -> Iterator[Row]:
        """Each row with the number of its last line, from 1. An empty row has no cells."""
        lines = ("" if _DIRECTIVE.match(line) else line for line in lines)
        if self.separator == " ":
            lines = (line.replace("\t", " ").strip() for line in lines)
        # Tab-separated files seldom quote, and so may hold a stray quote.
        strict = strict and self.separator != "\t"
        reader = csv.reader(
            lines, delimiter=self.separator, skipinitialspace=self.skips_padding, strict=strict
        )
        return ((reader.line_num, row if "".join(row).strip() else []) for row in reader)

    def split_regular_lines(self, lines: list[str], names: list[str]) -> pa.Table | None:
        """A faster `split_rows`, or None unless each line is one full, non-empty row."""
        text, mark = "".join(lines), f"\\x{ord(self.separator):02x}"
        if self.skips_padding or len(names) < 2 or max(map(len, lines)) > csv.field_size_limit():
            return None
        array = pa.array(lines, pa.large_string())
        if pc.any(pc.match_substring_regex(array, rf'^[{mark}"\s\pZ]*$')).as_py():
            return None
        cell = rf'("([^"]|"")*"|[^"{mark}]*)'
        row = rf"^{cell}({mark}{cell})*[\r\n]*$"
        if '"' in text and not pc.all(pc.match_substring_regex(array, row)).as_py():
            return None
        data = text.encode()
        try:
            return pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(column_names=names, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(delimiter=self.separator),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
        except pa.ArrowInvalid:
            return None


def iter_text_blocks(path: Path, dialect: Dialect, known: Mapping[str, bool]) -> Iterator[Sheet]:
    try:
        encoding = dialect.encoding and codecs.lookup(dialect.encoding).name
    except LookupError:
        raise InputError(
            f"Unknown --encoding {dialect.encoding!r}. Use a name such as cp1252 or utf-16."
        ) from None
    try:
        with io.BufferedReader(
            _OPENERS.get(path.suffix.lower(), open)(path, "rb"), SAMPLE_BYTES
        ) as raw:
            if (sample := raw.peek()).startswith(b"PK\x03\x04"):
                raise InputError(
                    f"{path} is a ZIP archive. Extract the table, or if it is a workbook, give it "
                    "its usual extension."
                )
            encoding = encoding or _select_encoding(sample)
            with io.TextIOWrapper(raw, encoding, newline="") as stream:
                for block in _iter_blocks(path, stream, dialect, known):
                    yield replace(block, encoding=encoding)
    except UnicodeError as error:
        raise InputError(
            f"{path} is not text in {encoding}. State its encoding, such as --encoding cp1252, "
            "cp1250, cp1251 or utf-16. A workbook or a Parquet file needs its usual extension."
        ) from error
    except csv.Error as error:
        cause = f"a quote that is not closed at the end of its cell ({error})"
        if "field limit" in str(error):
            cause = f"a cell of more than {csv.field_size_limit():,} characters, or an open quote"
        raise InputError(f"{path} has {cause}. Fix that cell.") from error
    except (EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError) as error:
        raise InputError(f"{path} cannot be decompressed ({error}). Copy it again.") from error


def _select_encoding(sample: bytes) -> str:
    # A partial sample ends before a line break, so that it splits no character.
    sample = sample.rpartition(b"\n")[0] if len(sample) == SAMPLE_BYTES else sample
    match = charset_normalizer.from_bytes(sample, cp_isolation=ENCODINGS, threshold=10).best()
    return match.encoding if match else ENCODINGS[0]


def _iter_blocks(
    path: Path, stream: TextIO, dialect: Dialect, known: Mapping[str, bool]
) -> Iterator[Sheet]:
    sample = [stream.readline().removeprefix("\N{BYTE ORDER MARK}")]
    sample += [*stream.readlines(_SAMPLE_CHARACTERS), *islice(stream, 4)]
    if number := next((n for n, line in enumerate(sample, 1) if "\0" in line), 0):
        raise InputError(
            f"{path} is not text: line {number} holds a NUL character. Remove it, or pass "
            "--encoding utf-16-le if that is the file's encoding."
        )
    tokenizer = _detect_tokenizer(sample, known)
    row_limit = SAMPLE_ROWS + sum(line.startswith("#") for line in sample)
    top = islice((row for row in tokenizer.split_rows(sample) if row[1]), row_limit)
    layout = find_layout(path, dict(top), dialect, known)
    names = name_columns(path, layout.header, layout.column_count)
    offset, skipped = layout.preamble_end, layout.skipped_rows
    lines = sample[offset:] + stream.readlines(BLOCK_CHARACTERS)
    while lines:
        index: Any = pd.RangeIndex(offset + 1, offset + 1 + len(lines))
        if (table := tokenizer.split_regular_lines(lines, names)) is not None:
            offset += len(lines)
        else:
            rows = {}
            for number, row in tokenizer.split_rows(chain(lines, stream), strict=True):
                rows[offset + number] = row
                # Ending on a full row keeps the notes under a table in one block.
                if number >= len(lines) and len(row) == len(names):
                    break
            offset += number
            body = _select_full_rows(path, rows, layout)
            index = list(body)
            skipped = skipped + [line for line, row in rows.items() if row and line not in body]
            columns = list(zip(*body.values(), strict=True)) or [()] * len(names)
            table = pa.table([pa.array(column, pa.large_string()) for column in columns], names)
        cells = table.to_pandas(types_mapper=lambda _: TEXT).set_axis(index)
        yield Sheet(path, cells, layout.header, tokenizer.separator, skipped)
        lines, skipped = stream.readlines(BLOCK_CHARACTERS), []


def _select_full_rows(
    path: Path, rows: dict[int, list[str]], layout: Layout
) -> dict[int, list[str]]:
    """Rows of another length are errors, apart from comments, and notes under the last row."""
    count = layout.column_count
    named = [index + 1 for index, name in enumerate(layout.header or "x" * count) if name]
    minimum_count, body, irregular = max(named, default=1), {}, []
    for number, row in rows.items():
        if len(row) == count:
            body[number] = row
        elif len(row) >= minimum_count and not "".join(row[count:]).strip():
            body[number] = (row + [""] * count)[:count]
        elif row and not COMMENT.match(row[0]):
            irregular.append(number)
    last_number = max(body, default=0)
    for number in irregular:
        row = rows[number]
        is_note = NOTE.match(row[0]) or (len(row) == 1 and re.search(r"[^\W\d]{3}", row[0]))
        if number < last_number or not is_note:
            raise InputError(
                f"Row {number} of {path} has {len(row)} cells where {count} are expected. "
                "Fix the row, and put quotes around any cell that holds the separator."
            )
    return body


def _detect_tokenizer(sample: list[str], known: Mapping[str, bool]) -> _Tokenizer:
    lines = [line for line in sample if line.strip()]
    lines = ([line for line in lines if line[0] != "#"] or lines)[:SAMPLE_ROWS]
    tokenizers = [_Tokenizer.create(separator, sample) for separator in _SEPARATORS]
    best = max(tokenizers, key=lambda tokenizer: _score_regularity(tokenizer, lines))
    if best.separator == " ":
        # The cells of a single column may hold spaces.
        cells = [line.strip() for line in lines]
        if name_key(cells[0]) in known or detect_type(cells[1:]) in ("date", "time"):
            return _Tokenizer.create(",", sample)
    return best


def _score_regularity(tokenizer: _Tokenizer, lines: list[str]) -> float:
    """The fraction of rows that have the most frequent number of cells."""
    try:
        counts = Counter(_count_cells(row) for _, row in tokenizer.split_rows(lines) if row)
    except csv.Error:
        return 0.0
    fraction = max((n for size, n in counts.items() if size > 1), default=0) / (counts.total() or 1)
    if tokenizer.separator == " ":
        # Titles and free text are full of spaces, so any other separator takes precedence.
        return 0.45 if fraction > 0.8 else fraction / 3
    # A file with one column has no separator, and the comma is then harmless.
    return fraction if fraction >= 0.2 else 0.2 * (tokenizer.separator == ",")


def _count_cells(row: list[str]) -> int:
    """1 if the cells are themselves rows of numbers, which shows that spaces are the separator."""
    unsplit_count = sum(bool(_SPACED_NUMBERS.fullmatch(cell.strip())) for cell in row)
    is_all_numbers = unsplit_count and _SPACED_NUMBERS.fullmatch(",".join(row).strip())
    return 1 if is_all_numbers or 2 * unsplit_count >= len(row) else len(row)
