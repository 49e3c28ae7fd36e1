"""The click options that the commands on table files share."""

from collections.abc import Callable
from dataclasses import fields
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

lazy from tasks.spreadsheets.sheet import Dialect

type Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

FRACTION = click.FloatRange(0, 1, min_open=True, max_open=True)
FILE = click.Path(dir_okay=False, path_type=Path)
TARGET_HELP = "A column's name or position, 'first' or 'last'."


def combine_options(*options: Decorator) -> Decorator:
    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        for option in reversed(options):
            function = option(function)
        return function

    return decorate


def create_column_option(name: str, description: str) -> Decorator:
    """Unlike a plain option, it refuses a second value instead of dropping the first."""
    return click.option(
        name, multiple=True, callback=_get_single_column, metavar="COLUMN", help=description
    )


def select_given(values: dict[str, Any]) -> dict[str, Any]:
    """The values that the command line states, without the defaults."""
    get_source = click.get_current_context().get_parameter_source
    return {k: v for k, v in values.items() if get_source(k) is not ParameterSource.DEFAULT}


def pop_dialect(values: dict[str, Any]) -> Dialect:
    """Remove the values of `dialect_options` from `values`."""
    return Dialect(**{field.name: values.pop(field.name) for field in fields(Dialect)})


def _get_single_column(
    context: click.Context, parameter: click.Parameter, names: tuple[str, ...]
) -> str | None:
    if len(names) > 1:
        raise click.BadParameter(f"expected one column; got {list(names)}.")
    return names[0] if names else None


def _parse_bounds(
    context: click.Context, parameter: click.Parameter, text: str | None
) -> tuple[float | None, float | None] | None:
    if text is None:
        return None
    try:
        lower, upper = (float(part) if part.strip() else None for part in text.split(","))
    except ValueError:
        raise click.BadParameter(
            f"expected LOW,HIGH, such as 0,100 or 0, or ,-1.5; got {text!r}."
        ) from None
    return lower, upper


bounds_option = click.option(
    "--bounds",
    callback=_parse_bounds,
    metavar="LOW,HIGH",
    help="Limits that every target obeys. Either may be empty.",
)

model_options = combine_options(
    click.option("--ignore", multiple=True, help="Columns to leave out; repeat it, or use commas."),
    bounds_option,
    click.option(
        "--method",
        default="auto",
        show_default=True,
        help="Or jackknife+, cv+, split, minmax, jackknife+ab, full, jackknife or prefit. "
        "auto chooses by the learner's limits, and takes split with --delta.",
    ),
    click.option(
        "--learner",
        default="tabular",
        show_default=True,
        help="Or ridge, forest, boosting, gaussian-process, a checkpoint or module:factory.",
    ),
    click.option(
        "--score",
        type=click.Choice(["auto", "absolute", "normalized", "signed", "quantile", "distribution"]),
        help="[default: auto if the learner predicts a scale or quantiles, and otherwise "
        "normalized]",
    ),
    click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Shuffles the rows."),
    click.option("--device", default="auto", show_default=True, help="Or cpu, cuda or cuda:N."),
)

interval_options = combine_options(
    click.option(
        "--alpha",
        "alphas",
        type=FRACTION,
        multiple=True,
        default=[0.1],
        show_default=True,
        help="The fraction of rows to miss. Repeat it for several levels.",
    ),
    click.option(
        "--side",
        type=click.Choice(["both", "lower", "upper"]),
        default="both",
        show_default=True,
        help="The endpoints to compute. The other one is infinite.",
    ),
    click.option(
        "--delta", type=FRACTION, help="Keep the level for all but this fraction of TRAINs."
    ),
)

dialect_options = combine_options(
    click.option("--encoding", help="Of text files, such as cp1252 or utf-16.  [default: UTF-8]"),
    click.option(
        "--missing",
        multiple=True,
        metavar="MARK",
        help="A cell that means a missing value, such as -999. Repeat it for several.",
    ),
    click.option("--decimal", type=click.Choice([".", ","]), help="Where the files leave it open."),
    click.option("--day-first/--month-first", default=None, help="How to read 01/02/2024."),
    click.option(
        "--header/--no-header", default=None, help="Whether the files name their columns."
    ),
)
