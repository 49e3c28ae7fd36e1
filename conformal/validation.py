"""Validation of options and values. Each message names the parameter or row at fault."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from conformal.arrays import Bools, Floats
from conformal.errors import InputError


def check_fraction(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < 1):
        raise InputError(f"{name} must lie strictly between 0 and 1, such as 0.1; got {value!r}.")


def check_integer(name: str, value: Any, minimum: int = 1, maximum: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InputError(f"{name} must be an integer of at least {minimum}; got {value!r}.")
    if int(value) > maximum:
        raise InputError(f"{name} must be at most {maximum:,}; got {value!r}.")


def check_at_least(name: str, value: Any, minimum: float = 0) -> None:
    if not (isinstance(value, Real) and minimum <= float(value) < math.inf):
        raise InputError(f"{name} must be a finite number of at least {minimum:g}; got {value!r}.")


def check_positive(name: str, value: Any) -> None:
    if not (isinstance(value, Real) and 0 < float(value) < math.inf):
        raise InputError(f"{name} must be a finite number above 0; got {value!r}.")


def check_rows(good: Bools, values: Floats, what: str, remedy: str, names: Any = None) -> None:
    """Refuse the first row of `values` [N, ...] that is not `good` throughout."""
    if good.all():
        return
    where = np.unravel_index(good.argmin(), good.shape)
    row = where[0] if names is None else names[where[0]]
    shown = "NaN" if np.isnan(values[where]) else f"{values[where]:g}"
    raise InputError(f"{what} is {shown} in row {row}. {remedy}")


def check_finite_targets(y: Floats, names: Any = None) -> None:
    check_rows(np.isfinite(y), y, "The target", "Fill it in or drop the row.", names)


def check_same_order(**objects: Any) -> None:
    """Refuse pandas objects whose indexes hold the same labels in different orders.

    Pairing them by position and pairing them by label are both plausible, and they disagree.
    """
    indexed = [(name, value.index) for name, value in objects.items() if hasattr(value, "iloc")]
    for name, index in indexed[1:]:
        first_name, first = indexed[0]
        if len(index) != len(first) or index.equals(first):
            continue
        if index.isin(first).all() and first.isin(index).all():
            raise InputError(
                f"{first_name} and {name} have the same index labels in different orders. Pass "
                f"{name}.loc[{first_name}.index] to pair them by label, or {name}.to_numpy() to "
                "pair them by position."
            )


def check_levels(levels: Any) -> Floats:
    """Quantile levels as an array [L]."""
    values = np.atleast_1d(levels)
    if values.ndim != 1 or not len(values):
        raise InputError(f"levels must be a list such as [0.05, 0.5, 0.95]; got {levels!r}.")
    for value in values.tolist():
        check_fraction("Each level", value)
    if (np.diff(values) <= 0).any():
        raise InputError(f"levels must increase; got {values.tolist()}. Sort them, each once.")
    return np.asarray(values, dtype=np.float64)


def check_bounds(bounds: Any) -> tuple[float, float]:
    """The target's lower and upper bound, with None as infinity."""
    pair = (None, None) if bounds is None else bounds
    is_pair = isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2
    if not (is_pair and all(end is None or isinstance(end, Real) for end in pair)):
        raise InputError(f"bounds must be two numbers or None, such as (0, None); got {bounds!r}.")
    lower = -math.inf if pair[0] is None else float(pair[0])
    upper = math.inf if pair[1] is None else float(pair[1])
    if not lower < upper:
        raise InputError(f"The lower bound must be below the upper bound; got bounds={bounds!r}.")
    return lower, upper


def check_within_bounds(y: Floats, bounds: tuple[float, float], names: Any = None) -> None:
    remedy = f"That contradicts bounds={bounds}: widen the bounds, or correct the row."
    check_rows((bounds[0] <= y) & (y <= bounds[1]), y, "The target", remedy, names)


def format_some(items: Any, limit: int = 6) -> str:
    """The first items of a sequence, for a message."""
    shown = [item.item() if isinstance(item, np.generic) else item for item in items[:limit]]
    suffix = f" and {len(items) - limit:,} more" if len(items) > limit else ""
    return ", ".join(map(repr, shown)) + suffix
