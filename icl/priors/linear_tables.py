"""Linear data sets with the habits of real tables."""

import math
from dataclasses import dataclass

import torch

from icl.options import require_sizes
from icl.priors.base import Batch, normal, uniform

FACTORS = 3


@dataclass(frozen=True)
class LinearTables:
    """Up to `dim` correlated columns of uneven relevance, under slight to overwhelming noise.

    Train on it with a network that standardises its context, so that units do not matter.
    """

    dim: int

    def __post_init__(self) -> None:
        require_sizes(self, "dim")

    def sample(self, batch: int, rows: int, generator: torch.Generator) -> Batch:
        loadings = normal(generator, batch, FACTORS, self.dim) * uniform(
            generator, 0, 1, batch, FACTORS, 1
        )
        x = normal(generator, batch, rows, self.dim)
        x = x + normal(generator, batch, rows, FACTORS) @ loadings
        columns = torch.arange(self.dim, device=x.device)
        x = x * (columns <= uniform(generator, 0, self.dim, batch, 1, 1))
        beta = normal(generator, batch, 1, self.dim) * normal(generator, batch, 1, self.dim).abs()
        signal = (beta * x).sum(-1)
        signal = signal / signal.std(dim=1, keepdim=True)
        noise = uniform(generator, math.log(0.05), math.log(3), batch, 1).exp()
        return Batch(x, signal + noise * normal(generator, batch, rows), signal)
