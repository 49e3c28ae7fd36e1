"""`icj bound`: what the theorems guarantee for given numbers."""

from collections.abc import Callable, Iterable
from typing import Any

import click

from conformal.errors import InputError
lazy from conformal.bounds.bound import TooFewRowsError
lazy from conformal.bounds.catalogue import BOUNDS, TRUST, Entry, find


def count(text: str) -> int:
    """A whole number, which may be written as 1e6."""
    if not float(text).is_integer():
        raise ValueError(f"{text} is not a whole number.")
    return int(float(text))


OPTIONS: dict[str, tuple[Callable[[str], float], str]] = {
    "alpha": (float, "The level of the intervals.  [default: 0.1]"),
    "delta": (float, "The share of training sets allowed to fail.  [default: 0.05]"),
    "epsilon": (float, "A second such share, for stability.  [default: 0.05]"),
    "t": (float, "A deviation or miscoverage whose tail is requested, in place of --delta."),
    "ratio_bound": (float, "B: the likelihood ratio's largest value, when its mean is 1."),
    "ratio_norm": (float, "K: the ratio's root mean square, when its mean is 1."),
    "folds": (count, "The number of folds.  [default: 10]"),
    "m": (count, "The rows in a fold, or the rows added or swapped."),
    "stability": (float, "n * c_n, where removing a row moves the predictor by at most c_n/2."),
    "features": (count, "The number of parameters, p."),
    "density": (float, "The largest density of the errors."),
    "kappa_ratio": (float, "kappa2 / kappa1.  [default: the root of p]"),
    "kappa1": (float, "kappa1, for Lemma 4.  [default: 1]"),
    "psi": (float, "The mean move of a prediction when m rows change."),
    "nu": (float, "The chance that dropping a row moves a prediction by more than e."),
    "inflation": (float, "How far the intervals are widened at each end."),
    "radius": (float, "Ridge: the largest norm of a row."),
    "label_bound": (float, "Ridge: the largest absolute label."),
    "penalty": (float, "Ridge: lambda, which is scikit-learn's alpha over n."),
    "attention_norm": (float, "Gamma: twice the norm of the key-query product."),
    "layers": (count, "The transformer's layers."),
}


def flags(names: Iterable[str]) -> str:
    return " ".join("--" + name.replace("_", "-") for name in names)


@click.command(
    params=[
        click.Option([flags([n])], type=kind, help=text) for n, (kind, text) in OPTIONS.items()
    ],
    epilog="Example: icj bound weighted-split --rows 1000 --ratio-bound 2 --target 0.12",
)
@click.argument("name", required=False)
@click.option("--rows", "-n", type=count, help="Training rows; for split, calibration rows.")
@click.option("--target", type=float, help="Ask how many rows bring the threshold down to this.")
@click.option("--max-failure", type=float, default=1.0, help="With --target: the failure allowed.")
def command(
    name: str | None, rows: int | None, target: float | None, max_failure: float, **options: Any
) -> None:
    """Show what the theorems guarantee for these numbers.

    With no NAME, show every bound that the numbers suffice for; with no numbers, list the bounds.
    """
    given = {option: value for option, value in options.items() if value is not None}
    asked = rows is not None or target is not None
    entries = {name: find(name)} if name else BOUNDS
    if name and asked:
        _require_fit(name, entries[name], given)
    elif given and not asked:
        raise InputError("Give --rows for the bound, or --target for the rows that it needs.")
    lines = []
    for label, entry in entries.items():
        if asked and entry.missing(given):
            continue
        lines += [f"{label}: {entry.about}", f"  Trust: {TRUST[entry.trust]}."]
        if not asked:
            lines.append(f"  Needs: {flags(['rows', *entry.missing({})])}")
        if rows is not None:
            lines.append(f"  With {rows:,} rows: {_evaluated(entry, rows, given, bool(name))}.")
        if target is not None:
            lines.append(f"  For {target:g}: {_needed(entry, target, max_failure, given)}.")
    click.echo("\n".join(lines))


def _require_fit(name: str, entry: Entry, given: dict[str, Any]) -> None:
    if missing := entry.missing(given):
        raise InputError(f"{name} also needs {flags(missing)}.")
    if unused := [option for option in given if option not in entry.options]:
        raise InputError(f"{name} does not use {flags(unused)}. It takes {flags(entry.options)}.")


def _evaluated(entry: Entry, rows: int, given: dict[str, Any], alone: bool) -> str:
    try:
        return str(entry.evaluate(rows, given))
    except TooFewRowsError:
        if alone:
            raise
        return "too few for this bound"


def _needed(entry: Entry, target: float, max_failure: float, given: dict[str, Any]) -> str:
    rows = entry.rows_needed(target, given, max_failure)
    if rows is None:
        return "no number of rows is enough"
    return f"{rows:,} rows are enough, and give {entry.evaluate(rows, given)}"
