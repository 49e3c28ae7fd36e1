"""The interface between the batching engine and a package."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from scipy.special import ndtr
from torch import Tensor

from conformal.arrays import Floats

LEVELS: tuple[float, ...] = tuple(ndtr(np.linspace(-2.75, 2.75, 23)).tolist())
"""Evenly spaced in normal scores, from 0.3% to 99.7%."""


class Member(NamedTuple):
    """One preprocessed copy of a context, on the device."""

    x: Tensor  # [N, P]
    y: Tensor  # [N]
    metadata: Any = None


class Context(Protocol):
    members: Sequence[Member]

    def transform_queries(self, X: Floats) -> list[Tensor]:
        """The queries [Q, P] of each member. No row affects another."""
        ...

    def combine_outputs(self, X: Floats, outputs: Sequence[Tensor]) -> Floats:
        """Each member's output at X -> [Q, 1 + L]: the mean, then the quantiles at `LEVELS`."""
        ...


class Backend(Protocol):
    """A loaded network, and its package's preprocessing."""

    device: torch.device
    max_rows: int
    supports_batches: bool
    """Whether members of equal shape can share a forward pass."""

    def fit_context(self, X: Floats, y: Floats) -> Context:
        """Fit the preprocessing. Equal arguments give equal contexts."""
        ...

    def encode_members(self, members: Sequence[Member]) -> Any:
        """The key-value cache of B members of equal shape."""
        ...

    def decode_queries(self, cache: Any, members: Sequence[Member], queries: Tensor) -> Tensor:
        """queries [B, Q, P] -> outputs [B, Q, ...]."""
        ...
