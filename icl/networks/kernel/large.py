"""One fit on thousands of rows, where tuning a few heads beats drawing many."""

from dataclasses import dataclass

import torch
from torch import Tensor

from conformal.arrays import chunks
from icl.networks.kernel.columns import Inputs
from icl.networks.kernel.fitting import PILOT_ROWS, Choice, Fitter
from icl.networks.kernel.heads import Heads
from icl.networks.kernel.labels import Labels
from icl.networks.kernel.mixture import Mixture, Rules, Solved

SCALE_ROWS = 1200
"""Means use every row. Scales, which cost N^2 for each query, use this many."""
STEPS = 120


def fit_large(fitter: Fitter, inputs: Inputs, y: Tensor) -> Mixture:
    """Tune the best head by its evidence, then solve it on all rows, which are in random order."""
    # With both extremes among them, the first rows are scaled as the whole table is.
    first = torch.zeros_like(y, dtype=torch.bool).index_fill(
        0, torch.stack([y.argmin(), y.argmax()]), True
    )
    order = first.argsort(descending=True, stable=True)
    inputs, y, pilot, some = inputs.rows(order), y[order], slice(PILOT_ROWS), slice(SCALE_ROWS)
    choice = fitter.choose(inputs.rows(pilot), [Labels(y[pilot], False)])
    warp = choice.warps[:, :1]
    target = Labels(y, False).warped[:, 0, warp[0]]
    head = _tuned(choice.heads.take(choice.kept[0, :1]), inputs, target)
    tuned = Choice(head, torch.zeros_like(warp), warp)
    mixture = fitter.solve(tuned, inputs.rows(some), Labels(y[some], False))
    lower = _factor(head, inputs)
    dual = torch.linalg.solve_triangular(lower, target, upper=False)
    dual = torch.linalg.solve_triangular(lower.mT, dual, upper=True)
    mixture.parts = [_OnAllRows(**vars(mixture.parts[0]), every_row=inputs, every_dual=dual)]
    return mixture


@dataclass(frozen=True)
class _OnAllRows(Solved):
    every_row: Inputs
    every_dual: Tensor

    def at(self, queries: Inputs, inputs: Inputs, rules: Rules) -> tuple[Tensor, Tensor, Tensor]:
        _, variance, near = super().at(queries, inputs, rules)
        mean = sum(
            self.heads.kernel(queries, self.every_row.rows(rows))[0] @ self.every_dual[rows]
            for rows in chunks(len(self.every_dual), 1, SCALE_ROWS)
        )
        return torch.as_tensor(mean), variance, near


def _factor(head: Heads, inputs: Inputs) -> Tensor:
    """The Cholesky factor [N, N], built in blocks so that one matrix is all that is held."""
    count = len(inputs.plain)
    covariance = inputs.plain.new_empty(count, count)
    for rows in chunks(count, count, 1_000_000):
        covariance[rows] = head.kernel(inputs.rows(rows), inputs)[0][0]
    covariance.diagonal().add_(head.noise_at(inputs)[0])
    lower: Tensor = torch.linalg.cholesky(covariance.mT, out=covariance.mT)
    return lower


@torch.enable_grad()
def _tuned(head: Heads, inputs: Inputs, target: Tensor) -> Heads:
    """Climb the evidence of random batches of rows."""
    shifts = Heads(*(torch.zeros_like(part, requires_grad=True) for part in head))
    optimizer = torch.optim.Adam(shifts, betas=(0.8, 0.95))
    generator = torch.Generator().manual_seed(0)
    for step in range(STEPS):
        rows = torch.randperm(len(target), generator=generator)[:PILOT_ROWS].to(target.device)
        batch, moved = inputs.rows(rows), _moved(head, shifts)
        covariance = moved.kernel(batch, batch)[0][0] + moved.noise_at(batch)[0].diag()
        with torch.no_grad():
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance))
            dual = inverse @ target[rows]
            energy = (dual * target[rows]).sum().clamp(min=1e-12)
            slope = inverse - (len(rows) - 1) * dual @ dual.T / energy
        optimizer.param_groups[0]["lr"] = 0.25 * (1 - step / STEPS)
        optimizer.zero_grad()
        covariance.backward(slope)
        optimizer.step()
    return Heads(*(part.detach() for part in _moved(head, shifts)))


def _moved(head: Heads, shifts: Heads) -> Heads:
    """Whatever the shifts, the result is a covariance that can be factorised."""
    scaled = Heads(*((a * b.exp()).clamp(max=20) for a, b in zip(head, shifts, strict=True)))
    bend = (head.bend.logit(1e-6) + shifts.bend).sigmoid()
    return scaled._replace(bend=bend, tilt=head.tilt + 0.1 * shifts.tilt)
