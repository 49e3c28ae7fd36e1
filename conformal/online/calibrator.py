"""From point forecasts to intervals: standardize the errors, centre them, and track a threshold."""

import math
from collections.abc import Sequence

import numpy as np

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.guarantee import Guarantee
from conformal.online.buffers import DelayLine, SlidingWindow
from conformal.online.methods import OnlineMethod
from conformal.online.scale import ScaleModel
from conformal.online.tracker import ThresholdTracker, count_required_scores

MEAN, SCALE, IS_DEGENERATE, CENTRES = 0, 1, 2, slice(3, None)
"""The columns of a forecast. There is a centre for each level."""
MAX_ERROR = 30.0
"""The limit of the standardized errors from which centres and quantiles are estimated."""
SIGNS = np.array([-1.0, 1.0])[:, None, None]
ROUNDING_MARGIN = 1e-12
"""Keeps a value whose score equals the threshold inside the interval."""
CENTRE_INTERVAL = 32
CENTRE_PRIOR_COUNT = 200
MIN_SCALE_COUNT = 2
"""The errors that a scale needs before it is used."""
GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


class ShortHistoryError(InputError):
    """The backtest gives the longest horizon too few scores for a finite interval."""


def make_short_history_error(
    value_count: int, horizon: int, alpha: float, shortfall: int = 0
) -> ShortHistoryError:
    required = max(value_count + shortfall, count_required_scores(alpha) + 2 * horizon + 4)
    return ShortHistoryError(
        f"The history is too short: it has {value_count} values, and horizon={horizon} at "
        f"alpha={alpha:g} needs at least {required}. Add history, shorten the horizon, or raise "
        "alpha."
    )


