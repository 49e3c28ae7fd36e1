"""Dependent latent variables: the nodes of a random layered causal graph."""

import torch
import torch.nn.functional as F
from torch import Tensor

from icl.priors.causal.random_source import RandomSource

MAX_CLUSTERS = 128
LAYER_COUNT = 4


def standardize(values: Tensor) -> Tensor:
    """values [B, N, P] -> zero mean and unit variance over N; zeros for a constant column."""
    deviation, mean = torch.std_mean(values, 1, correction=0, keepdim=True)
    return (values - mean) / (deviation + 1e-4)


def select_columns(values: Tensor, indices: Tensor) -> Tensor:
    """values [B, N, P], indices [B, K] -> [B, N, K]."""
    return values.gather(2, indices[:, None].expand(-1, values.shape[1], -1))


def select_rows(values: Tensor, indices: Tensor) -> Tensor:
    """values [B, N, P], indices [B, K] -> [B, K, P]."""
    return values.gather(1, indices[..., None].expand(-1, -1, values.shape[2]))


def apply_activations(
    rng: RandomSource, values: Tensor, partners: Tensor, nonlinear_fraction: float | Tensor = 1.0
) -> Tensor:
    """A random function of each column of values [B, N, P]; some also use `partners` [B, N, P]."""
    B, _, P = values.shape
    shifted = values * rng.log_uniform(0.5, 3, B, 1, P) + 0.8 * rng.normal(B, 1, P)
    candidates = (
        shifted.tanh(),
        shifted.relu(),
        shifted.abs(),
        shifted.sin(),
        (shifted + 1) * partners,
        (shifted > 0).float(),
        values.maximum(partners),
    )
    is_nonlinear = rng.bernoulli(nonlinear_fraction, B, 1, P)
    selected = rng.integers(len(candidates), B, 1, P).masked_fill(~is_nonlinear, -1)
    for index, candidate in enumerate(candidates):
        values = torch.where(selected == index, candidate, values)
    return standardize(values).clamp(-6, 6)


def sample_nodes(rng: RandomSource, table_count: int, row_count: int, node_count: int) -> Tensor:
    """`node_count` nodes of each table's graph, in random order: [B, N, node_count]."""
    B, layer_width = table_count, node_count // 3 + 2
    nodes = _sample_graph(rng, _sample_clusters(rng, B, row_count), layer_width)
    # Roots are unobserved more often than other nodes, so that they act as confounders.
    is_root = torch.arange(nodes.shape[2], device=rng.device) < layer_width
    priority = rng.unit_uniform(B, nodes.shape[2]) + is_root * rng.unit_uniform(B, 1)
    observed = priority.argsort(1)[:, :node_count]
    return select_columns(nodes, observed.gather(1, rng.unit_uniform(B, node_count).argsort(1)))


def _sample_clusters(rng: RandomSource, table_count: int, row_count: int) -> Tensor:
    """Each row's cluster index [B, N], for clusters of unequal sizes."""
    position = rng.unit_uniform(table_count, row_count).pow(rng.uniform(1, 2, table_count, 1))
    cluster_count = rng.log_uniform(2, MAX_CLUSTERS, table_count, 1)
    return (position * cluster_count).long().clamp(max=MAX_CLUSTERS - 1)


def _sample_exogenous(rng: RandomSource, clusters: Tensor, width: int) -> Tensor:
    """Independent normal or uniform variables [B, N, width], some shared within a cluster."""
    B, N = clusters.shape
    is_uniform = rng.bernoulli(rng.uniform(-0.8, 1.3, B, 1, 1), B, 1, width)
    values = torch.where(is_uniform, rng.uniform(-1.73, 1.73, B, N, width), rng.normal(B, N, width))
    centers = select_rows(rng.normal(B, MAX_CLUSTERS, width), clusters)
    shared = rng.column_mask(values, 0.4, 1.3) * rng.uniform(0.2, 1.8, B, 1, width).clamp(max=1)
    return shared.sqrt() * centers + (1 - shared).sqrt() * values


def _sample_graph(rng: RandomSource, clusters: Tensor, width: int) -> Tensor:
    """Nodes [B, N, LAYER_COUNT * width]. Each depends mostly on a few nodes of earlier layers."""
    B = len(clusters)
    nodes = _sample_exogenous(rng, clusters, width)
    sparsity = rng.uniform(0.5, 3, B, 1, 1)
    importance = rng.log_normal(rng.uniform(0, 3, B, 1, 1), B, LAYER_COUNT * width, 1)
    nonlinear_fraction = rng.uniform(-0.3, 1, B, 1, 1)
    # Dominant noise makes the nodes independent, as in a designed experiment.
    is_independent = rng.bernoulli(0.2, B, 1, 1)
    noise_scale = rng.log_uniform(0.1, 2.5, B, 1, 1).masked_fill(is_independent, 30)
    for _ in range(LAYER_COUNT - 1):
        shape = (B, nodes.shape[2], 2 * width)
        weights = rng.normal(*shape) * rng.log_normal(sparsity, *shape) * importance[:, : shape[1]]
        values, partners = standardize(nodes @ F.normalize(weights, dim=1)).chunk(2, 2)
        noise = _sample_exogenous(rng, clusters, width) * rng.log_normal(0.7, B, 1, width)
        layer = apply_activations(rng, values, partners, nonlinear_fraction) + noise_scale * noise
        nodes = torch.cat([nodes, standardize(layer)], 2)
    return nodes
