"""Kernel heads: each is one Gaussian process, with fixed settings."""

from typing import NamedTuple

import torch
from torch import Tensor

from icl.networks.kernel.columns import Inputs

INTERCEPT = 30.0
"""A prior on the mean so broad that the labels need no centring."""
# Keeps every covariance positive definite through rounding.
_LEAST_NOISE = 1e-6
# Keeps the square root's gradient finite, and its rounding error small, at distance zero.
_NEAREST = 1e-6


class Heads(NamedTuple):
    """The sum of a Matérn kernel, a linear one, an additive one and its square, and noise."""

    bend: Tensor  # [H, P], from the plain column (0) to the bent one (1)
    stretch: Tensor  # [H, P], inverse length scales
    shape: Tensor  # [H, 3], the variances of Matérn 1/2, 3/2 and 5/2
    slopes: Tensor  # [H, P], the prior variance of each linear effect
    spectrum: Tensor  # [H, P * WAVES], the prior variance of each wave
    pairs: Tensor  # [H], the weight of the additive kernel's square, which joins pairs of columns
    noise: Tensor  # [H]
    tilt: Tensor  # [H, P], the direction in which the noise grows

    def take(self, index: Tensor | slice) -> "Heads":
        return Heads(*(part[index] for part in self))

    def kernel(self, left: Inputs, right: Inputs) -> tuple[Tensor, Tensor]:
        """The covariance of the signal, and the distances behind it: both [H, left, right]."""
        x = self._blended(left)
        z = x if right is left else self._blended(right)
        a, b = x * self.stretch[:, None], z * self.stretch[:, None]
        norms = (a.square().sum(-1, keepdim=True) + _NEAREST) + b.square().sum(-1)[:, None]
        distance = norms.baddbmm_(a, b.mT, alpha=-2).clamp_(min=_NEAREST / 2).sqrt()
        additive = (left.waves * self.spectrum[:, None]) @ right.waves.T
        return self._joined(additive, distance).baddbmm_(x * self.slopes[:, None], z.mT), distance

    def noise_at(self, inputs: Inputs) -> Tensor:
        """[H, N]: the variance of the noise."""
        growth = (self.tilt @ inputs.bounded().T).clamp(-6, 6).exp()
        return self.noise[:, None] * growth + _LEAST_NOISE

    def variance(self, inputs: Inputs) -> Tensor:
        """[H, N]: the prior variance of a label."""
        additive = (self.spectrum @ inputs.waves.square().T)[:, None]
        curved = self._joined(additive, additive.new_full((1, 1, 1), _NEAREST**0.5))[:, 0]
        linear = (self._blended(inputs).square() * self.slopes[:, None]).sum(-1)
        return curved + linear + self.noise_at(inputs)

    def _blended(self, inputs: Inputs) -> Tensor:
        return torch.addcmul(inputs.plain, inputs.bent - inputs.plain, self.bend[:, None])

    def _joined(self, additive: Tensor, distance: Tensor) -> Tensor:
        rough, mild, smooth = self.shape.T[..., None, None]
        polynomial = (smooth / 3 * distance).add_(mild + smooth).mul_(distance)
        polynomial.add_(rough + mild + smooth)
        total = (self.pairs[:, None, None] * additive).add_(1).mul_(additive)
        total.add_(INTERCEPT * (1 + self.noise[:, None, None]))
        return total.addcmul_(polynomial, distance.neg().exp_())


def whitener(covariance: Tensor, noise: Tensor) -> Tensor:
    """R [H, N, N], lower triangular, with R'R = (covariance + noise)^-1. Overwrites its input."""
    covariance.diagonal(dim1=-2, dim2=-1).add_(noise)
    lower = torch.linalg.cholesky(covariance.mT)
    identity = torch.eye(noise.shape[-1], dtype=noise.dtype, device=noise.device)
    inverse: Tensor = torch.linalg.solve_triangular(lower, identity, upper=False)
    return inverse
