"""One family of increasing maps of [0, 1] onto itself: log(1 + k u) / log(1 + k).

A large bend k is a logarithm, k near 0 is the identity, and a negative k mirrors the logarithm.
"""

import torch
from torch import Tensor

BENDS = (1e-6, 1.0, 4.0, 16.0, 64.0, 256.0, -0.6, -0.9)


def warp(u: Tensor, bend: Tensor) -> Tensor:
    """Outside [0, 1] the map goes on with slope 1."""
    inside = u.clamp(0, 1)
    return (bend * inside).log1p() / bend.log1p() + (u - inside)


def log_slope(u: Tensor, bend: Tensor) -> Tensor:
    return (bend / bend.log1p()).log() - (bend * u).log1p()


def unwarp(v: Tensor, bend: Tensor) -> Tensor:
    """The inverse. A little past the steep end it turns straight, so that nothing explodes."""
    rate = bend.log1p()
    exponent = v * rate
    capped = torch.minimum(exponent, rate.clamp(min=0) + 0.5)
    curved = capped.expm1()
    return (curved + (curved + 1) * (exponent - capped)) / bend
