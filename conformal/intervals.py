"""Prediction intervals, with their guarantee."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from conformal.arrays import Bools, Floats
from conformal.guarantee import Guarantee
from conformal.scores import Side


@dataclass(frozen=True)
class Intervals:
    """Closed intervals, one for each query. Endpoints may be infinite, but are never NaN."""

    lower: Floats
    upper: Floats
    alpha: float
    method: str
    guarantee: Guarantee
    effective_rows: float
    """How many independent, unweighted rows the calibration rows are worth."""
    pieces: list[Floats] | None = field(default=None, repr=False)
    """Full conformal only: each query's set as [K, 2] disjoint intervals, which `lower` and
    `upper` span."""
    index: Any = field(default=None, repr=False)
    side: Side = "both"

    def __len__(self) -> int:
        return len(self.lower)

    @property
    def infinite_share(self) -> float:
        """The fraction of intervals with an infinite endpoint on a requested side."""
        return float(find_infinite(self.lower, self.upper, self.side).sum() / max(len(self), 1))

    def to_frame(self) -> pd.DataFrame:
        """Columns `lower` and `upper`, under the queries' own index."""
        return pd.DataFrame({"lower": self.lower, "upper": self.upper}, index=self.index)


def find_infinite(lower: Floats, upper: Floats, side: Side) -> Bools:
    return (np.isinf(lower) & (side != "upper")) | (np.isinf(upper) & (side != "lower"))
