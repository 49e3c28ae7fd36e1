"""Increasing maps of the target that reduce its skew: logarithmic within its range."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from conformal.arrays import Floats

CURVATURES = np.array([1e-6, 1, 4, 16, 64, 256, -0.6, -0.9, -0.97])
ANCHOR = 1.5
"""The normal score at which a prediction's two half-widths are measured."""


@dataclass(frozen=True)
class Warp:
    """log(1 + curvature u) for u in [0, 1], and its tangents beyond; then standardized."""

    low: float
    span: float
    curvature: float
    center: float = 0.0
    scale: float = 1.0

    @classmethod
    def fit(cls, y: Floats, curvature: float) -> Self:
        warp = cls(float(y.min()), float(np.ptp(y)) or 1.0, curvature)
        warped = warp.apply(y)
        return replace(warp, center=float(warped.mean()), scale=float(warped.std()) or 1.0)

    def apply(self, y: Floats) -> Floats:
        u, k = (y - self.low) / self.span, self.curvature
        inner = u.clip(0, 1)
        return (np.log1p(k * inner) / k + (u - inner) / (1 + k * inner) - self.center) / self.scale

    def invert(self, warped: Floats) -> Floats:
        v, k = warped * self.scale + self.center, self.curvature
        inner = v.clip(0, np.log1p(k) / k)
        curved = np.expm1(k * inner)
        return self.low + self.span * (curved / k + (v - inner) * (1 + curved))

    def summarize(self, mean: Floats, deviation: Floats) -> Floats:
        """A normal of the warped target -> [3, ...]: the median, and the scale on each side."""
        low, median, high = (self.invert(mean + z * deviation) for z in (-ANCHOR, 0, ANCHOR))
        return np.stack([median, (median - low) / ANCHOR, (high - median) / ANCHOR])


def find_least_skewed_curvature(y: Floats) -> float:
    skews = [abs(np.mean(Warp.fit(y, k).apply(y) ** 3)) for k in CURVATURES]
    return float(CURVATURES[np.argmin(skews + 0.02 * np.abs(np.log1p(CURVATURES)))])
