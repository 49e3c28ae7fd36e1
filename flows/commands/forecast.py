"""`icj forecast`: a file of one or more series in, intervals for the next steps out."""

from typing import Any

import click

from flows import table_options as shared
lazy from tasks.forecast.options import ForecastOptions
lazy from tasks.forecast.run import forecast_file


@click.command()
@click.argument("file")
@click.option("--target", required=True, help=shared.TARGET_HELP)
@shared.create_column_option("--time", "Dates or numbers, in any order.  [default: the row order]")
@click.option(
    "--horizon", type=click.IntRange(1), default=1, show_default=True, help="Steps to forecast."
)
@shared.create_column_option("--by", "Forecast one series for each value of this column.")
@click.option(
    "--season",
    type=click.IntRange(1),
    help="Steps in a seasonal cycle; 1 for none.  [default: from the times or the values]",
)
@click.option(
    "--alpha",
    "alphas",
    type=shared.FRACTION,
    multiple=True,
    default=[0.1],
    show_default=True,
    help="The fraction of steps to miss. Repeat it for several levels.",
)
@shared.bounds_option
@click.option(
    "--learner",
    default="linear",
    show_default=True,
    help="Or chronos-2; or on lags: tabular, ridge, forest, boosting, a checkpoint or "
    "module:factory.",
)
@click.option(
    "--out", type=shared.FILE, help="A .csv, .tsv, .xlsx or .parquet file.  [default: stdout]"
)
@click.option("--plot", type=shared.FILE, help="Also draw a fan chart, as .png, .svg or .pdf.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Seeds the learner.")
@click.option("--device", default="auto", show_default=True, help="Or cpu, cuda or cuda:N.")
@shared.dialect_options
def command(**values: Any) -> None:
    """Forecast the next steps of the series in FILE, with prediction intervals.

    FILE may be CSV or other delimited text, Excel (FILE::SHEET picks a sheet) or Parquet.
    """
    dialect = shared.pop_dialect(values)
    for line in forecast_file(ForecastOptions(dialect=dialect, **values)):
        click.echo(line, err=True)
