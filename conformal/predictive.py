"""Predictive quantiles and probabilities: the learner's distribution, recalibrated.

The held-out targets' normal scores under their own predictions are matched to their ranks. That
gives an increasing, piecewise linear map, so quantiles and probabilities are each other's inverse.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from scipy.special import ndtr, ndtri

from conformal.arrays import Floats
from conformal.calibration import Calibration
from conformal.distribution import interpolate, separate_ties, standardize, unstandardize
from conformal.errors import InputError
from conformal.prediction import Prediction

MINIMUM_ROWS = 2
PRIOR_ROWS = 100
"""A learner's own quantiles count as much as this many held-out rows."""


@dataclass(frozen=True)
class Recalibration:
    observed: Floats
    """[C + 2]: increasing standardized targets, with one knot in each tail."""
    nominal: Floats
    """[C + 2]: the normal scores of their ranks."""

    @classmethod
    def fit(cls, calibration: Calibration) -> Self:
        calibration = calibration.select(np.flatnonzero(calibration.has_held_out_prediction))
        if (count := len(calibration.y)) < MINIMUM_ROWS:
            raise InputError(
                f"A distribution needs {MINIMUM_ROWS} calibration rows; got {count}. Add rows."
            )
        scores, groups = _compute_scores(calibration), calibration.design.groups
        order = scores.argsort()
        masses = np.ones(count) if groups is None else 1 / np.bincount(groups)[groups[order]]
        # With equal masses, the ranks are 1 / (C + 1) to C / (C + 1).
        nominal = ndtri((masses.cumsum() - masses / 2 + 0.5) / (masses.sum() + 1))
        observed = scores[order]
        if calibration.held_out.quantiles is not None:
            # The ranks of a few rows are noisier than the shape that the learner predicts.
            observed += (nominal - observed) * PRIOR_ROWS / (PRIOR_ROWS + masses.sum())
        # The outermost pair alone would give each tail an erratic slope.
        reach = max(1, count // 10)
        slopes = [
            (observed[a] - observed[b]) / (nominal[a] - nominal[b])
            for a, b in ((reach, 0), (-1, -1 - reach))
        ]
        observed = np.concatenate([[observed[0] - slopes[0]], observed, [observed[-1] + slopes[1]]])
        return cls(separate_ties(observed), np.r_[nominal[0] - 1, nominal, nominal[-1] + 1])

    def compute_quantiles(self, prediction: Prediction, levels: Floats) -> Floats:
        """prediction [Q, 1], levels [L] -> [Q, L]"""
        return unstandardize(interpolate(ndtri(levels), self.nominal, self.observed), prediction)

    def compute_cdf(self, prediction: Prediction, values: Floats) -> Floats:
        """prediction [Q, 1], values [Q, V] -> [Q, V]"""
        with np.errstate(over="ignore"):
            scores = interpolate(
                standardize(values, prediction, "right"), self.observed, self.nominal
            )
        return np.asarray(ndtr(scores))


def _compute_scores(calibration: Calibration) -> Floats:
    """The held-out targets' normal scores, drawn at random within any point mass."""
    left = standardize(calibration.y, calibration.held_out, "left")
    right = standardize(calibration.y, calibration.held_out, "right")
    drawn = ndtri(np.random.default_rng(0).uniform(ndtr(left), ndtr(np.maximum(left, right))))
    return np.where(right > left + 1e-9, drawn.clip(left, right), left)
