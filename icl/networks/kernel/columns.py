"""Columns in any units -> the inputs of the kernels. No label is used."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from icl.networks.kernel.warps import BENDS, warp

WAVES = 8
_FARTHEST = 1e6


class Inputs(NamedTuple):
    """Each column three ways, and what is known of the table."""

    plain: Tensor  # [N, P], standardised
    bent: Tensor  # [N, P], standardised after the warp that leaves it least skewed
    waves: Tensor  # [N, P * WAVES], cosines of rising frequency, which level off far from the data
    binary: Tensor  # [P], whether the column takes two values
    size: Tensor  # [2], log(rows / 100) and log(columns / 8), which the prior adapts to

    def bounded(self) -> Tensor:
        """[N, P]: for what goes into an exponent."""
        return self.bent.clamp(-3, 3)

    def rows(self, index: Tensor | slice) -> "Inputs":
        return self._replace(
            plain=self.plain[index], bent=self.bent[index], waves=self.waves[index]
        )


class Columns:
    """The scaling of a table x [N, P], which does not depend on its units or its rows' order."""

    def __init__(self, x: Tensor, row_count: int | None = None) -> None:
        """`row_count` is that of the table to be fitted, if x holds only some of its rows."""
        low, high = x.aminmax(dim=0)
        varies = (high > low).nonzero()[:, 0]
        self.kept = varies if len(varies) else varies.new_zeros(1)
        self.low = low[self.kept]
        self.span = torch.where(high > low, high - low, math.inf)[self.kept]
        u = self._unit(x)
        # Heads treat columns by position, so an order of our own makes the table's irrelevant.
        order = u.square().mean(0).round(decimals=9).argsort(stable=True)
        self.kept, self.low, self.span = self.kept[order], self.low[order], self.span[order]
        u = u[:, order]
        self.binary = ((u == 0) | (u == 1)).all(0)
        # Held near the sizes that training covers.
        rows, columns = min(max(row_count or len(x), 10), 600), min(len(order), 128)
        self.size = x.new_tensor([rows / 100, columns / 8]).log()
        bends = x.new_tensor(BENDS)
        skew = torch.stack([_skew(warp(u, k)).abs() + 0.02 * k.log1p().abs() for k in bends])
        self.bend = bends[skew.argmin(0)]
        both = torch.stack([u, warp(u, self.bend)])
        self.centre = both.mean(1, keepdim=True)
        # Standardising a rare indicator would set its rows far from all others.
        self.spread = torch.where(self.binary, 0.5, both.std(1, correction=0, keepdim=True))
        self.wave_centre = x.new_zeros(())
        self.wave_centre = self(x).waves.mean(0)

    def __call__(self, x: Tensor) -> Inputs:
        u = self._unit(x)
        plain, bent = (torch.stack([u, warp(u, self.bend)]) - self.centre) / self.spread
        angle = math.pi / 2 * (1 + (bent / 2.2).tanh())
        waves = (angle[..., None] * torch.arange(1, WAVES + 1, device=x.device)).cos()
        return Inputs(plain, bent, waves.flatten(1) - self.wave_centre, self.binary, self.size)

    def _unit(self, x: Tensor) -> Tensor:
        return ((x[:, self.kept] - self.low) / self.span).clamp(-_FARTHEST, _FARTHEST)


def _skew(u: Tensor) -> Tensor:
    centred = u - u.mean(0)
    return centred.pow(3).mean(0) / centred.square().mean(0).clamp(min=1e-30).pow(1.5)
