"""Synthetic tables with the habits of real ones. No real table is used."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.random import Generator
from scipy.special import expit, ndtr

from conformal.arrays import Floats
from icl.options import require_sizes
from icl.priors.base import Batch


@dataclass(frozen=True)
class Tables:
    """Tables of up to `dim` columns; unused columns are zero.

    Columns are correlated, skewed, coarse, binary or one-hot, and many are irrelevant. Effects are
    linear, additive, smooth, multiplicative or switch-like. Noise is uneven and heavy-tailed, and
    the target may be skewed, rounded or cut off.
    """

    dim: int = 32

    def __post_init__(self) -> None:
        require_sizes(self, "dim")

    def sample(self, batch: int, rows: int, generator: torch.Generator) -> Batch:
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        rng = np.random.default_rng(int(seed))
        parts = zip(*(self._table(rng, rows) for _ in range(batch)), strict=True)
        return Batch(*(torch.tensor(np.stack(p), device=generator.device).float() for p in parts))

    def _table(self, rng: Generator, rows: int) -> tuple[Floats, Floats, Floats]:
        width = int(np.clip(round(rng.lognormal(math.log(8), 0.7)), 1, self.dim))
        shown, causes = zip(*(_column(rng, z) for z in _latents(rng, rows, width).T), strict=True)
        x = np.column_stack(shown)[:, : self.dim]
        useful = max(1, round(min(width, 12) * rng.uniform(0.25, 1)))
        if rng.random() < 0.15:
            useful = width
        z = _standard(np.column_stack(causes))
        strength = rng.lognormal(0, rng.uniform(0.3, 1.3), useful)
        signal = _signal(rng, z[:, :useful], strength / np.linalg.norm(strength))
        y, signal = _observed(rng, signal, _noise(rng, z[:, : useful + 1], signal))
        return np.pad(x, ((0, 0), (0, self.dim - x.shape[1]))), y, signal


def _standard(values: Floats) -> Floats:
    return np.asarray((values - values.mean(0)) / (values.std(0) + 1e-9))


def _log_uniform(rng: Generator, low: float, high: float) -> float:
    return math.exp(rng.uniform(math.log(low), math.log(high)))


def _latents(rng: Generator, rows: int, width: int) -> Floats:
    """Independent, as in a designed experiment, or tied together by a few factors."""
    own = rng.normal(size=(rows, width))
    if rng.random() < 0.25:
        return own
    factors = rng.normal(size=(rows, rng.integers(1, 5)))
    if rng.random() < 0.3:
        centres = rng.normal(size=(rng.integers(2, 8), factors.shape[1]))
        factors = 0.4 * factors + centres[rng.integers(len(centres), size=rows)]
    loadings = rng.standard_t(3, size=(factors.shape[1], width))
    return _standard(own + _log_uniform(rng, 0.2, 2) * factors @ loadings)


def _column(rng: Generator, z: Floats) -> tuple[Floats, Floats]:
    """What the table shows (one column, or several indicators), and what acts on the target."""
    kind = rng.choice(7, p=[0.25, 0.17, 0.23, 0.15, 0.09, 0.06, 0.05])
    if kind == 0:
        return z, z
    if kind == 1:
        return ndtr(z), ndtr(z)
    if kind == 2:
        shown = np.exp(rng.uniform(0.3, 1.3) * z) * rng.choice([1, -1], p=[0.85, 0.15])
        return shown, z if rng.random() < 0.65 else shown
    if kind == 3:
        level = np.floor(ndtr(z) * rng.integers(3, 13))
        return level ** rng.choice([1, 1, 2]), level
    if kind == 4:
        flag = (z > rng.normal(0, 0.7)).astype(np.float64)
        return flag, flag
    if kind == 5:
        shown = np.maximum(z - rng.normal(0, 0.5), 0)
        return shown, shown ** rng.uniform(0.4, 1)
    levels = rng.integers(3, 7)
    indicators = 1.0 * (np.floor(ndtr(z) * levels)[:, None] == np.arange(levels))
    return indicators, indicators @ rng.normal(size=levels)


def _curve(rng: Generator, z: Floats) -> Floats:
    """One column's effect: straight, saturating, kinked, bowed, stepped or wavy."""
    at = z - rng.normal(0, 0.7)
    shapes = (
        lambda: z,
        lambda: np.tanh(at * _log_uniform(rng, 0.5, 3)),
        lambda: np.logaddexp(0, 4 * at * rng.choice([-1, 1])),
        lambda: np.sqrt(1 + at**2),
        lambda: 1.0 * (at > 0) + rng.normal(0, 0.2) * z,
        lambda: np.sin(at * _log_uniform(rng, 0.7, 3) + rng.uniform(0, math.tau)),
    )
    shape = shapes[rng.choice(6, p=[0.3, 0.2, 0.15, 0.15, 0.08, 0.12])]
    return _standard(shape() * rng.choice([-1, 1]))


