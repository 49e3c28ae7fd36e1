"""Random regression functions: a mixture of six families over columns of unequal relevance.

Each family maps standardized causes [B, N, P] and their relevance [B, 1, P] to [B, N, 1].
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from icl.priors.causal.graph import apply_activations, select_columns, standardize
from icl.priors.causal.random_source import RandomSource

FOURIER_FEATURE_COUNT = 64
HIDDEN_UNIT_COUNT = 12
TREE_COUNT = 12
MAX_TREE_DEPTH = 4


def sample_relevance(rng: RandomSource, is_eligible: Tensor) -> Tensor:
    """is_eligible [B, 1, P] -> non-negative weights [B, 1, P] of unit norm, often sparse."""
    B, _, P = is_eligible.shape
    is_irrelevant = rng.bernoulli(rng.uniform(-0.6, 0.9, B, 1, 1), B, 1, P)
    logits = rng.uniform(0, 1.8, B, 1, 1) * rng.normal(B, 1, P) - 12 * is_irrelevant
    return F.normalize(logits.masked_fill(~is_eligible, -100).softmax(2), dim=2)


def sample_signal(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    """A standardized mixture [B, N, 1], in which one or two families usually dominate."""
    B = len(causes)
    logits_by_family = {
        _sample_linear: 1.6,
        _sample_additive: 0.5,
        _sample_gaussian_process: 0.4,
        _sample_network: 0.0,
        _sample_interaction: -0.3,
        _sample_trees: -0.2,
    }
    components = torch.cat([family(rng, causes, relevance) for family in logits_by_family], 2)
    spread = rng.uniform(0.7, 3, B, 1, 1)
    logits = [mean + spread * rng.normal(B, 1, 1) for mean in logits_by_family.values()]
    weights = torch.cat(logits, 2).softmax(2)
    return standardize((standardize(components) * weights).sum(2, keepdim=True))


def sample_factor(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    """A function of one relevant column, or a linear projection of all: [B, N, 1]."""
    B = len(causes)
    column = select_columns(causes, rng.choice(relevance[:, 0], 1))
    column = apply_activations(rng, column, column, nonlinear_fraction=0.5)
    return torch.where(rng.bernoulli(0.55, B, 1, 1), column, _sample_linear(rng, causes, relevance))


def _sample_linear(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    coefficients = relevance * rng.normal(*relevance.shape)
    return standardize((causes * coefficients).sum(2, keepdim=True))


def _sample_additive(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    B, _, P = causes.shape
    frequency = rng.log_uniform(0.4, 2.5, B, 1, 1)
    smooth = torch.zeros_like(causes)
    for harmonic in (1, 2, 4):
        angles = causes * (harmonic * frequency * rng.normal(B, 1, P))
        amplitude = rng.normal(B, 1, P) / harmonic**1.5
        smooth += amplitude * (angles + rng.uniform(0, math.tau, B, 1, P)).sin()
    piecewise = apply_activations(rng, causes, causes) * rng.normal(B, 1, P)
    is_smooth = rng.bernoulli(rng.unit_uniform(B, 1, 1), B, 1, P)
    effects = torch.where(is_smooth, standardize(smooth), piecewise)
    return (effects * relevance).sum(2, keepdim=True)


def _sample_gaussian_process(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    """Random Fourier features, for some tables in a subspace of rank 3."""
    (B, _, P), K = causes.shape, FOURIER_FEATURE_COUNT
    low_rank = rng.normal(B, P, 3) @ rng.normal(B, 3, K) / math.sqrt(3)
    directions = torch.where(rng.bernoulli(0.3, B, 1, 1), low_rank, rng.normal(B, P, K))
    # Heavy-tailed frequencies give rough functions, like those of a Matern kernel.
    roughness = rng.log_normal(rng.unit_uniform(B, 1, 1), B, 1, K)
    frequencies = directions * rng.log_uniform(0.3, 3, B, 1, 1) * roughness
    angles = (causes * relevance) @ frequencies + rng.uniform(0, math.tau, B, 1, K)
    return angles.sin() @ rng.normal(B, K, 1)


def _sample_network(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    """One hidden layer with heavy-tailed weights and mixed activations."""
    B, _, P = causes.shape

    def sample_weights(*shape: int) -> Tensor:
        return rng.normal(*shape) * rng.log_normal(rng.uniform(0, 2, B, 1, 1), *shape)

    hidden = standardize((causes * relevance) @ sample_weights(B, P, 2 * HIDDEN_UNIT_COUNT))
    values, partners = hidden.chunk(2, 2)
    return apply_activations(rng, values, partners) @ sample_weights(B, HIDDEN_UNIT_COUNT, 1)


def _sample_interaction(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    B = len(causes)
    left = sample_factor(rng, causes, relevance) + 1.5 * rng.normal(B, 1, 1)
    right = _sample_linear(rng, causes, relevance) + 1.5 * rng.normal(B, 1, 1)
    return left * right


def _sample_trees(rng: RandomSource, causes: Tensor, relevance: Tensor) -> Tensor:
    """A weighted sum of oblivious trees, whose thresholds lie near values in the table."""
    (B, N, _), split_count = causes.shape, TREE_COUNT * MAX_TREE_DEPTH
    values = select_columns(causes, rng.choice(relevance[:, 0], split_count))
    thresholds = values.gather(1, rng.integers(N, B, 1, split_count))
    is_above = values > thresholds + 0.01 * rng.normal(B, 1, split_count)
    depths = torch.arange(MAX_TREE_DEPTH, device=rng.device)
    bit_values = depths.exp2() * (depths <= rng.integers(MAX_TREE_DEPTH, B, 1, 1, 1))
    leaves = (is_above.unflatten(2, (TREE_COUNT, -1)) * bit_values).sum(3).round().long()
    outputs = rng.normal(B, 2**MAX_TREE_DEPTH, TREE_COUNT).gather(1, leaves)
    weights = rng.log_normal(rng.uniform(0.3, 2.5, B, 1, 1), B, 1, TREE_COUNT)
    return (outputs * weights).sum(2, keepdim=True)
