"""Rows with intervals, and reading them from a file that `icj predict` or another tool wrote."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from conformal.errors import InputError
from tasks.evaluate.coverage import encode_groups
from tasks.evaluate.options import DEFAULT_ALPHA, EvaluateOptions
from tasks.spreadsheets.dataset import read_labels
from tasks.spreadsheets.sheet import Dialect, Sheet, name_key
from tasks.spreadsheets.values import as_text, parse

EMPTY_LABEL = "(empty)"
MAXIMUM_LABELS = 1000

type IntervalColumns = dict[float | None, tuple[str, str]]
"""The lower and upper column, by the percentage in their names, or by None if there is none."""


@dataclass(frozen=True)
class ScoredRows:
    rows: pd.DataFrame
    """`y`, which is NaN until the label arrives, and any of `by`, `time` and `group`."""
    intervals: dict[float, pd.DataFrame]
    """By alpha: `lower` and `upper`, under the index of `rows`."""
    calibration_count: float | None
    notes: Sequence[str] = ()

    def select(self, mask: pd.Series, note: str) -> Self:
        """The rows in `mask`. If that excludes any, `note` is formatted with their count."""
        if mask.all():
            return self
        return replace(
            self,
            rows=self.rows[mask],
            intervals={alpha: frame[mask] for alpha, frame in self.intervals.items()},
            notes=[*self.notes, note.format(f"{(~mask).sum():,}")],
        )


def find_interval_columns(sheet: Sheet) -> IntervalColumns:
    """The latest set: `icj predict` appends _2, _3 and so on where its names are taken."""
    names = {name_key(name): name for name in sheet.cells}
    counts = [int(m[1]) for key in names if (m := re.fullmatch(r"prediction_(\d+)", key))]
    for suffix in [*(f"_{count}" for count in sorted(counts, reverse=True)), ""]:
        pairs = {
            float(match[1]) if match[1] else None: (name, names[upper])
            for key, name in names.items()
            if (match := re.fullmatch(rf"lower(?:_([1-9]\d?(?:\.\d+)?))?{suffix}", key))
            and (upper := key.replace("lower", "upper")) in names
        }
        if pairs:
            # `icj predict` names the level in all its columns or in none.
            return {level: pair for level, pair in pairs.items() if level} or pairs
    return {}


def read_scored_rows(
    sheet: Sheet, columns: IntervalColumns, options: EvaluateOptions
) -> ScoredRows:
    """`options` names its columns as `sheet` does."""
    pairs, target = _select_levels(sheet, columns, options.alphas), options.target
    if any(target in pair for pair in pairs.values()):
        raise InputError(f"The target {target!r} is an endpoint. Name the column of true values.")
    rows = read_label_columns(sheet, options).assign(
        y=_read_numbers(sheet, target, options.dialect)
    )
    if (is_infinite := np.isinf(rows["y"])).any():
        raise InputError(
            f"{sheet.path}, row {is_infinite.idxmax()}: the target is infinite. Fix or empty it."
        )
    notes, intervals, is_scored = [], {}, pd.Series(True, rows.index)
    for alpha, (lower, upper) in pairs.items():
        names = {"lower": lower, "upper": upper}
        frame = pd.DataFrame(
            {k: _read_numbers(sheet, v, options.dialect) for k, v in names.items()}
        )
        missing_counts = frame.isna().sum(axis=1)
        is_scored &= missing_counts < 2
        intervals[alpha] = frame.fillna({"lower": -np.inf, "upper": np.inf})
        note = f"Columns {lower!r} and {upper!r} are taken as {100 * (1 - alpha):g}% intervals"
        is_assumed = not options.alphas and None in columns
        notes.append(note + ("; for another level, pass --alpha." if is_assumed else "."))
        if open_count := (missing_counts == 1).sum():
            notes.append(f"In {open_count:,} rows one of them is empty, which is read as infinite.")
    scored = ScoredRows(rows, intervals, options.calibration_rows, notes)
    return scored.select(is_scored, "Skipped {} rows that have no interval.")


def read_label_columns(sheet: Sheet, options: EvaluateOptions) -> pd.DataFrame:
    """The columns `by`, `time` and `group` that `options` names."""
    rows = pd.DataFrame(index=sheet.cells.index)
    if options.by is not None:
        labels = as_text(sheet.cells[options.by]).str.strip()
        if (count := labels.nunique()) > MAXIMUM_LABELS:
            raise InputError(
                f"--by takes at most {MAXIMUM_LABELS:,} values, and {labels.name!r} has {count:,}. "
                "Choose a coarser column."
            )
        rows["by"] = labels.mask(labels == "", EMPTY_LABEL)
    if options.group is not None:
        labels = as_text(sheet.cells[options.group]).str.strip()
        rows["group"] = encode_groups(labels)
    if options.time is not None:
        name = options.time
        values = parse(replace(sheet, cells=sheet.cells[[name]]), options.dialect)
        if values.kinds[name] not in ("date", "number"):
            raise InputError(f"--time needs dates or numbers, but {name!r} holds neither.")
        rows["time"] = values.frame[name]
    return rows


def _select_levels(
    sheet: Sheet, pairs: IntervalColumns, alphas: Sequence[float]
) -> dict[float, tuple[str, str]]:
    named = {round(1 - level / 100, 12): pair for level, pair in pairs.items() if level}
    if not alphas:
        return named or {DEFAULT_ALPHA: pairs[None]}
    unnamed = [alpha for alpha in alphas if round(alpha, 12) not in named]
    if len(unnamed) > (None in pairs):
        columns = ", ".join(repr(name) for pair in pairs.values() for name in pair)
        raise InputError(
            f"{sheet.path} has no separate intervals for --alpha {unnamed[-1]:g}. Its interval "
            f"columns are {columns}."
        )
    return {alpha: named.get(round(alpha, 12)) or pairs[None] for alpha in alphas}


def _read_numbers(sheet: Sheet, name: str, dialect: Dialect) -> pd.Series:
    """NaN where missing. Unlike a feature, the column may hold infinities."""
    cells = sheet.cells[name]
    if cells.dtype.kind in "fiu":
        return cells.astype("float64")
    text = read_labels(cells)
    # A spreadsheet-safe CSV has an apostrophe before a minus sign.
    is_infinite = text.str.fullmatch(r"(?i)'?[-+]?inf(inity)?").fillna(False).astype(bool)
    numbers = pd.Series(np.nan, cells.index)
    if (is_finite := text.notna() & ~is_infinite).any():
        values = parse(replace(sheet, cells=cells[is_finite].to_frame()), dialect)
        if values.kinds[name] != "number":
            row = pd.to_numeric(text[is_finite], errors="coerce").isna().idxmax()
            raise InputError(
                f"{sheet.path}, row {row}, column {name!r}: {text[row]!r} is not a number. Fix or "
                "empty it."
            )
        numbers = values.frame[name].reindex(cells.index)
    numbers[is_infinite] = np.where(text[is_infinite].str.contains("-"), -np.inf, np.inf)
    return numbers
