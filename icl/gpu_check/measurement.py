"""One line of the check's output."""

import math
from typing import NamedTuple


class Measurement(NamedTuple):
    name: str
    value: float
    maximum: float = math.inf
    minimum: float = -math.inf

    @property
    def has_passed(self) -> bool:
        """False for NaN."""
        return bool(self.minimum <= self.value <= self.maximum)

    def __str__(self) -> str:
        limits = {"at least": self.minimum, "at most": self.maximum}
        labels = [f"{name} {limit:g}" for name, limit in limits.items() if math.isfinite(limit)]
        status = "ok" if self.has_passed else "MISSED"
        verdict = ", ".join([status, *labels]) if labels or not self.has_passed else ""
        return f"{self.name:<68}{self.value:>10.3g}  {verdict}".rstrip()
