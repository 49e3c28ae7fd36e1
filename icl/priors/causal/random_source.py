"""Batched random variables from one generator, on its device."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from icl.priors.base import normal


@dataclass(frozen=True)
class RandomSource:
    """The trailing arguments of each sampling method are the shape of its result."""

    generator: torch.Generator

    @property
    def device(self) -> torch.device:
        return self.generator.device

    def normal(self, *shape: int) -> Tensor:
        return normal(self.generator, *shape)

    def unit_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self.generator, dtype=torch.float32, device=self.device)

    def uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * self.unit_uniform(*shape)

    def log_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return self.uniform(math.log(low), math.log(high), *shape).exp()

    def log_normal(self, sigma: float | Tensor, *shape: int) -> Tensor:
        return (sigma * self.normal(*shape)).exp()

    def bernoulli(self, probability: float | Tensor, *shape: int) -> Tensor:
        """Booleans. A `probability` outside [0, 1] acts as the nearer bound."""
        return self.unit_uniform(*shape) < probability

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)

    def choice(self, weights: Tensor, count: int) -> Tensor:
        """weights [B, P] -> `count` indices [B, count], with replacement."""
        # Unlike torch.multinomial, this has no input validation that could abort a CUDA run.
        cumulative = weights.cumsum(1)
        thresholds = cumulative[:, -1:] * self.unit_uniform(len(weights), count)
        return torch.searchsorted(cumulative, thresholds).clamp(max=weights.shape[1] - 1)

    def column_mask(self, like: Tensor, table_fraction: float, max_rate: float) -> Tensor:
        """like [B, N, P] -> booleans [B, 1, P].

        `table_fraction` of the tables select columns, each at a uniform rate below `max_rate`.
        """
        B, _, P = like.shape
        rate = self.bernoulli(table_fraction, B, 1, 1) * self.uniform(0, max_rate, B, 1, 1)
        return self.bernoulli(rate, B, 1, P)
