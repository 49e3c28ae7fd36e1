"""The labels as each fold sees them: scaled to [0, 1] by its own extremes, then warped."""

import torch
from torch import Tensor

from icl.networks.kernel.warps import BENDS, log_slope, warp


class Labels:
    """Either one fit on all of y [N], or the N folds that each leave one row out.

    Only the folds that leave out the smallest or the largest label have extremes of their own,
    so three scalings serve them all. There the left-out label is clamped to the fold's range,
    and elsewhere it lies within it; either way it has no say in its fold's scaling.
    """

    def __init__(self, y: Tensor, leave_one_out: bool) -> None:
        self.leave_one_out = leave_one_out
        self.seen = len(y) - leave_one_out
        self.bends = y.new_tensor(BENDS)
        ranked, order = y.sort()
        self.scaling = order.new_zeros(len(y) if leave_one_out else 1)  # [F]
        low, high = ranked[[0]], ranked[[-1]]
        if leave_one_out:
            low, high = ranked[[0, 1, 0]], ranked[[-1, -1, -2]]
            self.scaling[order[0]], self.scaling[order[-1]] = 1, 2
        span = high - low
        self.low, self.span = low[self.scaling], span[self.scaling]  # [F]
        u = ((y[:, None] - low) / torch.where(span > 0, span, torch.inf)).clamp(0, 1)[..., None]
        self.warped = warp(u, self.bends) - 0.5  # [N, scalings, W]
        log_slopes = log_slope(u, self.bends)
        self.log_jacobian = log_slopes.sum(0)[self.scaling]  # [F, W]
        if leave_one_out:
            self.log_jacobian = self.log_jacobian - self.own(log_slopes)

    def own(self, values: Tensor) -> Tensor:
        """[..., N, scalings, W] -> [..., F, W]: each row's entry under its own fold's scaling."""
        return values[..., torch.arange(len(self.scaling), device=values.device), self.scaling, :]
