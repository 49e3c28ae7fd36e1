"""What every prior offers."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Batch(NamedTuple):
    """B data sets of N rows each."""

    x: Tensor  # [B, N, P]
    y: Tensor  # [B, N]
    signal: Tensor  # [B, N], y without its noise


class Prior(Protocol):
    """A distribution over data sets: a frozen dataclass whose fields are its options."""

    @property
    def dim(self) -> int: ...

    def sample(self, batch: int, rows: int, generator: torch.Generator) -> Batch:
        """Fresh data sets, on the generator's device."""
        ...


def normal(generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)


def uniform(generator: torch.Generator, low: float, high: float, *shape: int) -> Tensor:
    unit = torch.rand(shape, generator=generator, dtype=torch.float32, device=generator.device)
    return low + (high - low) * unit
