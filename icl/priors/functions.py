"""The five function classes of the ICJ+ paper (its Table 3): x ~ N(0, I), y = g(x) + noise."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from conformal.arrays import Floats
from conformal.validation import check_at_least
from icl.options import require_sizes
from icl.priors.base import Batch, normal

Functions = Callable[[Tensor], Tensor]
"""B functions at once: [B, N, P] -> [B, N]."""


@dataclass(frozen=True)
class FunctionClass:
    """A distribution over functions g, observed with Gaussian noise."""

    dim: int
    noise: float = 0.15
    scaled: bool = True
    """Divide g by sqrt(dim), so that its variance does not grow with the dimension."""

    def __post_init__(self) -> None:
        require_sizes(self, "dim")
        check_at_least("noise", self.noise)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        """`count` functions, before scaling."""
        raise NotImplementedError

    @property
    def gain(self) -> float:
        return 1 / math.sqrt(self.dim) if self.scaled else 1.0

    def sample(self, batch: int, rows: int, generator: torch.Generator) -> Batch:
        x = normal(generator, batch, rows, self.dim)
        signal = self.gain * self.draw(batch, generator)(x)
        return Batch(x, signal + self.noise * normal(generator, batch, rows), signal)

    def instance(self, seed: int) -> Callable[[Floats], Floats]:
        """One function of the class: [N, P] -> [N], free of noise."""
        function = self.draw(1, torch.Generator().manual_seed(seed))

        def evaluate(X: Floats) -> Floats:
            return (self.gain * function(torch.tensor(X, dtype=torch.float64)[None]))[0].numpy()

        return evaluate


class Linear(FunctionClass):
    """g(x) = beta . x ** power."""

    power: ClassVar[int] = 1

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        beta = normal(generator, count, 1, self.dim)
        return lambda x: (beta * x**self.power).sum(-1)


class Quadratic(Linear):
    power = 2


class Cubic(Linear):
    power = 3


@dataclass(frozen=True)
class Relu(FunctionClass):
    """g(x) = sum_k a_k max(0, beta_k . x), with a_k ~ N(0, 2 / hidden)."""

    hidden: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        require_sizes(self, "hidden")

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        beta = normal(generator, count, self.dim, self.hidden)
        a = normal(generator, count, self.hidden, 1) * math.sqrt(2 / self.hidden)
        return lambda x: ((x @ beta.to(x)).relu() @ a.to(x)).squeeze(-1)


@dataclass(frozen=True)
class Sinusoid(FunctionClass):
    """g(x) = A beta . sin(f x + theta), with scalars A, f ~ N(0, spread ** 2)."""

    spread: float = 1.5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_at_least("spread", self.spread)

    def draw(self, count: int, generator: torch.Generator) -> Functions:
        beta, theta = normal(generator, 2, count, 1, self.dim)
        amplitude, frequency = self.spread * normal(generator, 2, count, 1, 1)
        return lambda x: (amplitude * beta * torch.sin(frequency * x + theta)).sum(-1)
