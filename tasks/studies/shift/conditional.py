"""Miscoverage given the training set, in a problem that meets every bound's assumptions.

Under P, x is uniform on [-1, 1]; under Q its density is multiplied by 1 + x. Given x, y is uniform
on SLOPE x +- half_width(x), so |y| <= 1. The learner is ridge with no intercept.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.bounds.dkw import deviation
from tasks.benchmark.trials import Dataset, QuerySet, Trial
from tasks.engine.steps import Label, step

SLOPE, PENALTY, FOLDS = 0.3, 1.0, 10
RATIO_BOUND, RATIO_NORM = 2.0, (4 / 3) ** 0.5
DENSITY = 1 / (2 * 0.4)
"""The largest density of y given x."""
# Miscoverage at x is exact; Gauss-Legendre quadrature averages it over x.
NODES, NODE_WEIGHTS = np.polynomial.legendre.leggauss(24)


def half_width(x: Floats) -> Floats:
    return 0.55 + 0.15 * x


def ratio(X: Floats) -> Floats:
    return 1 + X[:, 0]


@dataclass(frozen=True)
class Variant:
    method: str
    weighted: bool = False
    """Whether it is weighted, and tested under Q."""
    confident: bool = False
    """Whether it is given delta."""
    inflated: bool = False


VARIANTS = {
    "split": Variant("split"),
    "split with delta": Variant("split", confident=True),
    "weighted split": Variant("split", weighted=True),
    "weighted split with delta": Variant("split", weighted=True, confident=True),
    "J+": Variant("jackknife+"),
    "inflated J+": Variant("jackknife+", inflated=True),
    "JAW": Variant("jackknife+", weighted=True),
    "CV+": Variant("cv+"),
    "full": Variant("full"),
    "inflated full": Variant("full", inflated=True),
    "weighted full": Variant("full", weighted=True),
}


def _draw_rows(row_count: int, seed: int, index: int) -> tuple[Floats, Floats]:
    rng = np.random.default_rng([seed, row_count, index])
    x = rng.uniform(-1, 1, row_count)
    return x[:, None], SLOPE * x + half_width(x) * rng.uniform(-1, 1, row_count)


def _compute_coverage(lower: Floats, upper: Floats) -> Floats:
    endpoints = (np.stack([lower, upper]) - SLOPE * NODES) / half_width(NODES)
    return np.asarray(np.maximum(np.diff(endpoints.clip(-1, 1), axis=0)[0], 0) / 2)


@dataclass(frozen=True)
class BoundedTrials(Dataset):
    """Each trial is tested at the quadrature nodes, once for each variant of `method`."""

    row_count: int
    method: str
    delta: float
    inflation: float
    seed: int

    def draw_trial(self, index: int) -> Trial:
        query_sets = [
            QuerySet(
                NODES[:, None],
                None,
                {"variant": name},
                compute_coverage=_compute_coverage,
                row_weights=NODE_WEIGHTS * (ratio(NODES[:, None]) if variant.weighted else 1),
                options={
                    "likelihood_ratio": ratio if variant.weighted else None,
                    "delta": self.delta if variant.confident else None,
                    "ratio_bound": RATIO_BOUND if variant.weighted and variant.confident else None,
                    "inflation": self.inflation * variant.inflated,
                },
            )
            for name, variant in VARIANTS.items()
            if variant.method == self.method
        ]
        return Trial(index, 0, *_draw_rows(self.row_count, self.seed, index), query_sets)


@step
def measure_deviations(name: Label, row_count: int, trial_count: int, seed: int) -> pd.DataFrame:
    """Each training set's weighted DKW deviation, with x itself as the score."""
    samples = (_draw_rows(row_count, seed, index)[0] for index in range(trial_count))
    # The distribution function of x under Q is (1 + x)^2 / 4.
    values = [deviation((1 + X[:, 0]) ** 2 / 4, ratio(X)) for X in samples]
    return pd.DataFrame({"rows": row_count, "value": values})
