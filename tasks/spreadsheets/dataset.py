"""Read a labelled table, and find its columns by name or position."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.schema import MISSING_MARKS
from tasks.spreadsheets.sentinels import warn_of_sentinels
from tasks.spreadsheets.sheet import Dialect, Sheet, name_key, read_sheet
from tasks.spreadsheets.values import Values, as_text, parse

DEFAULT_DIALECT = Dialect()


@dataclass(frozen=True)
class Dataset:
    """The rows of a file that have a target, indexed by their row in the file."""

    X: pd.DataFrame
    y: Floats
    target: str
    skipped: int
    sheet: Sheet
    values: Values
    empty_columns: Sequence[str] = ()
    group: str | None = None
    groups: pd.Series | None = None
    """The labels of the column `group`."""
    by: str | None = None
    strata: pd.Series | None = None
    """The values of the column `by`, which need not be in `X`."""


def read_dataset(
    path: Path | str,
    target: str | int | None = None,
    ignore: Sequence[str | int] = (),
    dialect: Dialect = DEFAULT_DIALECT,
    group: str | int | None = None,
    by: str | int | None = None,
) -> Dataset:
    """Read any supported file. Columns go by name, position from 1, "first" or "last".

    The column `group` is never in `X`, and the column `by` is unless it is ignored.
    """
    requested = "last" if target is None else str(target)
    sheet = read_sheet(
        path, dialect, [] if requested.isdigit() or requested in ("first", "last") else [requested]
    )
    target = find_column(sheet, requested)
    ignored = {find_column(sheet, name) for names in ignore for name in _split_names(sheet, names)}
    if target in ignored:
        raise InputError(f"Column {target!r} is both the target and ignored. Choose one.")
    group, by = (None if name is None else find_column(sheet, name) for name in (group, by))
    _check_roles(target, group, by)
    ignored |= set() if group is None else {group}
    cells = sheet.cells.drop(columns=[name for name in ignored if name != by])
    if sheet.cells.shape[1] - len(ignored) < 2:
        raise InputError(
            f"{sheet.path} has no column to predict {target!r} from. Cells must be separated by "
            "commas, semicolons, tabs, bars or spaces."
        )
    values = parse(replace(sheet, cells=cells), dialect)
    if values.kinds[target] != "number":
        values = parse_numeric_target(replace(sheet, cells=cells[[target]]), values, target)
    y = values.frame[target]
    warn_of_sentinels(sheet.path, values.frame.drop(columns=[*ignored], errors="ignore"))
    known = y.notna()
    if not known.any():
        raise InputError(f"The target {target!r} has no values in {sheet.path}. Choose another.")
    features = values.frame[known].drop(columns=[target, *ignored], errors="ignore")
    X = features.dropna(axis=1, how="all")
    if X.empty:
        raise InputError(f"Every column of {sheet.path} but the target is empty.")
    return Dataset(
        X,
        y[known].to_numpy(dtype=float),
        target,
        int((~known).sum()),
        sheet,
        values,
        empty_columns=[name for name in features.columns if name not in X],
        group=group,
        groups=None if group is None else _read_groups(sheet, sheet.cells[group][known]),
        by=by,
        strata=None if by is None else convert_to_strata(values.frame[by][known]),
    )


def parse_numeric_target(sheet: Sheet, values: Values, target: str) -> Values:
    kinds = dict(values.kinds)
    kinds[target] = "number"
    try:
        y = parse(sheet, values.dialect, replace(values, kinds=kinds)).frame[target]
    except InputError as error:
        raise InputError(
            f"The target must hold numbers, but holds {values.kinds[target]}. {error}"
        ) from error
    return replace(values, kinds=kinds, frame=values.frame.assign(**{target: y}))


def read_labels(cells: pd.Series) -> pd.Series:
    """Trimmed text, with NA for missing values."""
    text = as_text(cells).str.strip()
    return text.mask(text.str.lower().isin(MISSING_MARKS))


def _read_groups(sheet: Sheet, cells: pd.Series) -> pd.Series:
    """Only an empty cell is missing, since a label such as "NA" may name a group."""
    labels = as_text(cells).str.strip()
    if len(empty_rows := labels.index[labels == ""]):
        raise InputError(
            f"{sheet.path}, row {empty_rows[0]}: the group column {cells.name!r} is empty. Give "
            "every row a group; a row that belongs to none needs a label of its own."
        )
    return labels


def convert_to_strata(column: pd.Series) -> pd.Series:
    """Dates become text, which messages can show."""
    return as_text(column) if column.dtype.kind == "M" else column


def _check_roles(target: str, group: str | None, by: str | None) -> None:
    if target in (group, by):
        raise InputError(
            f"The target {target!r} cannot define groups or strata. Choose another column."
        )
    if group is not None and group == by:
        raise InputError(
            f"Column {group!r} cannot define both groups and strata: a new group would be a "
            "stratum with no training rows. Choose one."
        )


def find_column(sheet: Sheet, requested: str | int) -> str:
    names: list[str] = list(sheet.cells.columns)
    known = {"first": names[0], "last": names[-1]}
    known |= {str(position): name for position, name in enumerate(names, 1)}
    known |= {name_key(name): name for name in names}
    if requested in names:
        return str(requested)
    if name_key(requested) in known:
        return known[name_key(requested)]
    if sheet.header is None:
        raise InputError(
            f"{sheet.path} has no header, so it has no column {requested!r}. "
            f"Give a position from 1 to {len(names)}, or 'first' or 'last', or pass --header."
        )
    listed = ", ".join(map(repr, names[:20])) + (", ..." if len(names) > 20 else ".")
    hint = suggest_name(str(requested), names)
    raise InputError(f"{sheet.path} has no column {requested!r}.{hint} Its columns are {listed}")


def _split_names(sheet: Sheet, names: str | int) -> list[str]:
    """Commas separate names, unless they are part of one."""
    is_one_name = name_key(names) in map(name_key, sheet.cells.columns)
    return [str(names)] if is_one_name else str(names).split(",")


def suggest_name(requested: str, names: Sequence[str]) -> str:
    keys = {name_key(name): name for name in names}
    matches = difflib.get_close_matches(name_key(requested), keys, n=1)
    matches = matches or [key for key in keys if name_key(requested) in key]
    return f" Did you mean {keys[matches[0]]!r}?" if matches else ""
