"""The output file and the plot of `icj predict`."""

import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pandas as pd

from conformal.errors import InputError
from conformal.validation import format_some
from tasks.files import atomic
from tasks.predict.options import PredictOptions
from tasks.predict.scoring import Scorer
from tasks.spreadsheets import writing
from tasks.spreadsheets.new_rows import NewRows
from tasks.spreadsheets.sheet import split_source
lazy from tasks.predict.figures import plot_intervals

PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def check_outputs(options: PredictOptions) -> None:
    inputs = [split_source(source)[0] for source in (options.train, options.new) if source]
    for path, suffixes in ((options.out, writing.SUFFIXES), (options.plot, PLOT_SUFFIXES)):
        if path is None:
            continue
        if path.exists() and any(each.exists() and path.samefile(each) for each in inputs):
            raise InputError(f"{path} is an input, which is never overwritten. Use another name.")
        writing.check_output_path(path, suffixes)


def write_outputs(scorer: Scorer, chunks: Iterable[NewRows]) -> list[str]:
    """Score `chunks`, and write all outputs or none. Returns notes for stderr."""
    options = scorer.options
    names = default_names = _create_names(options.alphas)
    with ExitStack() as plot_stack, _open_writer(options.out) as writer:
        for new in chunks:
            names = _find_unused_names(default_names, set(new.sheet.cells.columns))
            results = pd.DataFrame(scorer.score_chunk(new), columns=names)
            writer.write(new.sheet, results, new.decimal)
        scorer.check_informative()
        if options.plot:
            with scorer.log.capture():
                figure = plot_intervals(*scorer.get_sample(), scorer.model.schema.target)
                figure.savefig(plot_stack.enter_context(atomic(options.plot)), dpi=110)
    notes = []
    if names != default_names:
        notes.append(f"The usual names are taken, so the results are in {format_some(names)}.")
    if writer.escaped_count:
        notes.append(
            f"Put an apostrophe before {writer.escaped_count} cells that a spreadsheet would run "
            "as formulas. An .xlsx or .parquet output keeps them as they are."
        )
    return notes


@contextmanager
def _open_writer(path: Path | None) -> Iterator[writing.TableWriter]:
    """stdout is spooled, so that an error in a late chunk leaves no partial table in a pipe."""
    if path is not None:
        with writing.open_table_writer(path) as writer:
            yield writer
        return
    with tempfile.TemporaryFile() as spool:
        yield writing.TableWriter(spool, ".csv")
        spool.seek(0)
        shutil.copyfileobj(spool, sys.stdout.buffer)
        sys.stdout.flush()


def _create_names(alphas: Sequence[float]) -> list[str]:
    suffixes = [f"_{100 * (1 - alpha):.15g}" if len(alphas) > 1 else "" for alpha in alphas]
    return ["prediction", *(side + suffix for suffix in suffixes for side in ("lower", "upper"))]


def _find_unused_names(names: list[str], used_names: set[str]) -> list[str]:
    """Append "_2", "_3" and so on until no result would replace one of the user's columns."""
    candidates, count = names, 1
    while used_names.intersection(candidates):
        count += 1
        candidates = [f"{name}_{count}" for name in names]
    return candidates
