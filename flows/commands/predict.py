"""`icj predict`: a training table or a saved model, and new rows, in; intervals out."""

from typing import Any

import click

from flows import table_options as shared
from tasks.errors import AlarmError
lazy from tasks.predict.options import PredictOptions
lazy from tasks.predict.run import predict, predict_saved

_FIT_OPTIONS = ("ignore", "group", "by", "bounds", "method", "learner", "score", "seed", "device")


@click.command()
@click.argument("files", nargs=-1, metavar="[TRAIN] NEW")
@click.option("--target", help=f"{shared.TARGET_HELP} Required with TRAIN.")
@click.option(
    "--model", help="In place of TRAIN: a directory from `icj fit`, or models:/NAME/VERSION."
)
@click.option(
    "--trust",
    multiple=True,
    metavar="TYPE",
    help="Let --model load this class or function of another package, which can run code.",
)
@shared.interval_options
@click.option(
    "--out", type=shared.FILE, help="A .csv, .tsv, .xlsx or .parquet file.  [default: stdout]"
)
@click.option("--plot", type=shared.FILE, help="Also draw the intervals, as .png, .svg or .pdf.")
@click.option(
    "--strict", is_flag=True, help="Exit with status 1 if NEW has the target and coverage is low."
)
@shared.create_column_option(
    "--group", "Labels related rows, where NEW has other groups than TRAIN.  [default: detected]"
)
@click.option("--no-group", is_flag=True, help="Treat the rows as independent: detect no groups.")
@shared.create_column_option("--by", "Keep the guarantee within each value of this column.")
@click.option("--shift", is_flag=True, help="Weight TRAIN's rows by their likeness to NEW's.")
@click.option("--ratio-bound", type=float, help="For --delta with --shift: the largest weight.")
@shared.model_options
@shared.dialect_options
def command(
    files: tuple[str, ...], model: str | None, trust: tuple[str, ...], strict: bool, **values: Any
) -> None:
    """Add a prediction and an interval to each row of NEW, from TRAIN or from --model.

    The files may be CSV or other delimited text, Excel (FILE::SHEET picks a sheet) or Parquet.
    """
    dialect = shared.pop_dialect(values)
    check_arguments(files, model, trust, given := shared.select_given(values))
    if model is None:
        outcome = predict(PredictOptions(files[0], files[1], dialect=dialect, **values))
    else:
        outcome = predict_saved(model, trust, new=files[0], dialect=dialect, **given)
    for line in outcome.lines:
        click.echo(line, err=True)
    if strict and outcome.alarms:
        raise AlarmError("Coverage is too low, and --strict is set. The output is complete.")


def check_arguments(
    files: tuple[str, ...], model: str | None, trust: tuple[str, ...], given: dict[str, Any]
) -> None:
    if len(files) != (2 if model is None else 1):
        raise click.UsageError(f"Give TRAIN and NEW, or --model and NEW; got {list(files)}.")
    if model is None and "target" not in given:
        raise click.UsageError("Missing option '--target'.")
    if model is None and trust:
        raise click.UsageError("--trust applies only with --model.")
    if model is not None and (name := next((n for n in _FIT_OPTIONS if n in given), None)):
        raise click.UsageError(f"--{name} is fixed by the model. Pass it to `icj fit` instead.")
