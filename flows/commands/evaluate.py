"""`icj evaluate`: whether intervals cover, or whether a table is good enough."""

from pathlib import Path
from typing import Any

import click

from flows import table_options as shared
from tasks.errors import AlarmError
lazy from tasks.evaluate import outputs
lazy from tasks.evaluate.options import EvaluateOptions
lazy from tasks.evaluate.run import evaluate_file

_OWN_FIELDS = (
    *("file", "target", "alphas", "by", "time", "last_days"),
    *("group", "calibration_rows", "cross_validate"),
)


@click.command()
@click.argument("file")
@click.option("--target", required=True, help=shared.TARGET_HELP)
@click.option(
    "--alpha",
    "alphas",
    type=shared.FRACTION,
    multiple=True,
    help="The fraction of rows that the intervals may miss. Repeat it for several levels.  "
    "[default: as in names such as lower_80, or else 0.1]",
)
@shared.create_column_option("--by", "Also measure coverage within each value of this column.")
@shared.create_column_option("--time", "Also measure coverage by period: dates or numbers.")
@click.option(
    "--last-days",
    type=click.FloatRange(0, min_open=True),
    help="With --time: skip the rows that are this many days older than the last label.",
)
@shared.create_column_option("--group", "Labels related rows, which are not counted separately.")
@click.option(
    "--calibration-rows",
    type=click.IntRange(1),
    help="How many rows calibrated the intervals. More make the test stricter.  [default: 100]",
)
@click.option("--strict", is_flag=True, help="Exit with status 1 on any alarm.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of text.")
@click.option("--out", type=shared.FILE, help="Also write a report, as .html.")
@click.option(
    "--cross-validate", is_flag=True, default=None, help="Even if FILE has interval columns."
)
@shared.model_options
@shared.dialect_options
def command(strict: bool, as_json: bool, out: Path | None, **values: Any) -> None:
    """Test the coverage of FILE's intervals, on the labels that have arrived.

    The intervals are the columns lower and upper. A file without them is cross-validated, with
    --learner and its related options, to tell whether the table is good enough.
    """
    dialect, own = shared.pop_dialect(values), {name: values.pop(name) for name in _OWN_FIELDS}
    options = EvaluateOptions(**own, model_options=shared.select_given(values), dialect=dialect)
    if out:
        outputs.check_report_path(out, options.file)
    evaluation = evaluate_file(options)
    if out:
        outputs.write_report(evaluation, out)
    click.echo(outputs.format_json(evaluation) if as_json else outputs.format_text(evaluation))
    if strict and evaluation.alarms:
        raise AlarmError(evaluation.alarms[0])
