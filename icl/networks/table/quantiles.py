"""The output distribution: increasing quantiles at fixed levels, their loss and their moments."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from icl.networks.table.layers import create_weight, normalize
from icl.products import apply_linear

LEVEL_COUNT = 55
MAX_NORMAL_SCORE = 2.7
"""The levels are evenly spaced in normal scores, from 0.35% to 99.65%."""
TARGET_LIMIT = 15
"""The bound on standardized targets and quantiles: about 220 scales from the median."""
LOSS_OFFSET = 0.004
"""Added to each table's loss before the logarithm, to bound the gradient of noiseless tables."""


def compute_levels(device: torch.device) -> Tensor:
    """The quantile levels [L], in float64."""
    limit = MAX_NORMAL_SCORE
    scores = torch.linspace(-limit, limit, LEVEL_COUNT, dtype=torch.float64, device=device)
    return (1 + torch.erf(scores / math.sqrt(2))) / 2


def compute_loss(quantiles: Tensor, targets: Tensor) -> Tensor:
    """quantiles [G, Q, L], targets [G, Q] -> the mean over tables of the log pinball loss.

    The logarithm gives tables with little noise the same weight as noisy ones.
    """
    errors = targets.clamp(-TARGET_LIMIT, TARGET_LIMIT)[..., None] - quantiles
    slopes = compute_levels(errors.device).float() - (errors < 0).float()
    return ((slopes * errors).mean((1, 2)) + LOSS_OFFSET).log().mean()


def compute_moments(quantiles: Tensor) -> tuple[Tensor, Tensor]:
    """quantiles [..., L] in float64 -> the mean and the scale, both [...].

    The scale is the mean absolute deviation, rescaled to equal a normal's standard deviation.
    The variance would be dominated by the extreme quantiles, which are the least accurate.
    """
    levels = compute_levels(quantiles.device)
    midpoints = (levels[1:] + levels[:-1]) / 2
    weights = F.pad(midpoints, (0, 1), value=1) - F.pad(midpoints, (1, 0))
    mean = quantiles @ weights
    return mean, math.sqrt(math.pi / 2) * ((quantiles - mean[..., None]).abs() @ weights)


class QuantileHead(nn.Module):
    """Predicts a median, a log scale, and a positive increment between adjacent levels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.hidden = create_weight(width, 2 * width)
        self.hidden_bias = nn.Parameter(torch.zeros(2 * width))
        self.output = create_weight(2 * width, LEVEL_COUNT + 1, gain=0.05)

    def forward(self, rows: Tensor) -> Tensor:
        """rows [G, Q, width] -> quantiles [G, Q, L] of the standardized label, in float32."""
        hidden = apply_linear(normalize(rows), self.hidden, self.hidden_bias, then="gelu")
        # bfloat16 would limit the accuracy on tables with little noise.
        with torch.autocast("cuda" if rows.is_cuda else "cpu", enabled=False):
            output = apply_linear(hidden.float(), self.output)
        median, log_scale, logits = output.split([1, 1, LEVEL_COUNT - 1], -1)
        # Zero outputs give a standard normal: its increments are 0.1, and softplus(0.54) is 1.
        increments = 0.1 * F.softplus(logits + 0.54) * log_scale.clamp(max=3).exp()
        offsets = F.pad(increments.cumsum(-1), (1, 0))
        quantiles: Tensor = median + (offsets - offsets[..., LEVEL_COUNT // 2, None])
        return quantiles
