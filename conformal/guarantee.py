"""What is proved about a set of intervals."""

import math
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True)
class Claim:
    """The data of a guarantee."""

    method: str
    alpha: float
    coverage: float | None = None
    """The proved minimum coverage, or None where there is no theorem."""
    delta: float | None = None
    weighted: bool = False
    grouped: bool = False
    stratified: bool = False
    pretrained: bool = False
    """Whether any part of the model was fitted beforehand, on rows that are unknown here."""
    approximations: tuple[str, ...] = ()
    """What stands between the theorem and these intervals, such as an estimated ratio."""

    @property
    def approximate(self) -> bool:
        return self.coverage is not None and bool(self.approximations)

    def format_sentence(self) -> str:
        nominal, reasons = _format_percent(1 - self.alpha), " and ".join(self.approximations)
        if self.coverage is None:
            name = "weighted " * self.weighted + self.method + " with groups" * self.grouped
            text = f"No guarantee for {name} at this level; it aims at {nominal} coverage."
            return text + f" That aim is approximate, since {reasons}." * bool(reasons)
        text = f"Covers at least {_format_percent(self.coverage)} of new rows"
        text += " from new groups (each group counted equally)" * self.grouped
        text += " within each stratum" * self.stratified
        if self.delta is not None:
            text += f" for {_format_percent(1 - self.delta)} of training sets"
        else:
            is_loose = self.coverage < 1 - self.alpha - 1e-12
            text += f", typically {nominal}," * is_loose + " on average"
        if self.weighted:
            text += ", if only the features have shifted, and by the given likelihood ratio."
        elif self.grouped:
            text += ", if those groups are drawn like the training groups."
        else:
            text += ", if they are drawn like the training rows."
        if self.pretrained:
            text += " The rows given to fit must be new to the pretrained model."
        return text + f" This is approximate, since {reasons}." * bool(reasons)


class Guarantee(str):
    """A sentence that also has the attributes of its `Claim`, such as `coverage`."""

    claim: Claim

    def __new__(cls, claim: Claim) -> Self:
        guarantee = super().__new__(cls, claim.format_sentence())
        guarantee.claim = claim
        return guarantee

    def __getnewargs__(self) -> tuple[Claim]:  # type: ignore[override]
        return (self.claim,)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.claim, name)


def _format_percent(fraction: float) -> str:
    """Rounded down, so that it never overstates a guarantee."""
    digits = 1 if fraction < 0.99 else 4
    return f"{math.floor(fraction * 10 ** (digits + 2) + 1e-6) / 10**digits:g}%"
