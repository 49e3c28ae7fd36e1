"""The lines that `icj fit` and `icj predict` write to stderr."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import TYPE_CHECKING

from conformal.intervals import Intervals
from conformal.validation import format_some
from tasks.predict.inputs import Training
from tasks.predict.options import PredictOptions
from tasks.spreadsheets.sheet import Sheet

if TYPE_CHECKING:
    from tasks.predict.groups import DetectedGroup
    from tasks.predict.model import TableModel
    from tasks.predict.scoring import Scorer


def describe_training(training: Training, options: PredictOptions) -> Iterator[str]:
    train = training.dataset
    yield from describe_columns(training.dropped)
    yield from describe_sheet(train.sheet, train.sheet.skipped_rows)
    if train.groups is not None:
        role = "" if train.group in train.X else ", which is not a feature"
        yield f"Groups: {train.groups.nunique():,} by {train.group!r}{role}."
    if train.strata is not None:
        yield f"Strata: {train.strata.nunique(dropna=False):,} by {train.by!r}."


def describe_columns(dropped: dict[str, str]) -> Iterator[str]:
    names_by_reason = defaultdict(list)
    for name, reason in dropped.items():
        names_by_reason[reason].append(repr(name))
    for reason, names in names_by_reason.items():
        yield f"Left out {', '.join(names)}: {reason}."


def describe_sheet(sheet: Sheet, skipped_rows: list[int]) -> Iterator[str]:
    if skipped_rows:
        rows = format_some(skipped_rows)
        yield f"Passed over as titles, units, totals or notes: row {rows} of {sheet.path}."
    yield from sheet.describe_encoding()


def describe_model(
    model: TableModel, new_row_count: int | None = None, absent_count: int = 0
) -> Iterator[str]:
    record, schema = model.record, model.schema
    target = repr(schema.target) if schema.target else "its target"
    new_rows = "" if new_row_count is None else f" for {new_row_count:,} new rows"
    yield (
        f"Used {len(model.regressor.order_):,} rows and {len(schema.features) - absent_count} "
        f"columns of {record.source} to predict {target}{new_rows}; skipped "
        f"{record.skipped_count:,} with no target."
    )
    yield from record.notes


def describe_method(
    model: TableModel, levels: Sequence[Intervals], group: DetectedGroup | None = None
) -> Iterator[str]:
    first, score = levels[0], model.regressor.score_.name
    sides = "" if first.side == "both" else f", for the {first.side} endpoint only"
    evidence = f"values repeat in {model.record.source} and are mostly new in the new rows"
    if group and not group.obstacle:
        yield (
            f"Detected the groups of {group.name!r}, since its {evidence}. To overrule, pass "
            "--group COLUMN or --no-group."
        )
    yield f"Method: {first.method} with {model.record.learner} and {score} scores{sides}."
    if group and group.obstacle:
        yield (
            f"Guarantee: None. Column {group.name!r} marks groups, since its {evidence}, but "
            f"{group.obstacle}, or pass --no-group if the rows are independent."
        )
        return
    for each in levels:
        yield f"Guarantee{_format_level(each, len(levels))}: {each.guarantee}"


def describe_totals(scorer: Scorer) -> Iterator[str]:
    if scorer.options.shift:
        size = scorer.levels[0].first.effective_rows
        yield f"Weighted towards the new rows: the effective sample size is {size:.1f}."
    for each in scorer.levels:
        level = _format_level(each.first, len(scorer.levels))
        if scorer.options.shift and each.infinite_count:
            yield f"Infinite intervals{level}: {each.infinite_count / scorer.row_count:.1%}."
        if count := scorer.labelled_count:
            yield (
                f"Measured coverage{level}: {each.covered_count / count:.1%} "
                f"({each.covered_count:,} of the {count:,} new rows that have the target)."
            )


def describe_low_coverage(scorer: Scorer) -> Iterator[str]:
    for each in scorer.find_low_coverage():
        yield (
            f"The measured coverage of {each.covered_count / scorer.labelled_count:.1%} is "
            f"significantly below the level of {100 * (1 - each.first.alpha):g}%. The new rows are "
            "probably not drawn like the training rows: add such rows to them, and fit again."
        )


def describe_drift(columns: list[Hashable]) -> Iterator[str]:
    if columns:
        yield (
            f"The new rows clearly differ from the training rows in {format_some(columns)}, so the "
            "guarantee may not hold. Add training rows like them, or try --shift."
        )


def _format_level(intervals: Intervals, level_count: int) -> str:
    return f" at alpha {intervals.alpha:g}" if level_count > 1 else ""
