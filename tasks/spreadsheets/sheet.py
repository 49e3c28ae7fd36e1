"""Read the table in a file of any supported format, all at once or in blocks of rows."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

import pandas as pd

from conformal.errors import InputError
from tasks.spreadsheets import cells as limits
from tasks.spreadsheets.cells import Dialect, Sheet, check_size, name_key
from tasks.spreadsheets.delimited import iter_text_blocks
from tasks.spreadsheets.footers import find_summary_rows, may_have_summary_rows
from tasks.spreadsheets.parquet import PARQUET_SUFFIXES, iter_parquet_blocks
from tasks.spreadsheets.workbooks import WORKBOOK_SUFFIXES, read_workbook

__all__ = ["Dialect", "Sheet", "iter_sheets", "name_key", "read_sheet", "split_source"]


def split_source(source: Path | str) -> tuple[Path, str | None]:
    """The path and the sheet name in `path::sheet`."""
    file, _, name = (str(source), "", "") if Path(source).exists() else str(source).partition("::")
    return Path(file), name or None


def read_sheet(
    source: Path | str,
    dialect: Dialect,
    known: Sequence[str] = (),
    text_columns: Collection[str] = (),
) -> Sheet:
    """Read `path`, or `path::sheet` of a workbook. A row of `known` names is the header.

    `text_columns` are those of them in which a word under the header is a value, not a unit.
    """
    keys = {name_key(name): name in text_columns for name in known}
    blocks, row_count = [], 0
    for block in _iter_blocks(source, dialect, keys, is_streamed=False):
        row_count += len(block.cells)
        check_size(block.path, row_count, block.cells.shape[1])
        blocks.append(block)
    if not row_count:
        raise _make_no_rows_error(source)
    sheet = replace(
        blocks[0],
        cells=pd.concat(block.cells for block in blocks),
        skipped_rows=[number for block in blocks for number in block.skipped_rows],
    )
    if not _is_parquet(sheet.path):
        sheet = _drop_rows(sheet, find_summary_rows(sheet.path, sheet.cells))
    return _trim_columns(sheet, _count_used_columns(sheet))


def iter_sheets(
    source: Path | str,
    dialect: Dialect,
    known: Sequence[str] = (),
    text_columns: Collection[str] = (),
) -> Iterator[Sheet]:
    """The rows of `read_sheet` in non-empty blocks. Only a workbook is read all at once."""
    path, _ = split_source(source)
    if path.suffix.lower() in WORKBOOK_SUFFIXES:
        yield read_sheet(source, dialect, known, text_columns)
        return
    keys = {name_key(name): name in text_columns for name in known}

    @cache
    def read_summary_rows() -> list[int]:
        """A second pass, since a total depends on all rows. Past the limit, all rows are data."""
        frames, cell_count = [], 0
        for block in _iter_blocks(source, dialect, keys, is_streamed=True):
            if (cell_count := cell_count + block.cells.size) > limits.MAX_CELLS:
                return []
            frames.append(block.cells)
        return find_summary_rows(path, pd.concat(frames))

    previous, column_count = None, 0
    for block in _iter_blocks(source, dialect, keys, is_streamed=True):
        is_text_file = block.separator is not None and path.is_file()
        if is_text_file and len(block.cells) and may_have_summary_rows(block.cells):
            block = _drop_rows(block, read_summary_rows())
        if previous is not None and block.cells.empty:
            previous = replace(previous, skipped_rows=previous.skipped_rows + block.skipped_rows)
        elif not block.cells.empty:
            if previous is not None:
                yield previous
            column_count = column_count or _count_used_columns(block)
            previous = _trim_columns(block, column_count)
    if previous is None:
        raise _make_no_rows_error(source)
    yield previous


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() in PARQUET_SUFFIXES or path.is_dir()


def _iter_blocks(
    source: Path | str, dialect: Dialect, keys: Mapping[str, bool], *, is_streamed: bool
) -> Iterator[Sheet]:
    path, sheet_name = split_source(source)
    try:
        if _is_parquet(path):
            yield from iter_parquet_blocks(path, is_streamed=is_streamed)
        elif path.suffix.lower() in WORKBOOK_SUFFIXES:
            yield read_workbook(path, sheet_name, dialect, keys)
        else:
            yield from iter_text_blocks(path, dialect, keys)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error


def _make_no_rows_error(source: Path | str) -> InputError:
    return InputError(f"{source} has no rows of data. Export the table again.")


def _drop_rows(sheet: Sheet, numbers: list[int]) -> Sheet:
    dropped = sheet.cells.index.intersection(numbers).tolist()
    cells = sheet.cells.drop(index=dropped) if dropped else sheet.cells
    return replace(sheet, cells=cells, skipped_rows=sorted(sheet.skipped_rows + dropped))


def _count_used_columns(sheet: Sheet) -> int:
    """Separators at the end of each row leave columns with neither a name nor a value."""
    count: int = sheet.cells.shape[1]
    while count > 1 and not (sheet.header and sheet.header[count - 1].strip()):
        if limits.as_text(sheet.cells.iloc[:, count - 1]).ne("").any():
            break
        count -= 1
    return count


def _trim_columns(sheet: Sheet, count: int) -> Sheet:
    if (used_count := _count_used_columns(sheet)) > count:
        raise InputError(
            f"Column {used_count} of {sheet.path} has no name, and no value before row "
            f"{sheet.cells.index[0]}. Give it a name."
        )
    header = sheet.header and sheet.header[:count]
    return replace(sheet, cells=sheet.cells.iloc[:, :count], header=header)
