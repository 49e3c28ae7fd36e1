"""Synthetic shifts of x ~ N(0, 1), with known likelihood ratios."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from conformal.arrays import Floats
from tasks.benchmark.functions import create_exact_queries
from tasks.benchmark.priors import PriorSpec
from tasks.benchmark.trials import Dataset, Trial
from tasks.engine.steps import seed_for

UNWEIGHTED, KNOWN = "none", "true"
"""Values of the column `weighting`. Any other names the classifier that estimated the weights."""
CAP = 2.0
GRID = np.linspace(-12, 12, 24_001)


@dataclass(frozen=True)
class Tilt:
    """w(x) = exp(strength x), which makes Q = N(strength, 1). If bounded, w is flat beyond CAP."""

    strength: float
    bounded: bool

    @property
    def name(self) -> str:
        return "no shift" if not self.strength else "bounded" if self.bounded else "unbounded"

    def __call__(self, X: Floats) -> Floats:
        return np.exp(self.strength * (np.minimum(X[:, 0], CAP) if self.bounded else X[:, 0]))

    @cached_property
    def _distribution(self) -> Floats:
        density = self(GRID[:, None]) * np.exp(-(GRID**2) / 2)
        return np.asarray((density.cumsum() - density / 2) / density.sum())

    def draw(self, count: int, rng: np.random.Generator) -> Floats:
        """[count, 1] from Q: one from each of `count` equally likely strata, in random order."""
        levels = (rng.permutation(count) + rng.uniform(size=count)) / count
        return np.asarray(np.interp(levels, self._distribution, GRID))[:, None]


@dataclass(frozen=True)
class ShiftTrials(Dataset):
    """Each trial has its own function of the class, and `query_count` rows under each tilt."""

    prior: PriorSpec
    tilts: list[Tilt]
    row_count: int
    query_count: int
    seed: int
    query_limit: int | None = None
    """Keeps only the first queries of each tilt."""

    def draw_trial(self, index: int) -> Trial:
        prior, seed = self.prior.build(), seed_for(self.seed, "shift", index)
        rng, function = np.random.default_rng([seed, 2]), prior.instance(seed)
        X = rng.normal(size=(self.row_count, 1))
        y = function(X) + prior.noise * rng.normal(size=self.row_count)
        query_sets = []
        for tilt in self.tilts:
            queries = tilt.draw(self.query_count, rng)[: self.query_limit]
            signal = function(queries)
            for weighting in (UNWEIGHTED, KNOWN) if tilt.strength else (UNWEIGHTED,):
                query_sets.append(
                    create_exact_queries(
                        queries,
                        signal,
                        prior.noise,
                        labels={
                            "dataset": tilt.name,
                            "strength": tilt.strength,
                            "weighting": weighting,
                        },
                        has_guarantee=weighting == KNOWN or not tilt.strength,
                        options={"likelihood_ratio": tilt} if weighting == KNOWN else {},
                    )
                )
        return Trial(index, seed, X, y, query_sets)