def _tree(rng: Generator, z: Floats, strength: Floats, depth: int) -> Floats:
    """Switches within switches, with a level or a slope in each leaf."""
    column = z[:, rng.choice(len(strength), p=strength / strength.sum())]
    if depth == 0:
        return np.asarray(rng.normal() + rng.normal(0, 0.4) * column)
    gate = expit((column - rng.normal(0, 0.6)) * _log_uniform(rng, 3, 50))
    left, right = (_tree(rng, z, strength, depth - 1) for _ in range(2))
    return np.asarray(gate * left + (1 - gate) * right)


def _signal(rng: Generator, z: Floats, strength: Floats) -> Floats:
    count = len(strength)
    curves = np.column_stack([_curve(rng, column) for column in z.T])
    directions = rng.normal(size=(count, 24)) * strength[:, None] * _log_uniform(rng, 0.4, 1.6)
    pairs = rng.choice(count, size=(2, 3), p=strength / strength.sum())
    effects = [
        z @ (strength * rng.choice([-1, 1], count)),
        curves @ strength,
        np.cos(z @ directions * rng.lognormal(0, 0.4, 24) + rng.uniform(0, math.tau, 24)).sum(1),
        (curves[:, pairs[0]] * np.tanh(z[:, pairs[1]])) @ rng.normal(size=3),
        sum(_tree(rng, z, strength, int(rng.integers(1, 4))) for _ in range(rng.integers(1, 4))),
    ]
    shares = rng.dirichlet([0.5, 0.8, 0.35, 0.2, 0.25])
    return _standard(_standard(np.column_stack(effects)) @ np.sqrt(shares))


def _noise(rng: Generator, z: Floats, signal: Floats) -> Floats:
    rows = len(signal)
    noise = rng.standard_t(_log_uniform(rng, 3, 40), rows)
    if rng.random() < 0.25:
        noise = _standard(noise + rng.uniform(0, 2) * rng.exponential(size=rows))
    if rng.random() < 0.5:
        driver = signal if rng.random() < 0.4 else _curve(rng, z[:, rng.integers(z.shape[1])])
        noise *= np.exp(rng.uniform(0.1, 0.6) * driver.clip(-2.5, 2.5))
    return noise * min(rng.lognormal(math.log(0.35), 0.95), 2.0)


def _observed(rng: Generator, signal: Floats, noise: Floats) -> tuple[Floats, Floats]:
    """The target and its noise-free twin, after the same distortions."""
    both = np.stack([signal + noise, signal])
    both = (both / (both[0].std() + 1e-9)).clip(-6, 6)
    kind = rng.choice(4, p=[0.42, 0.36, 0.14, 0.08])
    if kind == 1:
        both = np.exp(_log_uniform(rng, 0.15, 1.2) * both) * rng.choice([1, -1], p=[0.92, 0.08])
    elif kind == 2:
        both = np.logaddexp(0, rng.uniform(1, 3) * (both + rng.normal(0.5, 0.6)))
    elif kind == 3:
        both = np.tanh(rng.uniform(0.3, 0.9) * (both + rng.normal(0, 0.6)))
    both /= both[0].std() + 1e-9
    if rng.random() < 0.15:
        step = _log_uniform(rng, 0.1, 1.2)
        both[0] = np.round(both[0] / step) * step
    if rng.random() < 0.08:
        both = np.maximum(both, np.quantile(both[0], rng.uniform(0.05, 0.4)))
    return both[0], both[1]
