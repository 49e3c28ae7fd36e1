"""`icj fit` and `icj predict`: read tables, call the library, and write the results."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformal.errors import InfiniteIntervalWarning, InputError
from conformal.inputs import stack_rows
from conformal.intervals import Intervals
from tasks.predict import summary
from tasks.predict.groups import (
    DetectedGroup,
    apply_detected_group,
    describe_possible_groups,
    find_unused_group,
)
from tasks.predict.inputs import read_training
from tasks.predict.model import TableModel, fit_model
from tasks.predict.options import PredictOptions
from tasks.predict.outputs import check_outputs, write_outputs
from tasks.predict.scoring import Scorer
from tasks.predict.warning_log import WarningLog, convert_remedies
from tasks.spreadsheets.new_rows import NewRows, TableSchema, iter_new_rows
lazy from conformal import estimate_likelihood_ratio
lazy from tasks.predict import storage

CHUNK_ROWS = 50_000
PROMPTED_CHUNK_ROWS = 500
"""For in-context learners, which need far more memory for each query than a refitted one."""


@dataclass(frozen=True)
class Outcome:
    lines: list[str]
    """For stderr."""
    alarms: list[str]
    """The warnings of low coverage, which are among the lines."""


def fit(options: PredictOptions, directory: Path) -> list[str]:
    """Save a model in `directory`, and return the lines for stderr."""
    storage.check_model_directory(directory)
    log = WarningLog()
    with log.capture():
        learner, training = options.create_learner(), read_training(options)
    with _convert_errors():
        model = fit_model(options, learner, training, log)
        levels, warnings = _check_levels(model, options)
    storage.save_table_model(model, directory)
    units = "rows" if options.group is None else "groups"
    return [
        *summary.describe_model(model),
        *([] if options.group or options.no_group else describe_possible_groups(training)),
        *summary.describe_method(model, levels),
        f"Saved in {directory}, calibrated on {levels[0].effective_rows:,.0f} {units}.",
        *storage.describe_trust(directory),
        *(f"Warning: {text}" for text in (*model.record.warnings, *warnings)),
    ]


def predict(options: PredictOptions) -> Outcome:
    """Fit on `options.train`, and write all outputs or none."""
    check_outputs(options)
    log, group = WarningLog(), None
    with log.capture():
        learner, training = options.create_learner(), read_training(options)
    first, chunks = _open_new_rows(options, training.create_schema(), new_log := WarningLog())
    if options.group is None and not options.no_group:
        training, group = apply_detected_group(training, first, options, learner)
    with _convert_errors(group):
        model = fit_model(options, learner, training, log)
        return _score_rows(model, options, first, chunks, group, new_log)


def predict_saved(source: str, trusted: Sequence[str], **settings: Any) -> Outcome:
    """As `predict`, with a saved model. `settings` are the given fields of `PredictOptions`."""
    model = storage.load_table_model(source, trusted, settings.pop("target", None))
    record, schema = model.record, model.schema
    defaults: dict[str, Any] = {"alphas": record.alphas, "side": record.side, "delta": record.delta}
    options = PredictOptions(
        record.source, target=schema.target, learner=record.learner, **(defaults | settings)
    )
    check_outputs(options)
    first, chunks = _open_new_rows(options, schema, new_log := WarningLog())
    is_searched = record.independent_rows is None and not options.no_group
    with _convert_errors(group := find_unused_group(model, first) if is_searched else None):
        return _score_rows(model, options, first, chunks, group, new_log)


def _open_new_rows(
    options: PredictOptions, schema: TableSchema, log: WarningLog
) -> tuple[NewRows, Iterator[NewRows]]:
    """The first chunk, and all chunks. `log` gets the warnings from reading them."""
    assert options.new is not None
    source = iter_new_rows(options.new, schema, options.dialect, CHUNK_ROWS)

    def read_chunk() -> NewRows | None:
        with log.capture(is_chunk=True):
            return next(source, None)

    chunks = iter(read_chunk, None)
    return (first := next(chunks)), itertools.chain([first], chunks)


def _score_rows(
    model: TableModel,
    options: PredictOptions,
    first: NewRows,
    chunks: Iterator[NewRows],
    group: DetectedGroup | None,
    log: WarningLog,
) -> Outcome:
    scorer, path = Scorer(model, options, log), first.sheet.path
    if options.shift:
        # The weights depend on all new rows, so these are held in memory.
        chunks = iter(stored := list(chunks))
        X_new = stack_rows([model.select_features(new) for new in stored])
        with scorer.log.capture(path):
            scorer.ratio = estimate_likelihood_ratio(
                model.reference_rows, X_new, random_state=model.regressor.random_state
            )
    if hasattr(model.regressor.learner, "fit_subsets"):
        chunks = itertools.chain.from_iterable(map(_split_chunk, chunks))
    notes = write_outputs(scorer, chunks)
    drifted = [] if options.shift else scorer.find_drift(path)
    drifted = [name for name in drifted if not (group and group.obstacle and name == group.name)]
    absent = [name for name in model.schema.optional if name not in first.cells]
    alarms = list(summary.describe_low_coverage(scorer))
    warnings = [
        *model.record.warnings,
        *scorer.log.get_messages(),
        *summary.describe_drift(drifted),
    ]
    lines = [
        *summary.describe_model(model, scorer.row_count, len(absent)),
        *summary.describe_columns(dict.fromkeys(absent, f"constant, and absent from {path}")),
        *summary.describe_sheet(first.sheet, scorer.skipped_rows),
        *summary.describe_method(model, [each.first for each in scorer.levels], group),
        *summary.describe_totals(scorer),
        *notes,
        *(f"Warning: {text}" for text in (*warnings, *alarms)),
    ]
    return Outcome(list(dict.fromkeys(lines)), alarms)


def _split_chunk(new: NewRows) -> Iterator[NewRows]:
    """A short file stays in one chunk, so that each warning counts all its rows."""
    size = len(new.X) if len(new.X) <= 4 * PROMPTED_CHUNK_ROWS else PROMPTED_CHUNK_ROWS
    return (new.slice_rows(start, start + size) for start in range(0, len(new.X), size))


def _check_levels(model: TableModel, options: PredictOptions) -> tuple[list[Intervals], list[str]]:
    """Intervals that state the guarantee, and warnings of small strata. Refuses too few rows."""
    log, rows, by = WarningLog(), model.regressor.training_rows_, model.schema.by
    rows = rows.iloc[:1] if by is None else rows.drop_duplicates(by)
    with log.capture():
        levels = model.regressor.predict_interval(
            rows, list(options.alphas), side=options.side, delta=options.delta
        )
    if (count := levels[0].effective_rows) < (required := options.count_required_units()):
        units = "rows" if options.group is None else "groups"
        raise InputError(
            f"Every interval would be infinite: {levels[0].method} calibrates on {count:.0f} "
            f"{units}, and {required} are needed. Add {units} or raise --alpha."
        )
    causes = [text.partition(": ")[2] for text in log.get_messages(InfiniteIntervalWarning)]
    return levels, [f"Some intervals will be infinite: {cause}" for cause in causes]


@contextmanager
def _convert_errors(group: DetectedGroup | None = None) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        message = convert_remedies(str(error))
        if group and group.obstacle:
            message += f" Column {group.name!r} marks groups, but {group.obstacle}."
        elif group:
            message += f" Column {group.name!r} was used as groups; see --no-group."
        raise InputError(message) from error
