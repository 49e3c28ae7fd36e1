"""From the components' predictions to quantiles, by their errors on held-out rows.

Axes: H components, 3 summaries (a median, and a scale on each side), J held-out rows, F folds and
L levels. Every fold has a combiner of its own, which never reads the row that the fold leaves out.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import ndtr, stdtrit

from conformal.arrays import Floats
from icl.networks.stack.target import ANCHOR

NORMAL_SCORES = np.concatenate([[-6, -4.5, -3.5], np.linspace(-2.8, 2.8, 21), [3.5, 4.5, 6]])
LEVELS = tuple(ndtr(NORMAL_SCORES).tolist())
MEAN_ABSOLUTE_SCORE = 0.8
"""Of a standard normal. Standardized errors are scaled to match it."""
# Each of these priors counts as much as this many held-out rows.
MEDIAN_PRIOR_ROWS, MEAN_PRIOR_ROWS, SCALE_PRIOR_ROWS, SHAPE_PRIOR_ROWS = 5, 20, 20, 120
DISAGREEMENT = 0.6
"""The fraction of the variance between the components that is added to the scale's square."""


@dataclass(frozen=True)
class Combiner:
    weights: Floats  # [H, F], of the medians
    mean_weights: Floats  # [H, F]
    scale_weights: Floats  # [H, F], which also correct each component's scale
    scale_floor: Floats  # [F]
    is_used: Floats  # [J, F]
    sizes: Floats  # [J, F], the absolute standardized errors, over their mean
    shape: Floats  # [F, L], the quantiles of the standardized errors

    @classmethod
    def fit(
        cls, predictions: Floats, y: Floats, is_used: Floats, proximity: Floats, prior: Floats
    ) -> Self:
        """predictions [H, 3, J, F] and y [J]; `proximity` [J, J] has a zero diagonal.

        `prior` [2, H] holds each component's prior weight, and the fraction of its mean error that
        is added to its scale.
        """
        count, errors = is_used.sum(axis=0), (y[:, None] - predictions[:, 0]) * is_used
        prior_weights = prior[0, :, None] / prior[0].sum()
        weights = _fit_weights(errors, count, prior_weights, is_squared=False)
        mean_errors = (y[:, None] - _compute_means(predictions)) * is_used
        mean_weights = _fit_weights(mean_errors, count, prior_weights, is_squared=True)
        floors = prior[1, :, None] * np.abs(errors).sum(axis=1) / np.maximum(count, 1) + 1e-9
        residuals = np.einsum("hf,hjf->jf", weights, errors)
        sizes = np.abs(residuals) / (predictions[:, 1:].mean(axis=1) + floors[:, None])
        factors = _shrink(sizes.clip(max=6), count)
        scale_weights = (prior_weights + weights) / 2 * factors
        floor, empty = (scale_weights * floors).sum(axis=0), np.empty(0)
        combiner = cls(weights, mean_weights, scale_weights, floor, is_used, empty, empty)
        _, below, above = combiner.mix(predictions)
        scores = residuals / np.where(residuals > 0, above, below)
        sizes = np.abs(scores).clip(max=5)
        factor = _shrink(sizes, count)
        combiner = replace(combiner, sizes=sizes / (factor * MEAN_ABSOLUTE_SCORE))
        scores /= factor * combiner._compute_local_factor(proximity)
        return replace(combiner, shape=factor[:, None] * _fit_shape(scores, is_used))

    def mix(self, predictions: Floats) -> tuple[Floats, Floats, Floats]:
        """[H, 3, Q, F] -> the median, and the scales below and above it, each [Q, F]."""
        medians = predictions[:, 0]
        median = np.einsum("hf,hqf->qf", self.weights, medians)
        disagreement = np.einsum("hf,hqf->qf", self.weights, (medians - median) ** 2)
        scales = (
            np.einsum("hf,hsqf->sqf", self.scale_weights, predictions[:, 1:]) + self.scale_floor
        )
        # Quantiles increase only while the two sides are of similar size.
        scales = np.maximum(scales, 0.2 * scales[::-1])
        below, above = np.sqrt(scales**2 + DISAGREEMENT * disagreement)
        return median, below, above

    def compute_mean(self, predictions: Floats) -> Floats:
        """[H, 3, Q, F] -> [Q, F]"""
        return np.asarray(np.einsum("hf,hqf->qf", self.mean_weights, _compute_means(predictions)))

    def compute_quantiles(self, summaries: Sequence[Floats], proximity: Floats) -> Floats:
        """The outputs of `mix`, and the queries' proximity [Q, J] -> [Q, F, L]."""
        return _apply_shape(summaries, self._compute_local_factor(proximity), self.shape)

    def compute_own_quantiles(self, summaries: Sequence[Floats], proximity: Floats) -> Floats:
        """As `compute_quantiles`, with each fold at its own held-out row only: [F] -> [F, L]."""
        factor = self._compute_local_factor(proximity).diagonal()
        return _apply_shape(summaries, factor, self.shape)

    def _compute_local_factor(self, proximity: Floats) -> Floats:
        """[Q, F]: the relative size of the errors of similar rows, shrunk halfway towards 1."""
        return np.asarray((proximity @ self.sizes + 1) / (proximity @ self.is_used + 1))


