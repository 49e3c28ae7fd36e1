"""Which columns jointly encode one variable.

A one-hot category spans a run of indicator columns. An imputed number spans two columns: its
values and its missing indicator. The first column of a run is its leader.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from icl.priors.causal.random_source import RandomSource


class Layout(NamedTuple):
    """All fields are [B, 1, P]."""

    leader: Tensor
    """The index of the first column of this column's run."""
    offset: Tensor
    """This column's index within its run."""
    run_length: Tensor
    is_one_hot: Tensor
    is_imputed: Tensor

    def broadcast_leaders(self, values: Tensor) -> Tensor:
        """values [B, N, P] -> each column replaced by its leader."""
        return values.gather(2, self.leader.expand_as(values))


def sample_layout(rng: RandomSource, table_count: int, column_count: int) -> Layout:
    """Single columns first, then imputed pairs, then one-hot runs of geometric lengths."""
    B, P = table_count, column_count
    index = torch.arange(P, device=rng.device).expand(B, 1, P)
    # One-hot encoding is the usual reason for a wide table.
    has_one_hot = rng.bernoulli(min(0.6, 0.15 + P / 80), B, 1, 1)
    one_hot_start = P - (has_one_hot * rng.uniform(0.2, 1, B, 1, 1) * P).long()
    imputed_fraction = rng.bernoulli(0.12, B, 1, 1) * rng.uniform(0.1, 0.8, B, 1, 1)
    imputed_start = one_hot_start - 2 * (imputed_fraction * (one_hot_start // 2)).ceil().long()
    is_imputed = (imputed_start <= index) & (index < one_hot_start)

    mean_length = rng.log_uniform(3, 6 + P / 6, B, 1, 1)
    continues_one_hot = (index > one_hot_start) & rng.bernoulli(1 - 1 / mean_length, B, 1, P)
    continues_run = continues_one_hot | (is_imputed & ((index - imputed_start) % 2 == 1))
    leader = index.masked_fill(continues_run, 0).cummax(2).values
    run_length = torch.searchsorted(leader, leader, right=True) - leader
    return Layout(leader, index - leader, run_length, index >= one_hot_start, is_imputed)
