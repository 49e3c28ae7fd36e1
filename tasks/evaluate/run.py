"""`icj evaluate`: read or cross-validate intervals, measure their coverage, and state a finding."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from conformal.errors import InputError
from tasks.evaluate import findings
from tasks.evaluate.coverage import compute_coverage_table
from tasks.evaluate.options import EvaluateOptions
from tasks.evaluate.periods import assign_periods, find_recent
from tasks.evaluate.scored import ScoredRows, find_interval_columns, read_scored_rows
from tasks.spreadsheets.dataset import find_column
from tasks.spreadsheets.sheet import iter_sheets
lazy from tasks.evaluate.cross_validation import cross_validate

if TYPE_CHECKING:
    from tasks.evaluate.cross_validation import Comparison


@dataclass(frozen=True)
class Evaluation:
    options: EvaluateOptions
    path: Path
    sentences: Sequence[str]
    """The finding, with its conclusion first."""
    alarms: Sequence[str]
    notes: Sequence[str]
    coverage: pd.DataFrame
    """The result of `compute_coverage_table`."""
    comparisons: Sequence[Comparison]
    """Empty unless the file was cross-validated."""

    @property
    def finding(self) -> str:
        return " ".join(self.sentences)

    def get_title(self, scope: str) -> str:
        titles = {"by": f"By {self.options.by}", "period": f"Over time ({self.options.time})"}
        return titles.get(scope, "Overall")


def evaluate_file(options: EvaluateOptions) -> Evaluation:
    is_position = options.target.isdigit() or options.target in ("first", "last")
    blocks = iter_sheets(options.file, options.dialect, [] if is_position else [options.target])
    sheet = next(blocks)
    requested = {role: getattr(options, role) for role in ("target", "by", "time", "group")}
    columns: dict[str, Any] = {
        role: find_column(sheet, name) for role, name in requested.items() if name is not None
    }
    options = replace(options, **columns)
    pairs = find_interval_columns(sheet)
    has_intervals = bool(pairs) and not options.cross_validate
    if not has_intervals and options.cross_validate is False:
        raise InputError(
            f"{sheet.path} has no columns 'lower' and 'upper'. Name an output of `icj predict`."
        )
    _check_applicable(options, has_intervals)
    comparisons: list[Comparison] = []
    if has_intervals:
        # Only these columns are held in memory.
        names = list(dict.fromkeys(itertools.chain(columns.values(), *pairs.values())))
        cells = pd.concat(block.cells[names] for block in itertools.chain([sheet], blocks))
        scored = read_scored_rows(replace(sheet, cells=cells), pairs, options)
    else:
        scored, comparisons = cross_validate(options)
    scored = _add_periods(scored, options)
    if scored.rows.empty:
        raise InputError(f"{sheet.path} has no row to evaluate. {' '.join(scored.notes)}")
    table = compute_coverage_table(scored.rows, scored.intervals, scored.calibration_count)
    sentences, alarms = findings.describe_coverage(table, options, scored.calibration_count)
    if comparisons:
        answer, is_good = findings.describe_usefulness(comparisons, options.target, bool(alarms))
        sentences, alarms = [*answer, *sentences], [*answer[: not is_good], *alarms]
    notes = [*scored.notes, *findings.describe_method(table, scored.calibration_count)]
    return Evaluation(options, sheet.path, sentences, alarms, notes, table, comparisons)


def _check_applicable(options: EvaluateOptions, has_intervals: bool) -> None:
    if has_intervals and options.model_options:
        raise InputError(
            f"{options.file} has intervals, so --{next(iter(options.model_options))} has no "
            "effect. Drop it, or pass --cross-validate."
        )
    if not has_intervals and (options.calibration_rows or options.last_days):
        raise InputError(
            f"--calibration-rows and --last-days apply to the columns 'lower' and 'upper', but "
            f"{options.file} would be cross-validated. Drop them, or name a file with intervals."
        )


def _add_periods(scored: ScoredRows, options: EvaluateOptions) -> ScoredRows:
    if options.time is None:
        return scored
    if options.last_days is not None:
        is_recent = find_recent(scored.rows["time"], scored.rows["y"].notna(), options.last_days)
        note = (
            f"Skipped {{}} rows that are not within {options.last_days:g} days of the last label."
        )
        scored = scored.select(is_recent, note)
    rows, notes = scored.rows, list(scored.notes)
    if missing_count := rows["time"].isna().sum():
        notes.append(f"{missing_count:,} rows have no time, and count in no period.")
    periods = assign_periods(rows["time"], rows["y"].notna())
    return replace(scored, rows=rows.assign(period=periods), notes=notes)
