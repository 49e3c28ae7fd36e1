"""A prediction as a distribution: an increasing map between targets and normal scores.

With quantiles, the map is linear between them and beyond them. Otherwise it is the standardized
residual, with a scale of 1 if the prediction has none.
"""

from statistics import NormalDist
from typing import Literal

import numpy as np

from conformal.arrays import Floats
from conformal.prediction import Prediction

MINIMUM_SCALE = 1e-150
"""Scales of zero, as for a constant target, then act as equal scales rather than as 0 / 0."""
MINIMUM_STEP = 1e-9
"""Separates tied knots, as a fraction of their range."""


def standardize(y: Floats, prediction: Prediction, side: Literal["left", "right"]) -> Floats:
    """The normal score of y under the prediction. Their shapes must broadcast.

    Tied quantiles are a point mass, which spans a range of scores; `side` picks its end.
    """
    if prediction.quantiles is None:
        return (y - prediction.mean) / (1 if prediction.scale is None else prediction.scale)
    scores, knots = _compute_knots(prediction.quantiles, prediction.levels)
    return interpolate(y, knots, scores, side)


def unstandardize(z: Floats, prediction: Prediction) -> Floats:
    """The inverse of `standardize`."""
    if prediction.quantiles is None:
        return prediction.mean + z * (1 if prediction.scale is None else prediction.scale)
    return interpolate(z, *_compute_knots(prediction.quantiles, prediction.levels))


def get_quantile(prediction: Prediction, level: float) -> Floats:
    """The learner's own quantile at one level, before any calibration."""
    z = _to_normal_scores(level)
    if prediction.quantiles is None:
        return unstandardize(z, prediction)
    return interpolate(z, _to_normal_scores(prediction.levels), prediction.quantiles)


def interpolate(
    x: Floats, inputs: Floats, outputs: Floats, side: Literal["left", "right"] = "right"
) -> Floats:
    """The piecewise linear function through knots [L] or [..., L], extended at both ends."""
    if inputs.ndim == 1:
        index = inputs[1:-1].searchsorted(x, side=side)
    else:
        is_below = np.less_equal if side == "right" else np.less
        index = is_below(inputs[..., 1:-1], x[..., None]).sum(axis=-1)

    def gather(knots: Floats, offset: int) -> Floats:
        if knots.ndim == 1 or np.ndim(index) == 0:
            return knots[..., index + offset]
        shape = np.broadcast_shapes(index.shape, knots.shape[:-1])
        knots = np.broadcast_to(knots, (*shape, knots.shape[-1]))
        return np.take_along_axis(knots, np.broadcast_to(index + offset, shape)[..., None], -1)[
            ..., 0
        ]

    start, base = gather(inputs, 0), gather(outputs, 0)
    return base + (x - start) / (gather(inputs, 1) - start) * (gather(outputs, 1) - base)


def separate_ties(knots: Floats) -> Floats:
    """Non-decreasing knots [..., L] -> strictly increasing ones."""
    magnitude = np.abs(knots[..., [0, -1]]).max(axis=-1, keepdims=True)
    step = np.maximum(MINIMUM_STEP * (knots[..., -1:] - knots[..., :1]), 1e-15 * magnitude)
    return knots + np.maximum(step, MINIMUM_SCALE) * np.arange(knots.shape[-1])


def _to_normal_scores(levels: float | tuple[float, ...]) -> Floats:
    # Not SciPy's, which `icl.gpu_check` does without.
    return np.asarray(np.vectorize(NormalDist().inv_cdf, otypes=[np.float64])(levels))


def _compute_knots(quantiles: Floats, levels: tuple[float, ...]) -> tuple[Floats, Floats]:
    """Normal scores [L + 2] and their targets [..., L + 2], with one knot in each tail."""
    scores = _to_normal_scores(levels)
    slopes = np.diff(quantiles[..., [0, 1, -2, -1]])[..., ::2] / np.diff(scores)[[0, -1]]
    # Tied extreme quantiles would otherwise give a tail no width.
    overall = (quantiles[..., -1:] - quantiles[..., :1]) / (scores[-1] - scores[0])
    smallest = MINIMUM_STEP * np.abs(quantiles[..., :1]) + MINIMUM_SCALE
    slopes = np.maximum(slopes, np.maximum(overall / 4, smallest))
    parts = quantiles[..., :1] - slopes[..., :1], quantiles, quantiles[..., -1:] + slopes[..., 1:]
    scores = np.concatenate([[scores[0] - 1], scores, [scores[-1] + 1]])
    return scores, np.concatenate(parts, axis=-1)
