"""From latent variables to observed columns: distortions, categories and missing values."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from icl.priors.causal.graph import standardize
from icl.priors.causal.layout import Layout
from icl.priors.causal.random_source import RandomSource

MAX_LEVELS = 64


class Columns(NamedTuple):
    observed: Tensor
    """[B, N, P]: the table's cells."""
    causes: Tensor
    """[B, N, P]: the standardized variables of which the target is a function."""


def observe_columns(rng: RandomSource, latent: Tensor, layout: Layout) -> Columns:
    """latent [B, N, P] -> its observation. Only the leaders of `layout` are used."""
    numbers, categories = _observe_numbers(rng, latent), _observe_categories(rng, latent, layout)
    is_coded = rng.column_mask(latent, 0.4, 0.6) & ~layout.is_imputed
    is_categorical = is_coded | layout.is_one_hot
    observed = torch.where(is_categorical, categories.observed, numbers.observed)
    causes = torch.where(is_categorical, categories.causes, numbers.causes)
    return Columns(_remove_values(rng, observed, latent, layout), layout.broadcast_leaders(causes))


def _observe_numbers(rng: RandomSource, latent: Tensor) -> Columns:
    B, N, P = latent.shape
    discretized = _discretize(rng, latent)
    skew = rng.uniform(0.1, 1.25, B, 1, P).pow(1.5) * (2 * rng.bernoulli(0.85, B, 1, P) - 1)
    skewed = (skew * discretized.clamp(-5, 5)).exp() / skew
    observed = torch.where(rng.column_mask(latent, 0.8, 1.2), skewed, discretized)

    # The target depends on a variable at any stage of its measurement, but not on its outliers.
    is_before_skew = rng.bernoulli(rng.unit_uniform(B, 1, 1), B, 1, P)
    causes = torch.where(is_before_skew, discretized, observed)
    causes = torch.where(rng.column_mask(latent, 0.3, 0.7), latent, causes)

    is_outlier = rng.column_mask(latent, 0.15, 0.5) & rng.bernoulli(0.006, B, N, P)
    errors = is_outlier * rng.normal(B, N, P) * rng.log_uniform(3, 3000, B, 1, P)
    return Columns(observed + errors, standardize(causes).clamp(-8, 8))


def _discretize(rng: RandomSource, latent: Tensor) -> Tensor:
    """Censor, round or binarize some columns of latent [B, N, P]."""
    B, _, P = latent.shape
    censored = latent.maximum(rng.uniform(-1.2, 1.2, B, 1, P))
    values = torch.where(rng.column_mask(latent, 0.35, 0.6), censored, latent)
    step = rng.log_uniform(0.15, 2, B, 1, P)
    rounded = (values / step + rng.unit_uniform(B, 1, P)).floor() * step
    values = torch.where(rng.column_mask(latent, 0.7, 1.1), rounded, values)
    binary = (latent > 0.9 * rng.normal(B, 1, P)).float()
    return torch.where(rng.column_mask(latent, 0.55, 0.8), binary, values)


def _observe_categories(rng: RandomSource, latent: Tensor, layout: Layout) -> Columns:
    """Bin each column into levels: indicators where `layout` is one-hot, else shuffled codes."""
    B, _, P = latent.shape
    # A reference level has no indicator. A run of one column needs it to have two levels.
    has_reference = layout.broadcast_leaders(rng.bernoulli(0.3, B, 1, P)) | (layout.run_length == 1)
    code_count = (2.5 + rng.log_uniform(0.5, 50, B, 1, P)).long()
    level_count = torch.where(layout.is_one_hot, layout.run_length + has_reference, code_count)
    position = torch.special.ndtr(latent).pow(rng.log_uniform(0.7, 3, B, 1, P))
    levels = (0.9999 * position * level_count).long().clamp(0, MAX_LEVELS - 1)
    levels = layout.broadcast_leaders(levels)

    codes = rng.unit_uniform(B, MAX_LEVELS, P).argsort(1).gather(1, levels)
    indicators = levels == layout.offset + has_reference
    trend = rng.log_uniform(0.1, 3, B, 1, P) * standardize(levels.float())
    effects = rng.normal(B, MAX_LEVELS, P).gather(1, levels) + trend
    observed = torch.where(layout.is_one_hot, indicators.float(), codes.float())
    return Columns(observed, standardize(effects).clamp(-8, 8))


def _remove_values(rng: RandomSource, observed: Tensor, latent: Tensor, layout: Layout) -> Tensor:
    """Missing cells become NaN, or the median and an indicator where `layout` is imputed."""
    B, N, P = observed.shape
    has_missing = (rng.column_mask(latent, 0.15, 0.8) & ~layout.is_one_hot) | layout.is_imputed
    # The rate depends on the hidden value, so missingness is informative.
    propensity = 2 * (latent * rng.normal(B, 1, P)).sigmoid()
    rate = has_missing * rng.log_uniform(0.01, 0.5, B, 1, P) * propensity
    is_missing = layout.broadcast_leaders(rng.bernoulli(rate, B, N, P))
    observed = observed.masked_fill(is_missing, math.nan)
    filled = torch.where(is_missing, observed.nanmedian(1, keepdim=True).values, observed)
    imputed = torch.where(layout.offset == 0, filled, is_missing.float())
    return torch.where(layout.is_imputed, imputed, observed)
