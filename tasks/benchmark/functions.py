"""Synthetic data sets, drawn from a function class or any other prior."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
from scipy.special import ndtr
lazy import torch

from conformal.arrays import Floats
from tasks.benchmark.priors import PriorSpec
from tasks.benchmark.trials import Dataset, QuerySet, Trial
from tasks.engine.steps import seed_for

type Regime = Literal["in-sample", "extrapolation"]
GRID_LIMIT = 3.5


def create_extrapolation_grid(query_count: int, dim: int, rng: np.random.Generator) -> Floats:
    """[Q, P] on [-3.5, 3.5]: denser near zero, with each column in an order of its own."""
    values = GRID_LIMIT * np.sinh(2 * np.linspace(-1, 1, query_count)) / np.sinh(2)
    return rng.permuted(np.tile(values[:, None], dim), axis=0)


def create_exact_queries(X: Floats, signal: Floats, noise: float, **options: Any) -> QuerySet:
    """Queries whose Gaussian noise is integrated out, so that coverage has no sampling error."""
    return QuerySet(X, None, compute_coverage=partial(_integrate_noise, signal, noise), **options)


def _integrate_noise(signal: Floats, noise: float, lower: Floats, upper: Floats) -> Floats:
    below, above = ndtr((np.stack([lower, upper]) - signal) / noise)
    return np.asarray(np.maximum(above - below, 0))


@dataclass(frozen=True)
class FunctionTrials(Dataset):
    """Trials take the instances in turn, so that the first few already span them."""

    prior: PriorSpec
    instance_count: int
    row_count: int
    query_count: int
    regimes: tuple[Regime, ...]
    seed: int

    @cached_property
    def _names(self) -> tuple[object, ...]:
        return self.seed, self.prior.name, self.prior.dim

    def draw_trial(self, index: int) -> Trial:
        if self.prior.has_instances():
            X, y, _ = self.draw_rows(index, "context")
            instance = index % self.instance_count
            tests = [self.draw_rows(index, regime)[:2] for regime in self.regimes]
        else:
            generator = torch.Generator().manual_seed(seed_for(*self._names, index))
            batch = self.prior.build().sample(1, self.row_count + self.query_count, generator)
            (X, queries), (y, targets) = (
                np.split(tensor[0].double().numpy(), [self.row_count]) for tensor in batch[:2]
            )
            instance, tests = index, [(queries, targets)]
        query_sets = [
            # Rows on the grid are not exchangeable with the context.
            QuerySet(*test, {"regime": regime}, has_guarantee=regime == "in-sample")
            for regime, test in zip(self.regimes, tests, strict=True)
        ]
        seed = seed_for(*self._names, "plan", index)
        return Trial(index, seed, X, y, query_sets, {"instance": instance})

    def draw_rows(self, index: int, part: str) -> tuple[Floats, Floats, Floats]:
        """X, y and y without its noise, for a regime's test rows or for the "context"."""
        prior, dim = self.prior.build(), self.prior.dim
        count = self.row_count if part == "context" else self.query_count
        rng = np.random.default_rng([seed_for(*self._names, part), index])
        if part == "extrapolation":
            X = create_extrapolation_grid(count, dim, rng)
        else:
            X = rng.standard_normal((count, dim))
        function = prior.instance(seed_for(*self._names, "instance", index % self.instance_count))
        signal = function(X)
        return X, signal + prior.noise * rng.standard_normal(count), signal
