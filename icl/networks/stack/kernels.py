"""A batch of H Gaussian-process kernels, and their tuning by the marginal likelihood."""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor

from icl.networks.stack.features import Features
from icl.networks.stack.likelihood import (
    MINIMUM_SQUARED_DISTANCE,
    Terms,
    compute_gradient,
    compute_squared_distances,
    exp_negative,
)

RAMP_COUNT = 6
WAVE_COUNT = 12
STEP_COUNT = 16
METRIC_RANK = 4
MAX_EXPANDED_COLUMNS = 24
"""Only this many columns, the most relevant, get the terms that cost many features each."""
BATCH_ROWS, FINAL_BATCH_ROWS = 300, 900
"""A small batch prefers smoother kernels than the table does, so the last steps take more."""
LEARNING_RATE = 0.3
MINIMUM_NOISE = 2e-4
# Each parameter's columns ("numeric", "all" or none), other axes, and prior standard deviation.
_PARAMETERS: dict[str, tuple[str, tuple[int, ...], float]] = {
    "relevance": ("all", (), 1.2),
    "rate": ("", (1,), 1.0),
    "rank_mix": ("numeric", (), 2.0),
    "ramps": ("numeric", (RAMP_COUNT,), 0.8),
    "amplitudes": ("", (7,), 2.0),
    "linear": ("all", (), 1.0),
    "additive": ("all", (), 1.2),
    "decay": ("", (1,), 1.0),
    "noise": ("", (1,), 2.0),
    "steps": ("all", (), 1.0),
    "step_rate": ("", (1,), 1.0),
    "tilt": ("numeric", (), 0.6),
    "metric": ("numeric", (METRIC_RANK,), 0.5),
}
_DIRECTIONS = ("tilt", "metric")
"""These sum over the columns, so their priors and learning rates are smaller."""


class Rows(NamedTuple):
    standardized: Tensor
    ranks: Tensor
    codes: Tensor
    overshoot: Tensor

    @classmethod
    def of(cls, features: Features, dtype: torch.dtype = torch.float32) -> "Rows":
        return cls(
            *(torch.tensor(part, dtype=dtype) for part in (*features[:3], features.overshoot))
        )

    def select(self, rows: Tensor | slice) -> "Rows":
        return Rows(*(part[rows] for part in self))


class Embedding(NamedTuple):
    """Rows as each term sees them: [H, N, features], scaled so that a product gives the term."""

    smooth: Tensor
    linear: Tensor
    waves: Tensor
    steps: Tensor
    codes: Tensor  # [N, C]
    noise: Tensor  # [H, N]

    def select(self, rows: Tensor | slice) -> "Embedding":
        return Embedding(*(p[rows] if p is self.codes else p[:, rows] for p in self))

    def select_kernel(self, index: int) -> "Embedding":
        return Embedding(*(p if p is self.codes else p[index, None] for p in self))


