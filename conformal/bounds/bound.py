"""The form that all bounds share, the checks on their arguments, and their inversion in n."""

import inspect
from bisect import bisect_left
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any

from conformal.errors import InputError
from conformal.validation import check_at_least, check_fraction, check_integer, check_positive

MOST_ROWS = 10**18


@dataclass(frozen=True)
class Bound:
    """The subject exceeds `threshold` for at most a share `failure` of the training sets."""

    threshold: float
    failure: float = 0.0
    subject: str = "miscoverage"
    ceiling: float = 1.0
    """What the subject cannot exceed anyway."""

    @property
    def vacuous(self) -> bool:
        return bool(self.threshold >= self.ceiling or self.failure >= 1)

    def __str__(self) -> str:
        text = f"{self.subject} <= {self.threshold:.6g}"
        if self.failure:
            text += f", except with probability {self.failure:.6g}"
        return text + " (vacuous: it promises nothing)" * self.vacuous


_RULES: dict[str, Callable[[str, Any], None]] = {
    **dict.fromkeys(("alpha", "delta", "epsilon"), check_fraction),
    **dict.fromkeys(("n", "m", "features", "layers"), check_integer),
    "folds": partial(check_integer, minimum=2),
    **dict.fromkeys(
        ("ratio_bound", "ratio_norm", "kappa_ratio"), partial(check_at_least, minimum=1)
    ),
    **dict.fromkeys(("psi", "nu", "beta", "attention_norm"), check_at_least),
}


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Check numbers by name: one word means one thing throughout. Most must be positive."""
    for name, value in arguments.items():
        if value is not None and name != "learner":
            _RULES.get(name, check_positive)(name, value)


def checked[**Arguments, Result](
    function: Callable[Arguments, Result],
) -> Callable[Arguments, Result]:
    signature = inspect.signature(function)

    @wraps(function)
    def wrapper(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        check_arguments(signature.bind(*args, **kwargs).arguments)
        try:
            return function(*args, **kwargs)
        except (OverflowError, ZeroDivisionError) as error:
            raise InputError("These numbers are too extreme to evaluate in floats.") from error

    return wrapper


class TooFewRowsError(InputError):
    """A bound is not defined for so few rows."""


def require_more_rows(n: int, than: int, what: str) -> None:
    if n <= than:
        raise TooFewRowsError(f"This bound needs more rows than {what}; got n={n}.")


def rows_needed(
    bound: Callable[..., Bound], target: float, max_failure: float = 1.0, **options: Any
) -> int | None:
    """The fewest rows at which the bound is not vacuous and its threshold is at most `target`.

    None if no number up to 10^18 is enough. The bound must improve as rows are added.
    """
    check_positive("target", target)
    check_positive("max_failure", max_failure)

    def enough(n: int) -> bool:
        try:
            result = bound(n, **options)
        except TooFewRowsError:
            return False
        sure = result.failure <= max_failure * (1 + 1e-12)
        return result.threshold <= target and sure and not result.vacuous

    # Doubling keeps the special functions within the range where they are accurate.
    high = 1
    while not enough(high):
        if high >= MOST_ROWS:
            return None
        high *= 2
    return bisect_left(range(high), True, lo=high // 2 + 1, key=enough) if high > 1 else 1
