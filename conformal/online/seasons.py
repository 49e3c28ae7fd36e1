"""Detection of the seasonal period of a series that has no times."""

import numpy as np

from conformal.arrays import Floats
from conformal.online.models import fill_forward

MAX_DETECTED_SEASON = 400
MIN_SMOOTH_CYCLES = 6


def detect_season(values: Floats) -> int:
    """The lag of the first strong peak in the autocorrelation, or 1 if there is none.

    A peak must stand out in the series' changes, or in the detrended series beyond a trough. The
    first finds sharp patterns on a wandering level, and the second smooth ones under noise.
    """
    max_lag = min(len(values) // 3, MAX_DETECTED_SEASON)
    if max_lag < 2:
        return 1
    values = fill_forward(values)
    values = values / (np.abs(values).max() or 1)
    steps = np.linspace(-1, 1, len(values))
    detrended = values - np.polyval(np.polyfit(steps, values, 2), steps)
    if np.abs(detrended).max() < 1e-12:
        return 1
    minimum = min(max(4 / np.sqrt(len(values)), 0.25), 0.6)
    for series, is_differenced in ((np.diff(values), True), (detrended, False)):
        correlations = _compute_autocorrelations(series, 2 * max_lag)
        inner = correlations[1 : max_lag + 1]
        is_peak = (inner > correlations[:max_lag]) & (inner >= correlations[2 : max_lag + 2])
        troughs = np.minimum.accumulate(inner)
        is_peak &= (inner > minimum) & (inner - troughs > (1 if is_differenced else 2) * minimum)
        # A random walk has chance peaks, but they do not repeat at twice the lag.
        is_peak &= correlations[2::2] > (0.3 if is_differenced else 0.8) * minimum
        if not is_differenced:
            is_peak[len(values) // MIN_SMOOTH_CYCLES :] = False
        if is_peak.any():
            return int(np.flatnonzero(is_peak & (inner >= 0.85 * inner[is_peak].max()))[0]) + 1
    return 1


def _compute_autocorrelations(values: Floats, max_lag: int) -> Floats:
    spectrum = np.fft.rfft(values - values.mean(), 2 * len(values))
    covariances = np.fft.irfft(np.abs(spectrum) ** 2)[: max_lag + 1]
    return np.asarray(covariances / covariances[0])
