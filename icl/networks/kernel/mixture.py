"""Each fold's best heads, solved and blended into a mean and a scale."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from icl.networks.kernel.columns import Inputs
from icl.networks.kernel.evidence import log_determinant, log_evidence
from icl.networks.kernel.heads import Heads, whitener
from icl.networks.kernel.labels import Labels
from icl.networks.kernel.warps import BENDS, unwarp

_BLEND = {
    "temperature": -1.5,
    "validation": 0.4,
    "reach": 1.2,
    "shrinkage": 0.0,
    "disagreement": -0.8,
    "width": 0.0,
    "doubt": 2.0,
    "trend": -0.5,
}


class Blend(nn.Module):
    """The learned rules for weighing heads and for turning their errors into a scale."""

    def __init__(self) -> None:
        super().__init__()
        self.base = nn.Parameter(torch.tensor([*_BLEND.values(), *[0.0] * len(BENDS)]))
        self.by_size = nn.Parameter(torch.zeros(2, len(self.base)))

    def forward(self, size: Tensor) -> "Rules":
        values = self.base + 0.3 * size @ self.by_size.to(size)
        named = dict(zip(_BLEND, values, strict=False))
        named = {k: v if k == "validation" else v.exp() for k, v in named.items()}
        return Rules(**named, warp_prior=2 * values[len(_BLEND) :])


@dataclass(frozen=True)
class Rules:
    temperature: Tensor
    """The power of the evidence: below 1, since no head is the truth."""
    validation: Tensor
    """The weight of the fold's own leave-one-out errors beside the evidence."""
    reach: Tensor
    """How quickly a row's error stops counting towards the scale of distant queries."""
    shrinkage: Tensor
    """How many nearby rows it takes to outweigh the average error."""
    disagreement: Tensor
    width: Tensor
    doubt: Tensor
    """The prior odds against the errors growing along some column."""
    trend: Tensor
    """How much of such a growth the scale follows."""
    warp_prior: Tensor  # [W]


