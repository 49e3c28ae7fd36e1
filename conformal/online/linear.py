"""The default model: an average of ridge regressions, updated in constant time."""

import math

import numpy as np

from conformal.arrays import Floats
from conformal.online.buffers import DelayLine
from conformal.online.features import SeriesFeatures
from conformal.prediction import Prediction

PENALTIES = ((1.0, 0.01), (10.0, 0.3), (30.0, 10.0), (300.0, 300.0))
"""For each candidate: a constant, and a multiple of the feature's mean square."""
MAX_REFIT_INTERVAL = 32
FORGETTING_RATE = 0.001
LOSS_RATE = 0.01
LOSS_SHARPNESS = 0.3
SCALE_RATES = (0.1, 0.005)
HUBER_THRESHOLD = 2.0
OUTLIER_RATIO = 30.0
MIN_OUTLIER_HISTORY = 30
WARM_UP_STEPS = 3


class LinearForecaster:
    """Predicts the change from the last value, with separate coefficients for each horizon.

    Rows are divided by the recent error size, or by their own error if that is far larger. That
    makes the penalties free of units, and limits the influence of outliers. Only the discounted
    normal equations are stored. Candidates are weighted exponentially by their recent errors.
    """

    def __init__(self, horizon: int, season: int) -> None:
        self.features = SeriesFeatures(horizon, season, MAX_REFIT_INTERVAL)
        feature_count, candidate_count = self.features.multipliers.shape[-1], len(PENALTIES)
        # The last row and column belong to the target.
        self.gram = np.zeros((horizon, feature_count + 1, feature_count + 1))
        self.row_count = 0.0
        self.coefficients = np.zeros((horizon, candidate_count, feature_count))
        self.losses = np.zeros((horizon, candidate_count))
        self.weights = np.full((horizon, candidate_count), 1 / candidate_count)
        self.scales = np.zeros((len(SCALE_RATES), horizon))
        self.error_counts = np.zeros(horizon)
        self.issued = DelayLine(horizon, candidate_count)
        self.pending_errors = np.empty((MAX_REFIT_INTERVAL, horizon, candidate_count))
        self.pending_count = 0
        self.next_value, self.outlier_limit, self.outlier_sign = math.nan, math.inf, 0.0

    def run_backtest(self, values: Floats) -> Prediction:
        return self.advance(values)

    def advance(self, values: Floats) -> Prediction:
        """A missing value is replaced by its forecast."""
        forecasts = np.empty((len(values), len(self.gram)))
        for index, value in enumerate(values.tolist()):
            forecasts[index] = self._advance_step(value)
        if (count := WARM_UP_STEPS + len(values) - self.features.step_count) > 0:
            forecasts[:count] = np.nan
        return Prediction(forecasts)

    def _advance_step(self, value: float) -> Floats:
        self.pending_errors[self.pending_count] = value - self.issued.get_due()
        self.pending_count += 1
        value = self.next_value if math.isnan(value) else self._clean_value(value)
        self.features.append(value)
        step_count = self.features.step_count
        if self.pending_count >= min(step_count / 16, MAX_REFIT_INTERVAL):
            self._refit()
        candidates = np.matvec(self.coefficients, self.features.compute_features(step_count - 1))
        self.issued.push(value + candidates)
        forecasts: Floats = value + np.vecdot(candidates, self.weights)
        self.next_value = float(forecasts[0])
        return forecasts

    def _clean_value(self, value: float) -> float:
        """Clip one extreme error. A second of the same sign is a level shift of the whole past."""
        error = value - self.next_value
        previous_sign, self.outlier_sign = self.outlier_sign, 0.0
        if not abs(error) > self.outlier_limit:
            return value
        if error * previous_sign > 0:
            self.features.shift_level(error)
            return value
        self.outlier_sign = math.copysign(1, error)
        return self.next_value + self.outlier_sign * self.outlier_limit

    def _refit(self) -> None:
        errors = self.pending_errors[: self.pending_count]  # [T, H, E]
        count, self.pending_count = self.pending_count, 0
        sizes = np.abs(np.vecdot(errors, self.weights))
        scales = np.maximum(self._update_scales(sizes), sizes / HUBER_THRESHOLD)
        # A row with no target, or one in a constant stretch, gets weight 0.
        factors = np.divide(1, scales, out=np.zeros_like(scales), where=scales > 0)[..., None]
        losses = np.minimum(np.abs(np.nan_to_num(errors)) * factors, 10).sum(axis=0)
        self.losses = (1 - LOSS_RATE) ** count * self.losses + losses
        weights = np.exp(LOSS_SHARPNESS * (self.losses.min(axis=1, keepdims=True) - self.losses))
        self.weights = weights / weights.sum(axis=1, keepdims=True)

        targets = np.arange(self.features.step_count - count, self.features.step_count)[:, None]
        origins = targets - np.arange(1, len(self.gram) + 1)
        changes = self.features.get_values(targets) - self.features.get_values(origins)
        features = self.features.compute_features(origins[:, None, :, None])
        rows = np.concatenate([features, np.nan_to_num(changes)[..., None]], axis=2) * factors
        rows = rows.transpose(1, 0, 2)
        discount = (1 - FORGETTING_RATE) ** count
        self.gram = discount * self.gram + rows.mT @ rows
        self.row_count = discount * self.row_count + count
        self._solve_coefficients()

    def _update_scales(self, sizes: Floats) -> Floats:
        """Absolute errors [T, H] -> [H]: the mean of a fast and a slow average of them."""
        counts = (sizes > 0).sum(axis=0)
        self.error_counts += counts
        rates = 1 - (1 - np.array(SCALE_RATES)[:, None]) ** counts
        rates = np.maximum(rates, counts / np.maximum(self.error_counts, 1))
        self.scales += rates * (np.nansum(sizes, axis=0) / np.maximum(counts, 1) - self.scales)
        if self.error_counts[0] >= MIN_OUTLIER_HISTORY:
            self.outlier_limit = OUTLIER_RATIO * float(self.scales[:, 0].max())
        return np.asarray(self.scales.mean(axis=0))

    def _solve_coefficients(self) -> None:
        gram, moments = self.gram[:, None, :-1, :-1], self.gram[:, None, :-1, -1:]
        constant, relative = np.array(PENALTIES).T[..., None]
        diagonal = np.arange(gram.shape[-1])
        systems = np.repeat(gram, len(PENALTIES), axis=1)
        mean_squares = gram[..., diagonal, diagonal] / self.row_count
        systems[..., diagonal, diagonal] += constant + relative * mean_squares
        self.coefficients = np.linalg.solve(systems, moments)[..., 0]
