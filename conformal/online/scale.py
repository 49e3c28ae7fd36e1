"""The expected size of the next errors, learned online."""

import math

import numpy as np

from conformal.arrays import Bools, Floats
from conformal.online.buffers import DelayLine

ERROR_RATES = (0.005, 0.04, 0.25)
"""The first average is the baseline, to which the others are compared."""
PHASE_RATE = 0.05
PHASE_PRIOR_COUNT = 3
LEVEL_RATE = 0.02
INITIAL_EXPONENTS = (0.4, 0.15, 0.5, 0.1, 0.4, 0.0)
"""For the two faster averages, the phase, the level, the model's own spread, and the intercept."""
LEARNING_RATE = 0.1
MAX_RATIO = 6.0
MIN_RATIO = 0.1
OUTLIER_RATIO = 12.0


class ScaleModel:
    """A slow average of each horizon's absolute errors, times a product of powers of ratios.

    The ratios compare faster averages, the errors at the target's seasonal phase, the size of the
    forecast and the model's own spread with their usual values. AdaGrad fits the exponents to the
    Laplace likelihood, so a ratio that does not predict the errors is ignored.
    """

    def __init__(self, horizon: int, season: int) -> None:
        self.averages = np.zeros((horizon, len(ERROR_RATES)))
        # Errors h steps ahead overlap and arrive late, so longer horizons adapt more slowly.
        slowdown = np.arange(1.0, horizon + 1)[:, None] ** -0.5
        self.rates, self.learning_rates = slowdown * ERROR_RATES, slowdown**2 * LEARNING_RATE
        self.error_counts = np.zeros((horizon, 1))
        self.phase_ratios = np.ones((season, horizon))
        self.exponents = np.tile(INITIAL_EXPONENTS, (horizon, 1))
        self.exponents[:, :2] *= slowdown
        self.gradient_norms = np.ones_like(self.exponents)
        self.ratios = np.ones_like(self.exponents)
        self.ratios[:, -1] = math.e
        self.size_thresholds, self.size_limits = np.ones(horizon), np.full(horizon, np.inf)
        self.issued = DelayLine(horizon, len(INITIAL_EXPONENTS) + 1)
        self.horizon_indices = indices = np.arange(horizon)
        # In a long season each phase has few errors, and resembles its neighbours.
        self.phase_weights = np.array([0.0, 1.0, 0.0] if season < 24 else [0.25, 0.5, 0.25])
        self.phase_offsets = (indices + np.arange(3)[:, None]) * horizon + indices
        self.step_count = self.value_count = self.gap_length = 0
        self.level = self.magnitude = self.dispersion = 0.0
        self.spread_offsets, self.spread_counts = np.zeros((2, horizon))

    def observe(self, value: float, errors: Floats) -> None:
        """Record a value, and the errors [H] of its forecasts. Either may be NaN."""
        self.step_count += 1
        self.gap_length = self.gap_length + 1 if math.isnan(value) else 0
        if self.gap_length:
            return
        self.value_count += 1
        rate = max(LEVEL_RATE, 1 / self.value_count)
        self.level += rate * (value - self.level)
        self.magnitude += rate * (abs(value) - self.magnitude)
        self.dispersion += rate * (abs(value - self.level) - self.dispersion)

        sizes, floor = np.abs(errors), self._get_floor()
        # Learning starts at the first inexact forecast, so a constant start leaves no trace.
        is_informative = sizes > self.size_thresholds * floor
        if np.count_nonzero(is_informative) == len(sizes):
            self._learn_sizes(sizes, slice(None), floor)
        else:
            self._learn_sizes(sizes[is_informative], is_informative, floor)

    def _learn_sizes(self, sizes: Floats, rows: slice | Bools, floor: float) -> None:
        """`sizes` are the absolute errors of the horizons `rows`."""
        due, averages = self.issued.get_due()[rows], self.averages[rows]
        gradients = (np.minimum(sizes / due[:, -1], MAX_RATIO) - 1.0)[:, None] * due[:, :-1]
        self.gradient_norms[rows] = norms = np.hypot(self.gradient_norms[rows], gradients)
        self.exponents[rows] += self.learning_rates[rows] * gradients / norms
        # One outlier must not widen intervals for long, but the first error counts in full.
        sizes = np.minimum(sizes, self.size_limits[rows])
        counts = self.error_counts[rows] = self.error_counts[rows] + 1.0
        averages += np.maximum(self.rates[rows], 1.0 / counts) * (sizes[:, None] - averages)
        baseline = averages[:, 0] = np.minimum(averages[:, 0], MAX_RATIO * averages[:, 1])
        self.averages[rows], self.size_thresholds[rows] = averages, -1.0
        self.size_limits[rows] = OUTLIER_RATIO * np.maximum(baseline, averages[:, 2]) + floor
        if (season := len(self.phase_ratios)) > 1:
            rate = max(PHASE_RATE, 1 / (self.step_count / season + PHASE_PRIOR_COUNT))
            phase = self.phase_ratios[self.step_count % season]
            phase[rows] += rate * (np.minimum(sizes / (baseline + floor), MAX_RATIO) - phase[rows])

    def predict_scales(self, means: Floats, spreads: Floats | None) -> Floats:
        """[H], positive. Call it once after each `observe`."""
        ratios, baseline = self.ratios, self.averages[:, 0] + self._get_floor()
        ratios[:, :2] = self.averages[:, 1:] / baseline[:, None]
        if len(self.phase_ratios) > 1:
            ratios[:, 2] = self._get_phase_ratios()
        ratios[:, 3] = (np.abs(means) + baseline) / (self.magnitude + baseline)
        if spreads is not None:
            ratios[:, 4] = self._centre_spread_ratios(spreads / baseline)
        # fmax also replaces the NaN of a missing forecast.
        logs = np.log(np.minimum(np.fmax(ratios, MIN_RATIO), MAX_RATIO))
        scales: Floats = baseline * np.exp(np.vecdot(logs, self.exponents))
        if self.gap_length:
            scales *= self._compute_gap_factors()
        self.issued.push(np.concatenate([logs, scales[:, None]], axis=1))
        return scales

    def find_degenerate(self) -> Bools:
        """[H]: whether all forecasts so far were exact, so that the scale is only its floor."""
        return self.size_thresholds > 0.0

    def _get_floor(self) -> float:
        """Above the rounding error of the values, and positive for a series of zeros."""
        return 1e-14 * self.magnitude + 1e-150

    def _centre_spread_ratios(self, ratios: Floats) -> Floats:
        """Divide by their geometric mean, so that a model that is always too wide has no effect."""
        is_valid = (ratios > 0) & ~self.find_degenerate()
        deviations = np.where(is_valid, np.log(np.fmax(ratios, 1e-300)) - self.spread_offsets, 0.0)
        self.spread_counts += is_valid
        rates = np.maximum(ERROR_RATES[0], 1 / np.maximum(self.spread_counts, 1))
        self.spread_offsets += rates * deviations
        return np.asarray(np.exp((1 - rates) * deviations))

    def _get_phase_ratios(self) -> Floats:
        indices = self.phase_offsets + self.step_count % len(self.phase_ratios) * len(self.ratios)
        return np.dot(self.phase_weights, self.phase_ratios.take(indices, mode="wrap"))  # type: ignore[no-any-return]

    def _compute_gap_factors(self) -> Floats:
        """After missing values the last observation is older. Errors grow as those of an AR(1)."""
        noise_ratio = self.averages[0, 0] / (self.dispersion + self._get_floor())
        persistence = min(max(1 - noise_ratio**2, 0.0), 1 - 1e-6)
        horizons = self.horizon_indices + 1
        variances = 1 - persistence ** np.stack([horizons + self.gap_length, horizons])
        return np.asarray(np.sqrt(variances[0] / variances[1]))