@dataclass(frozen=True)
class Solved:
    """H heads, each solved on the same F folds, with a warp for each pair."""

    heads: Heads
    folds: Tensor  # [F]
    bend: Tensor  # [H, 1, F]
    root: Tensor  # [H, N, N]
    dual: Tensor  # [H, N, F], zero at the fold's left-out row
    errors: Tensor  # [H, N, F], the fold's own standardised leave-one-out errors, likewise
    trend: Tensor  # [H, P, F], the slope of the errors' logarithm along each column
    seen: Tensor  # [N, F]
    downdate: Tensor | None  # [H, N, F], the unit vector that leaving the row out projects away
    weight: Tensor  # [H, 1, F], a logit until the mixture normalises it
    inner: tuple[Tensor, Tensor]
    """[H, N, F]: the warped mean and the variance of each row, from the fold's other rows."""

    def moments(self, mean: Tensor, variance: Tensor, near: Tensor, rules: Rules) -> Tensor:
        """Warped predictions [H, Q, F] -> [3, Q, F], for the mixture to add up.

        `near` [3, H, Q, F] sums the errors, and the rows, by their nearness to the query, and
        gives the errors' trend there.
        """
        typical = self.errors.sum(1, keepdim=True) / self.seen.sum(0)
        error = (rules.shrinkage * typical + near[0]) / (rules.shrinkage + near[1]) * near[2].exp()
        spread = variance.clamp(min=1e-14).sqrt() * error
        low, high = unwarp(mean + 0.5 - spread, self.bend), unwarp(mean + 0.5 + spread, self.bend)
        centre, half = (high + low) / 2, (high - low) / 2
        return (self.weight * torch.stack([centre, centre.square(), half.square()])).sum(1)

    def nearness(self, distance: Tensor, rules: Rules) -> Tensor:
        rate: Tensor = rules.reach / self.heads.stretch.norm(dim=-1)
        return (distance * -rate[:, None, None]).exp_()

    def at(self, queries: Inputs, inputs: Inputs, rules: Rules) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the variance and `near` of these queries."""
        covariance, distance = self.heads.kernel(queries, inputs)
        white = covariance @ self.root.mT
        variance = (self.heads.variance(queries) - white.square().sum(-1))[..., None]
        nearness = self.nearness(distance, rules)
        rows = nearness.sum(-1, keepdim=True)
        if self.downdate is not None:
            variance = variance + (white @ self.downdate).square()
            rows = rows - nearness.index_select(-1, self.folds)
        near = torch.stack([nearness @ self.errors, rows, queries.bounded() @ self.trend])
        return covariance @ self.dual, variance, near


def solve(
    heads: Heads, folds: Tensor, warps: Tensor, inputs: Inputs, labels: Labels, rules: Rules
) -> tuple[Solved, Tensor]:
    """Solve heads on folds [F] under warps [H, F]. Also returns what `held_out` needs."""
    covariance, distance = heads.kernel(inputs, inputs)
    root = whitener(covariance, heads.noise_at(inputs))
    seen = root.new_ones(root.shape[-1], len(folds))
    if labels.leave_one_out:
        seen.scatter_(0, folds[None], 0)
    y = labels.warped[:, labels.scaling[folds], warps].movedim(0, 1) * seen
    white, precision = root @ y, root.square().sum(1)[..., None]
    determinant, downdate = log_determinant(root)[:, None], None
    if labels.leave_one_out:
        own = precision[:, folds].mT  # [H, 1, F]
        downdate = root[:, :, folds] / own.sqrt()
        along = (downdate * white).sum(1, keepdim=True)
        white = white - downdate * along
        precision = precision - (root.mT @ downdate).square() * seen
        determinant = determinant + own[:, 0].log()
    dual = root.mT @ white * seen
    errors = dual.abs() * precision.rsqrt() * math.sqrt(math.pi / 2)
    # The likelihood of the fold's own leave-one-out errors, under a Laplace law.
    validation = (seen * precision.log()).sum(1) / 2 - labels.seen * (errors.sum(1) + 1e-9).log()
    evidence = log_evidence(determinant, white.square().sum(1), labels.seen)
    jacobian = labels.log_jacobian[folds, warps]
    logit = rules.temperature * (evidence + jacobian + rules.validation * (validation - evidence))
    logit = (logit + rules.warp_prior[warps])[:, None]
    bend = labels.bends[warps][:, None]
    trend = _trend(errors, seen, inputs.bounded(), rules)
    errors = errors * (inputs.bounded() @ -trend).exp()
    inner = y - dual / precision, 1 / precision
    solved = Solved(heads, folds, bend, root, dual, errors, trend, seen, downdate, logit, inner)
    if not labels.leave_one_out:
        near = [torch.zeros_like(y), torch.zeros_like(y), inputs.bounded() @ trend]
        return solved, torch.stack([y - dual / precision, 1 / precision, *near])
    nearness = solved.nearness(distance[:, folds], rules).mT
    near = [nearness * errors, nearness * seen, inputs.bounded()[folds].T * trend]
    near = [part.sum(1, keepdim=True) for part in near]
    return solved, torch.stack([-along / own.sqrt(), 1 / own, *near])


def _trend(errors: Tensor, seen: Tensor, x: Tensor, rules: Rules) -> Tensor:
    """errors [H, N, F] -> [H, P, F]: the slope of their size along each column of x [N, P].

    The columns and "no trend" compete for belief by their squared t statistics.
    """
    count = seen.sum(0)
    relative = (errors / (errors.sum(1, keepdim=True) / count + 1e-9) - 1) * seen
    slope = x.T @ relative / (x.square().T @ seen + 1)
    support = slope * (x.T @ relative) / (relative.square().sum(1, keepdim=True) / count + 1e-9) / 2
    odds = support - (rules.doubt * x.shape[1]).log()
    belief = torch.cat([odds, torch.zeros_like(odds[:, :1])], dim=1).softmax(1)[:, :-1]
    return rules.trend * belief * slope


class Mixture:
    """F fitted folds, which predict in the labels' units."""

    def __init__(
        self,
        parts: list[tuple[Solved, Tensor]],
        inputs: Inputs,
        labels: Labels,
        rules: Rules,
    ) -> None:
        self.inputs, self.labels, self.rules = inputs, labels, rules
        self.left_out = [left_out for _, left_out in parts]
        total = torch.full_like(labels.low, -math.inf)
        for part, _ in parts:
            mass = total[part.folds].logaddexp(part.weight.logsumexp(0)[0])
            total = total.index_put((part.folds,), mass)
        self.parts = [
            replace(part, weight=(part.weight - total[part.folds]).exp()) for part, _ in parts
        ]

    def predict(self, queries: Inputs) -> tuple[Tensor, Tensor]:
        """Means and scales [Q, F]."""
        sums = self.labels.low.new_zeros(3, len(queries.plain), len(self.labels.low))
        for part in self.parts:
            moments = part.moments(*part.at(queries, self.inputs, self.rules), self.rules)
            sums.index_add_(2, part.folds, moments)
        return self.blended(sums)

    def held_out(self) -> tuple[Tensor, Tensor]:
        """Means and scales [1, F], each at the row that its fold leaves out.

        A fit on all rows gives [N, 1]: each row from the others, by heads that all rows chose.
        """
        sums = self.labels.low.new_zeros(3, self.left_out[0].shape[2], len(self.labels.low))
        for part, own in zip(self.parts, self.left_out, strict=True):
            sums.index_add_(2, part.folds, part.moments(own[0], own[1], own[2:], self.rules))
        return self.blended(sums)

    def predict_inner(self) -> tuple[Tensor, Tensor]:
        """Means and scales [N, F]: each row from the fold's other rows, by the fold's heads."""
        sums = self.labels.low.new_zeros(3, len(self.inputs.plain), len(self.labels.low))
        for part in self.parts:
            distance = part.heads.kernel(self.inputs, self.inputs)[1]
            nearness = part.nearness(distance, self.rules)
            nearness.diagonal(dim1=1, dim2=2).zero_()
            near = nearness @ part.errors, nearness @ part.seen, self.inputs.bounded() @ part.trend
            sums.index_add_(2, part.folds, part.moments(*part.inner, torch.stack(near), self.rules))
        return self.blended(sums)

    def blended(self, sums: Tensor) -> tuple[Tensor, Tensor]:
        mean, second, within = sums
        between = (second - mean.square()).relu()
        scale = self.rules.width * (within + self.rules.disagreement * between + 1e-14).sqrt()
        return self.labels.low + self.labels.span * mean, self.labels.span * scale
