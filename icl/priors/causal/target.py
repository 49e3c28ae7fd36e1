"""From a signal to a target: noise, a link function and measurement effects.

Signals, noise and targets are [B, N, 1].
"""

import torch
from torch import Tensor

from icl.priors.causal.graph import standardize
from icl.priors.causal.random_source import RandomSource


def sample_target(
    rng: RandomSource, signal: Tensor, noise_factor: Tensor, includes_noise: Tensor
) -> Tensor:
    """`noise_factor` is a function of the columns on which the noise level may depend.

    Where includes_noise [B, 1, 1] is true, `signal` is already noisy and little noise is added.
    """
    B, N, _ = signal.shape
    noise = _sample_noise(rng, B, N) * _sample_noise_scale(
        rng, signal, noise_factor, includes_noise
    )
    is_noise_after_link = rng.bernoulli(0.2, B, 1, 1)
    y = _apply_link(rng, standardize(signal + ~is_noise_after_link * noise).clamp(-8, 8))
    y = _censor(rng, standardize(standardize(y) + is_noise_after_link * noise), noise_factor)

    step = rng.log_uniform(0.04, 1.4, B, 1, 1)
    rounded = (standardize(y) / step + rng.unit_uniform(B, 1, 1)).floor()
    y = torch.where(rng.bernoulli(0.25, B, 1, 1), rounded, y)
    is_outlier = rng.bernoulli(0.04, B, 1, 1) & rng.bernoulli(0.006, B, N, 1)
    return y + is_outlier * rng.normal(B, N, 1) * rng.log_uniform(5, 1000, B, 1, 1)


def _sample_noise(rng: RandomSource, table_count: int, row_count: int) -> Tensor:
    """Sinh-arcsinh noise, for some tables mixed with a second, wider component."""
    B, N = table_count, row_count
    skew = rng.bernoulli(0.35, B, 1, 1) * (0.2 + 0.5 * rng.normal(B, 1, 1))
    tail_weight = 1 + rng.bernoulli(0.45, B, 1, 1) * rng.unit_uniform(B, 1, 1).square()
    noise = standardize(((rng.normal(B, N, 1).asinh() + skew) * tail_weight).sinh())
    mixture_rate = rng.bernoulli(0.15, B, 1, 1) * rng.log_uniform(0.01, 0.25, B, 1, 1)
    component = 4 * rng.normal(B, 1, 1) + rng.log_uniform(0.5, 5, B, 1, 1) * rng.normal(B, N, 1)
    return noise + rng.bernoulli(mixture_rate, B, N, 1) * component


def _sample_noise_scale(
    rng: RandomSource, signal: Tensor, noise_factor: Tensor, includes_noise: Tensor
) -> Tensor:
    shape = (len(signal), 1, 1)
    is_low = rng.bernoulli(0.35, *shape) | includes_noise
    low, high = rng.log_uniform(0.01, 0.4, *shape), rng.log_uniform(0.17, 2.3, *shape)
    signal_slope = rng.bernoulli(0.4, *shape) * 0.35 * rng.normal(*shape)
    factor_slope = rng.bernoulli(0.4, *shape) * 0.4 * rng.normal(*shape)
    log_variation = (signal_slope * signal + factor_slope * noise_factor).clamp(-2.5, 2.5)
    return torch.where(is_low, low, high) * log_variation.exp()


def _apply_link(rng: RandomSource, y: Tensor) -> Tensor:
    """Right skew for 42% of the tables, left skew for 7%, saturation for 9%, else the identity."""
    shape = (len(y), 1, 1)
    rate, selector = rng.uniform(0.1, 1.15, *shape).pow(1.5), rng.unit_uniform(*shape)
    linked = torch.where(selector < 0.58, (y * (0.5 + rate) + rng.normal(*shape)).sigmoid(), y)
    linked = torch.where(selector < 0.49, -(-rate * y.clamp(min=-5)).exp(), linked)
    return torch.where(selector < 0.42, (rate * y.clamp(max=5)).exp(), linked)


def _censor(rng: RandomSource, y: Tensor, noise_factor: Tensor) -> Tensor:
    """Point masses: a lower limit, an upper limit, or inflation of the minimum."""
    B, N, _ = y.shape
    limits = y.gather(1, rng.integers(N, B, 6, 1))
    lower, upper = limits[:, :2].amin(1, keepdim=True), limits.amax(1, keepdim=True)
    y = torch.where(rng.bernoulli(0.1, B, 1, 1), y.maximum(lower), y)
    y = torch.where(rng.bernoulli(0.05, B, 1, 1), y.minimum(upper), y)
    is_inflated = noise_factor + rng.normal(B, N, 1) > rng.uniform(0, 1.5, B, 1, 1)
    return torch.where(rng.bernoulli(0.03, B, 1, 1) & is_inflated, y.amin(1, keepdim=True), y)