class Kernels:
    """Matérn, linear, additive and exp(-L1 distance) terms, with noise that varies by row.

    A kernel with a learned low-rank metric has no additive or L1 term. Categories enter only
    through whether two are equal.
    """

    def __init__(self, rows: Rows, has_metric: list[bool]) -> None:
        self.numeric_count = rows.ranks.shape[1]
        self.column_count = self.numeric_count + rows.codes.shape[1]
        counts = {"": (), "numeric": (self.numeric_count,), "all": (self.column_count,)}
        self.shapes = {k: (*counts[kind], *axes) for k, (kind, axes, _) in _PARAMETERS.items()}
        self.sizes = [math.prod(shape) for shape in self.shapes.values()]
        sizes, is_direction = (
            torch.tensor(self.sizes),
            torch.tensor([k in _DIRECTIONS for k in _PARAMETERS]),
        )
        deviations = torch.tensor([deviation for *_, deviation in _PARAMETERS.values()])
        deviations[is_direction] /= self.numeric_count**0.5
        self.precision = deviations.repeat_interleave(sizes) ** -2
        self.rates = torch.where(is_direction, 0.15, 1).repeat_interleave(sizes)
        self.has_metric = torch.tensor(has_metric, dtype=torch.float32)[:, None, None]
        self.values = torch.zeros(len(has_metric), sum(self.sizes))
        metric = self._unpack()["metric"]
        # A zero metric has a zero gradient.
        metric += (
            0.05
            * torch.randn(metric.shape, generator=torch.Generator().manual_seed(0))
            / self.numeric_count**0.5
        )

    def select(self, index: int) -> "Kernels":
        kernel = copy.copy(self)
        kernel.values, kernel.has_metric = self.values[index, None], self.has_metric[index, None]
        return kernel

    def _unpack(self) -> dict[str, Tensor]:
        parts = zip(self.shapes.items(), self.values.split(self.sizes, dim=1), strict=True)
        return {name: part.unflatten(1, shape) for (name, shape), part in parts}

    def compute_weights(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """The parameters as positive weights: [H, columns] for a term, or [H, 1, 1]."""
        p = {name: value.to(dtype) for name, value in self._unpack().items()}
        amplitudes, relevance = p["amplitudes"].exp()[..., None], p["relevance"]
        count, is_plain = self.column_count, 1 - self.has_metric[:, 0].to(dtype)
        rough, mild, smooth, _, _, pairs, steps = amplitudes.unbind(1)
        slope = (mild + smooth) / 2
        coefficients = slope + 0.1 * rough, slope, smooth / 6, 0.3 * pairs, 0.3 * steps * is_plain
        return p | {
            "coefficients": torch.cat(coefficients, dim=1),
            "smooth": (relevance + p["rate"]).exp() * (0.7 / count**0.5),
            "linear": (p["linear"] + relevance).exp() * amplitudes[:, 3] * (0.3 / count),
            "additive": (p["additive"] + relevance).exp()
            * amplitudes[:, 4]
            * (0.3 / count)
            * (is_plain + 1e-9),
            "steps": (p["steps"] + relevance + p["step_rate"]).exp() * (2 / count),
        }

    def embed(self, rows: Rows, weights: dict[str, Tensor]) -> Embedding:
        numeric, dtype = slice(self.numeric_count), rows.ranks.dtype
        ramps = (rows.ranks[..., None] * RAMP_COUNT - torch.arange(RAMP_COUNT)).clamp(0, 1)
        mapped = 3.4 * (torch.einsum("npk,hpk->hnp", ramps, weights["ramps"].softmax(-1)) - 0.5)
        x = (mapped + rows.overshoot).lerp(
            rows.standardized, weights["rank_mix"].sigmoid()[:, None]
        )
        metric = x @ (weights["metric"] * self.has_metric.to(dtype))
        smooth = torch.cat([x * weights["smooth"][:, None, numeric], metric], dim=-1)
        top: Tensor | slice = numeric
        if self.numeric_count > MAX_EXPANDED_COLUMNS:
            top = weights["relevance"][:, numeric].sum(0).topk(MAX_EXPANDED_COLUMNS).indices
        ranks, frequencies = rows.ranks[:, top, None], torch.arange(1, WAVE_COUNT + 1, dtype=dtype)
        spectrum = (-(2 + weights["decay"]) * frequencies.log()).softmax(-1)
        wave_scales = (2 * weights["additive"][:, top, None] * spectrum[:, None]).sqrt()
        waves = (math.pi * ranks * frequencies).cos().flatten(1) * wave_scales.flatten(1)[:, None]
        step_scales = (
            (weights["steps"][:, top] / STEP_COUNT).sqrt().repeat_interleave(STEP_COUNT, 1)
        )
        steps = (ranks * STEP_COUNT - torch.arange(STEP_COUNT)).clamp(0, 1).flatten(1)
        tilt = (x.clamp(-3, 3) * weights["tilt"][:, None]).sum(-1).clamp(-5, 5)
        noise = 0.1 * (2 * weights["noise"] + tilt).exp() + MINIMUM_NOISE
        linear = x * weights["linear"][:, None, numeric].sqrt()
        return Embedding(smooth, linear, waves, steps * step_scales[:, None], rows.codes, noise)

    def compute_covariance(self, a: Embedding, b: Embedding, weights: dict[str, Tensor]) -> Tensor:
        """[H, len(a), len(b)], without the noise."""
        squares, linear = compute_squared_distances(a.smooth, b.smooth), a.linear @ b.linear.mT
        l1, additive = compute_squared_distances(a.steps, b.steps), a.waves @ b.waves.mT
        if a.codes.shape[1]:
            differs = (a.codes.T[..., None] != b.codes.T[:, None]).to(l1.dtype)
            terms = torch.einsum("thc,cab->thab", self._get_category_weights(weights), differs)
            totals = self._get_category_weights(weights).sum(-1)[..., None, None]
            squares, l1 = squares + terms[0], l1 + terms[1]
            additive, linear = additive + (totals[2] - terms[2]), linear + (totals[3] - terms[3])
        return _combine_terms(squares, l1, additive, linear, weights)

    def compute_variance(self, a: Embedding, weights: dict[str, Tensor]) -> Tensor:
        """[H, N]: the prior variance of a label."""
        totals = self._get_category_weights(weights).sum(-1)[..., None, None]
        additive = a.waves.square().sum(-1, keepdim=True) + totals[2]
        linear, zero = (
            a.linear.square().sum(-1, keepdim=True) + totals[3],
            torch.zeros_like(additive),
        )
        return _combine_terms(zero, zero, additive, linear, weights)[..., 0] + a.noise

    def _get_category_weights(self, weights: dict[str, Tensor]) -> Tensor:
        terms = (
            4 * weights["smooth"] ** 2,
            weights["steps"],
            2 * weights["additive"],
            2 * weights["linear"],
        )
        return torch.stack(terms)[..., self.numeric_count :]

    def compute_gradient(self, rows: Rows, targets: Tensor) -> Tensor:
        """Of the negative log marginal likelihood of targets [H, N], in `values`."""
        self.values.requires_grad_()
        weights = self.compute_weights(targets.dtype)
        embedding, categories = self.embed(rows, weights), self._get_category_weights(weights)
        terms = Terms(
            *embedding[:4], embedding.noise, weights["coefficients"], categories.swapaxes(0, 1)
        )
        with torch.no_grad():
            matches = (rows.codes.T[..., None] == rows.codes.T[:, None]).to(targets.dtype)
            slopes = [
                compute_gradient(Terms(*parts), matches.contiguous(), y, not has_metric)
                for y, has_metric, *parts in zip(targets, self.has_metric, *terms, strict=True)
            ]
        stacked = [torch.stack(parts) for parts in zip(*slopes, strict=True)]
        # Passing `stacked` as grad_outputs would import sympy, which takes a second and 40 MB.
        surrogate = torch.stack([(a * b).sum() for a, b in zip(terms, stacked, strict=True)]).sum()
        (gradient,) = torch.autograd.grad(surrogate, self.values)
        self.values = self.values.detach()
        return gradient

    def tune(self, rows: Rows, targets: Tensor, step_count: int) -> None:
        """Adam on the posterior of the parameters, over batches of rows. targets are [H, N]."""
        generator, row_count = torch.Generator().manual_seed(0), targets.shape[1]
        momentum, variance = torch.zeros(2, *self.values.shape)
        for step in range(1, step_count + 1):
            size = BATCH_ROWS if step <= 0.7 * step_count else FINAL_BATCH_ROWS
            batch = torch.randperm(row_count, generator=generator)[:size]
            gradient = self.compute_gradient(rows.select(batch), targets[:, batch])
            gradient *= row_count / len(batch)
            gradient = gradient.nan_to_num() + self.precision * self.values
            momentum.lerp_(gradient, 0.2), variance.lerp_(gradient.square(), 0.05)
            rate = LEARNING_RATE * min(1, 2 * (1 - (step - 1) / step_count)) * self.rates
            self.values -= (
                rate * momentum / (1 - 0.8**step) / ((variance / (1 - 0.95**step)).sqrt() + 1e-4)
            )


def _combine_terms(
    squares: Tensor, l1: Tensor, additive: Tensor, linear: Tensor, weights: dict[str, Tensor]
) -> Tensor:
    c0, c1, c2, pairs, step = weights["coefficients"].T[..., None, None]
    distance = squares.clamp(min=MINIMUM_SQUARED_DISTANCE).sqrt_()
    polynomial = torch.addcmul(c0, distance, torch.addcmul(c1, distance, c2))
    total = torch.addcmul(linear + 1, polynomial, exp_negative(distance))
    total = torch.addcmul(total, additive, 1 + pairs * additive)
    return torch.addcmul(total, exp_negative(l1), step)