def _compute_means(predictions: Floats) -> Floats:
    """For a log-normal, the mean exceeds the median by a third of the difference of the scales."""
    return np.asarray(predictions[:, 0] + (predictions[:, 2] - predictions[:, 1]) / 3)


def _shrink(sizes: Floats, count: Floats) -> Floats:
    """[..., J, F] -> [..., F]: the factor that corrects a scale, shrunk towards 1."""
    return (sizes.sum(axis=-2) / MEAN_ABSOLUTE_SCORE + SCALE_PRIOR_ROWS) / (
        count + SCALE_PRIOR_ROWS
    )


def _fit_weights(errors: Floats, count: Floats, prior: Floats, is_squared: bool) -> Floats:
    """Mirror descent on the log of the mean loss, plus a divergence from the prior weights."""
    strength = count / (MEAN_PRIOR_ROWS if is_squared else MEDIAN_PRIOR_ROWS)
    weights = prior.repeat(len(count), axis=1)
    logits = np.log(weights)
    for _ in range(30):
        residuals = np.einsum("hf,hjf->jf", weights, errors)
        losses = residuals**2 if is_squared else np.abs(residuals)
        total = losses.sum(axis=0) + 1e-24
        # A smoothed sign keeps the weights continuous in the labels.
        slopes = residuals / (1 if is_squared else losses + 0.2 * total / np.maximum(count, 1))
        gradient = np.einsum("jf,hjf->hf", slopes, errors) / total
        curvature = np.abs(gradient - (weights * gradient).sum(axis=0)).max(axis=0).clip(min=1)
        logits -= (
            1.5 * (strength * gradient + logits - np.log(prior)) / (2 + strength * curvature / 2)
        )
        logits -= np.logaddexp.reduce(logits)
        weights = np.exp(logits)
    return weights


def _fit_shape(scores: Floats, is_used: Floats) -> Floats:
    """[F, L]: empirical quantiles of scores [J, F], shrunk towards those of Student's t."""

    def compute_prior(levels: Floats) -> Floats:
        # 0.905 gives t with 8 degrees of freedom a normal's mean absolute value.
        return np.asarray(0.905 * stdtrit(8, levels))

    count, prior = int(is_used[:, 0].sum()), compute_prior(np.array(LEVELS))
    if count < 2:
        return np.tile(prior, (is_used.shape[1], 1))
    ordered = np.sort(np.where(is_used > 0, scores, np.inf), axis=0)[:count]
    nominal = compute_prior(np.arange(1, count + 1) / (count + 1))
    positions = np.interp(prior, nominal, np.arange(count))
    index = np.minimum(positions.astype(int), count - 2)
    empirical = ordered[index].T + (positions - index) * np.diff(ordered, axis=0)[index].T
    empirical += prior - prior.clip(nominal[0], nominal[-1])
    return np.asarray(prior + (empirical - prior) * count / (count + SHAPE_PRIOR_ROWS))


def _apply_shape(summaries: Sequence[Floats], factor: Floats, shape: Floats) -> Floats:
    """The scale moves smoothly from `below` at the score -ANCHOR to `above` at ANCHOR."""
    median, below, above = summaries
    skew = np.log(above / below) / (2 * np.tanh(ANCHOR / 2))
    quantiles = np.exp(skew[..., None] * np.tanh(shape / 2))
    quantiles *= shape
    quantiles *= (factor * np.sqrt(below * above))[..., None]
    return np.asarray(np.add(quantiles, median[..., None], out=quantiles))