class ForecastCalibrator:
    """Intervals around a stream of forecasts, at one or more levels.

    The score is |(value - mean) / scale - centre|. The centre is midway between the equal-tailed
    quantiles of recent standardized errors, so skewed or biased errors shift the interval.

    `values` [T], `means` and `spreads` [T, H] are a backtest, which fills the windows. Misses are
    counted from the forecast that follows it. With `bounds` None, intervals stop at zero until a
    negative value is seen.
    """

    def __init__(
        self,
        values: Floats,
        means: Floats,
        spreads: Floats | None,
        *,
        season: int,
        method: OnlineMethod,
        alphas: Sequence[float],
        bounds: tuple[float, float] | None,
    ) -> None:
        horizon = means.shape[1]
        self.alphas, self.bounds = np.array(alphas), bounds
        self.scale_model = ScaleModel(horizon, season)
        self.errors = SlidingWindow(horizon, method.window)
        self.issued = DelayLine(horizon, 3 + len(alphas))
        self.forecast = np.zeros((horizon, 3 + len(alphas)))
        self.error_counts = np.zeros(horizon, dtype=np.intp)
        self.is_non_negative = True
        scores = np.empty((len(values), horizon, len(alphas)))
        for index, value in enumerate(values.tolist()):
            scores[index] = self._score_value(value)[1]
            self._issue_forecast(means[index], None if spreads is None else spreads[index])
        shortfall = count_required_scores(min(alphas)) - np.isfinite(scores).sum(axis=0).min()
        if shortfall > 0:
            value_count = int(np.isfinite(values).sum())
            raise make_short_history_error(value_count, horizon, min(alphas), int(shortfall))
        self.has_zero_floor = bounds is None and self.is_non_negative
        self.trackers = [
            ThresholdTracker(scores[..., index], method, alpha)
            for index, alpha in enumerate(alphas)
        ]

    def update(self, values: Floats, means: Floats, spreads: Floats | None) -> None:
        for index, value in enumerate(values.tolist()):
            scores, window_scores = self._score_value(value)
            self._issue_forecast(means[index], None if spreads is None else spreads[index])
            for level_index, tracker in enumerate(self.trackers):
                tracker.update(scores[:, level_index], window_scores[:, level_index])

    def compute_endpoints(self) -> Floats:
        """[2, levels, H]. An empty set becomes a point, and a higher level contains a lower one."""
        means, scales = self.forecast[:, MEAN], self.forecast[:, SCALE]
        centres = self.forecast[:, CENTRES].T
        half_widths = np.maximum([tracker.thresholds for tracker in self.trackers], 0.0)
        endpoints = means + scales * (centres + SIGNS * (half_widths + ROUNDING_MARGIN))
        if len(self.alphas) > 1:
            order = np.argsort(-self.alphas)
            endpoints[0, order] = np.minimum.accumulate(endpoints[0, order])
            endpoints[1, order] = np.maximum.accumulate(endpoints[1, order])
        return self._clip_values(endpoints, endpoints[1, self.alphas.argmin()])

    def compute_means(self) -> Floats:
        """[H]: the model's forecasts, moved inside the narrowest interval if they lie outside."""
        lower, upper = self.compute_endpoints()[:, self.alphas.argmax()]
        return np.asarray(np.clip(self.forecast[:, MEAN], lower, upper))

    def compute_quantiles(self, levels: Floats) -> Floats:
        """[H, L]"""
        means, scales = self.forecast[:, MEAN], self.forecast[:, SCALE]
        quantiles = means + scales * self._estimate_error_quantiles(levels).T
        return self._clip_values(quantiles, self.compute_endpoints()[1].max(axis=0)).T

    def _clip_values(self, values: Floats, upper: Floats) -> Floats:
        """values [..., H]. The inferred floor is skipped where even `upper` [H] is negative."""
        if self.bounds is not None:
            return np.asarray(np.clip(values, *self.bounds))
        if self.is_non_negative:
            return np.maximum(values, 0.0, out=values, where=upper >= 0)
        return values

    def get_guarantee(self, level_index: int) -> Guarantee:
        # The first negative value removes the floor, but up to H clipped intervals were issued.
        extra_miss_count = len(self.forecast) if self.has_zero_floor else 0
        return self.trackers[level_index].get_guarantee(extra_miss_count)

    def _score_value(self, value: float) -> tuple[Floats, Floats]:
        """The scores [H, levels] of the forecasts of `value`: to count misses, and to store."""
        due = self.issued.get_due()
        errors = value - due[:, MEAN]
        standardized = errors / due[:, SCALE]
        self.scale_model.observe(value, errors)
        self.is_non_negative &= not value < 0
        if self.error_counts[-1] < MIN_SCALE_COUNT:
            self.error_counts += errors == errors
        scores = window_scores = np.abs(standardized[:, None] - due[:, CENTRES])
        if np.count_nonzero(is_degenerate := due[:, IS_DEGENERATE] > 0):
            # A scale at its floor gives scores of 0 or of 1e14, which are useless once the series
            # varies. The window gets evenly spread Laplace scores instead. Raising a counted score
            # can only add misses.
            substitute = -math.log1p(-(self.scale_model.step_count * GOLDEN_RATIO % 1))
            is_replaced = is_degenerate[:, None] & (scores == scores)
            window_scores = np.where(is_replaced, substitute, scores)
            scores = np.maximum(scores, window_scores)
            standardized[is_degenerate] = math.nan
        self.errors.append(np.minimum(np.maximum(standardized, -MAX_ERROR), MAX_ERROR))
        return scores, window_scores

    def _issue_forecast(self, means: Floats, spreads: Floats | None) -> None:
        model, forecast = self.scale_model, self.forecast
        forecast[:, MEAN] = means
        forecast[:, SCALE] = model.predict_scales(means, spreads)
        forecast[:, IS_DEGENERATE] = model.find_degenerate()
        if self.error_counts[-1] < MIN_SCALE_COUNT:
            forecast[self.error_counts < MIN_SCALE_COUNT, SCALE] = math.nan
        if model.step_count % CENTRE_INTERVAL == 0:
            self._update_centres()
        self.issued.push(forecast)

    def _update_centres(self) -> None:
        levels = np.concatenate([self.alphas / 2, 1 - self.alphas / 2])
        lower, upper = np.split(self._estimate_error_quantiles(levels), 2, axis=1)
        self.forecast[:, CENTRES] = (lower + upper) / 2

    def _estimate_error_quantiles(self, levels: Floats) -> Floats:
        """[H, L], shrunk towards those of a distribution that is symmetric about zero."""
        quantiles = self.errors.interpolate_quantiles(np.concatenate([levels, 1 - levels]))
        direct, mirrored = np.split(quantiles, 2, axis=1)
        # Errors h steps ahead overlap, so n of them are worth about n / h independent ones.
        counts = (self.errors.get_counts() / np.arange(1, len(direct) + 1))[:, None]
        shrinkage = CENTRE_PRIOR_COUNT / (counts + CENTRE_PRIOR_COUNT)
        return np.asarray(direct - shrinkage * (direct + mirrored) / 2)
