"""Synthetic regression tables whose columns are noisy nodes of a random causal graph."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from icl.options import require_sizes
from icl.priors.base import Batch
from icl.priors.causal.columns import observe_columns
from icl.priors.causal.functions import sample_factor, sample_relevance, sample_signal
from icl.priors.causal.graph import sample_nodes, select_columns, select_rows
from icl.priors.causal.layout import Layout, sample_layout
from icl.priors.causal.random_source import RandomSource
from icl.priors.causal.target import sample_target

MIN_NODE_CORRELATION = 0.4
"""A node is a target only if a column correlates with it; pure noise would waste the table."""


@dataclass(frozen=True)
class CausalTables:
    """Tables of `dim` columns, in random order, with numbers, categories and missing values.

    The target is another node of the graph, or a random function of the columns. Noise is not
    additive, so `Batch.signal` equals `Batch.y`.
    """

    dim: int

    def __post_init__(self) -> None:
        require_sizes(self, "dim")

    def sample(self, batch: int, rows: int, generator: torch.Generator) -> Batch:
        """x [batch, rows, dim] is finite or NaN; y [batch, rows] is finite."""
        rng = RandomSource(generator)
        nodes = sample_nodes(rng, batch, rows, self.dim + 2)
        latent, hidden_node, target_node = nodes.split([self.dim, 1, 1], 2)
        layout = sample_layout(rng, batch, self.dim)
        x, causes = observe_columns(rng, latent, layout)
        y = _sample_labels(rng, causes, layout, hidden_node, target_node)

        row_indices = _sample_row_indices(rng, causes[..., 0])
        column_indices = rng.unit_uniform(batch, self.dim).argsort(1)
        x = select_columns(select_rows(x, row_indices), column_indices)
        y = y[..., 0].gather(1, row_indices)
        return Batch(x, y, y)


def _sample_labels(
    rng: RandomSource, causes: Tensor, layout: Layout, hidden_node: Tensor, target_node: Tensor
) -> Tensor:
    """causes [B, N, P] and two unobserved nodes [B, N, 1] -> y [B, N, 1]."""
    B = len(causes)
    correlation = (causes * target_node).mean(1, keepdim=True).abs().amax(2, keepdim=True)
    is_node_target = rng.bernoulli(0.45, B, 1, 1) & (correlation > MIN_NODE_CORRELATION)

    extra_cause = torch.where(rng.bernoulli(0.25, B, 1, 1), hidden_node, causes[..., :1])
    causes = torch.cat([causes, extra_cause], 2)
    relevance = sample_relevance(rng, is_eligible=F.pad(layout.offset, (0, 1)) == 0)
    signal = torch.where(is_node_target, target_node, sample_signal(rng, causes, relevance))
    return sample_target(rng, signal, sample_factor(rng, causes, relevance), is_node_target)


def _sample_row_indices(rng: RandomSource, column: Tensor) -> Tensor:
    """column [B, N] -> row indices [B, N].

    Some tables are roughly sorted by `column`, so that queries extrapolate. Some repeat rows.
    """
    B, N = column.shape
    direction = rng.bernoulli(0.08, B, 1) * rng.normal(B, 1).sign()
    jitter = rng.log_uniform(0.05, 1.5, B, 1) * rng.normal(B, N)
    indices = (direction * column + jitter).argsort(1)
    duplicate_rate = rng.bernoulli(0.05, B, 1) * rng.uniform(0.02, 0.5, B, 1)
    duplicates = indices.gather(1, rng.integers(N, B, N))
    return torch.where(rng.bernoulli(duplicate_rate, B, N), duplicates, indices)
