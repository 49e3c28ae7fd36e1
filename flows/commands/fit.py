"""`icj fit`: a table in, a saved model out."""

from pathlib import Path
from typing import Any

import click

from conformal.errors import InputError
from flows import table_options as shared
lazy from tasks.predict.options import PredictOptions
lazy from tasks.predict.run import fit
lazy from tasks.predict.storage import register_table_model


@click.command()
@click.argument("train")
@click.option("--target", required=True, help=shared.TARGET_HELP)
@click.option(
    "--out",
    "directory",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    metavar="MODEL",
    help="The directory to save the model in. An earlier model there is replaced.",
)
@click.option("--register", metavar="NAME", help="Also register it in MLflow, and print its URI.")
@shared.create_column_option("--group", "Labels related rows, where new rows have other groups.")
@shared.create_column_option("--by", "Keep the guarantee within each value of this column.")
@shared.model_options
@shared.interval_options
@shared.dialect_options
def command(directory: Path, register: str | None, **values: Any) -> None:
    """Fit a model on TRAIN, and save it for `icj predict --model`.

    --alpha, --side and --delta become the model's defaults. The model holds TRAIN's target and
    features, but none of the columns that are left out.
    """
    dialect = shared.pop_dialect(values)
    options = PredictOptions(new=None, dialect=dialect, **values)
    if register is not None and not register.strip():
        raise InputError("--register needs a name, such as houses.")
    if register and options.delta:
        raise InputError("A served model takes no delta. Drop --delta or --register.")
    for line in fit(options, directory):
        click.echo(line, err=True)
    if register:
        click.echo(register_table_model(directory, register))
