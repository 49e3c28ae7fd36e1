"""Robust statistics of context columns. The leading axes, written `...`, are arbitrary."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

WINSORIZING_FACTOR = 10
"""Deviations from the median are capped at this multiple of their mean."""


def compress_tails(values: Tensor) -> Tensor:
    """Nearly the identity within [-2, 2], and logarithmic far outside it."""
    return 3 * torch.asinh(values / 3)


def expand_tails(values: Tensor) -> Tensor:
    """The inverse of `compress_tails`."""
    return 3 * torch.sinh(values / 3)


def replace_missing(values: Tensor) -> Tensor:
    """Non-finite values become +inf, so that they sort last and compare equal to each other."""
    return values.nan_to_num(math.inf, math.inf, math.inf).contiguous()


class Distribution(NamedTuple):
    """The empirical distribution of N context values."""

    sorted_values: Tensor  # [..., N], with +inf for missing values
    observed_count: Tensor  # [..., 1]
    median: Tensor  # [..., 1]
    scale: Tensor  # [..., 1], 0 for a constant column

    def standardize(self, values: Tensor) -> Tensor:
        """values [..., R] -> unitless values with compressed tails; 0 if the column is constant."""
        divisor = self.scale.masked_fill(self.scale == 0, math.inf)
        return compress_tails((values - self.median) / divisor).float().nan_to_num(0)

    def find_ties(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """values [..., R] -> the start and stop [..., R] of their ties in `sorted_values`."""
        values = replace_missing(values)
        start = torch.searchsorted(self.sorted_values, values)
        return start, torch.searchsorted(self.sorted_values, values, right=True)

    def compute_ranks(self, start: Tensor, stop: Tensor) -> Tensor:
        """The result of `find_ties` -> mid-ranks [..., R] in (0, 1), and 0.5 for missing values."""
        ranks = (start + stop + 1) / (2 * self.observed_count + 2)
        return ranks.masked_fill(stop > self.observed_count, 0.5)

    def count_distinct(self) -> Tensor:
        """[..., 1]. All missing values count as one."""
        values = self.sorted_values
        return 1 + (values[..., 1:] != values[..., :-1]).sum(-1, keepdim=True)


def fit_distribution(sorted_values: Tensor) -> Distribution:
    """sorted_values [..., N], with +inf for missing values.

    Sums run in sorted order, so the result is exactly independent of the order of the rows.
    """
    is_missing = sorted_values == math.inf
    observed_count = (~is_missing).sum(-1, keepdim=True)
    count = observed_count.clamp(min=1)
    lower, upper = sorted_values.gather(-1, (count - 1) // 2), sorted_values.gather(-1, count // 2)
    median = (lower + (upper - lower) / 2).nan_to_num(0)

    # The scale is a winsorized mean of the non-zero deviations. Counting zeros would make every
    # value of a sparse column an outlier.
    deviations = (sorted_values - median).abs().masked_fill(is_missing, 0)
    nonzero_count = (deviations > 0).sum(-1, keepdim=True).clamp(min=1)
    terms = deviations / nonzero_count
    total = terms.sum(-1, keepdim=True)
    for _ in range(2):
        total = terms.minimum(total / nonzero_count * WINSORIZING_FACTOR).sum(-1, keepdim=True)
    # These factors give about the standard deviation, for normal values and for rare indicators.
    scale = 1.25 * total * (nonzero_count.to(total.dtype) / count).sqrt()
    return Distribution(sorted_values, observed_count, median, scale)
