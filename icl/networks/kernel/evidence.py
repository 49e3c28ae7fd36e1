"""What each fold's own rows say about heads and columns, for all folds from one factorisation.

With A the inverse covariance and a = A y, leaving row i out turns u'A v into
u'A v - (A u)_i (A v)_i / A_ii for any u and v, and adds log A_ii to the log determinant.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from icl.networks.kernel.columns import WAVES, Inputs
from icl.networks.kernel.heads import INTERCEPT, Heads, whitener
from icl.networks.kernel.labels import Labels
from icl.threads import parallel_map

_CACHED_CELLS = 120_000
_TINY = 1e-12


def log_evidence(log_determinant: Tensor, energy: Tensor, seen: int) -> Tensor:
    """The marginal likelihood with the labels' scale integrated out; `energy` is y'A y."""
    return -0.5 * log_determinant - 0.5 * (seen - 1) * energy.clamp(min=_TINY).log()


def log_determinant(root: Tensor) -> Tensor:
    return -2 * root.diagonal(dim1=-2, dim2=-1).log().sum(-1)


def fold_evidence(heads: Heads, inputs: Inputs, labellings: Sequence[Labels]) -> Tensor:
    """[H, F, W]: the log evidence of every head and warp in the folds of every labelling."""
    step = max(1, _CACHED_CELLS // len(inputs.plain) ** 2)
    warped = torch.cat([labels.warped for labels in labellings], dim=1)
    scalings = [labels.warped.shape[1] for labels in labellings]
    leave_one_out = any(labels.leave_one_out for labels in labellings)

    def solve(start: int) -> list[Tensor]:
        some = heads.take(slice(start, start + step))
        root = whitener(some.kernel(inputs, inputs)[0], some.noise_at(inputs))
        white = root @ warped.flatten(1)
        sums = [log_determinant(root), white.square().sum(1)]
        return [*sums, root.mT @ white, root.square_().sum(1)] if leave_one_out else sums

    sums = parallel_map(solve, range(0, len(heads.noise), step), warped.device)
    whole, energies, *rest = (torch.cat(part) for part in zip(*sums, strict=True))
    energies = energies.unflatten(-1, warped.shape[1:])
    parts, start = [], 0
    for labels, count in zip(labellings, scalings, strict=True):
        energy, determinant = energies[:, start + labels.scaling], whole[:, None, None]
        if labels.leave_one_out:
            duals, diagonal = rest[0].unflatten(-1, warped.shape[1:]), rest[1][..., None]
            energy = energy - labels.own(duals[:, :, start:]).square() / diagonal
            determinant = determinant + diagonal.log()
        parts.append(log_evidence(determinant, energy, labels.seen) + labels.log_jacobian)
        start += count
    return torch.cat(parts, dim=1)


def column_statistics(inputs: Inputs, labels: Labels) -> Tensor:
    """[F, P, 4]: how much a line and a curve in each column explain, alone or last."""
    waves = inputs.waves.unflatten(1, (-1, WAVES))
    probes = torch.stack([inputs.bent, 1.5 * waves[..., 1], waves[..., 2]], dim=-1)
    flat = probes.flatten(1)
    statistics = []
    for prior in (0.0, 1 / probes.shape[1]):
        root = whitener((prior * flat @ flat.T + INTERCEPT)[None], flat.new_ones(1, len(flat)))[0]
        white, white_probes = root @ labels.warped[..., 0], root @ flat
        energy = white.square().sum(0)[labels.scaling, None]
        slope = (white.T @ white_probes)[labels.scaling]
        precision = white_probes.square().sum(0)
        if labels.leave_one_out:
            diagonal = root.square().sum(0)[:, None]
            own, reach = labels.own((root.T @ white)[..., None]), root.T @ white_probes
            energy = energy - own.square() / diagonal
            slope = slope - reach * own / diagonal
            precision = precision - reach.square() / diagonal
        variance = (precision + 1e-3) * (1 - prior * precision) * energy.clamp(min=_TINY)
        wald = (labels.seen * slope.square() / variance).unflatten(-1, (-1, 3))
        statistics += [wald[..., 0], wald[..., 1:].mean(-1)]
    # What chance explains counts as nothing, so that folds agree on the useless columns.
    return (torch.stack(statistics, dim=-1) / 4).clamp(min=1).log()
