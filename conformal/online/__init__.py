"""Online conformal prediction for time series.

An *origin* is the step after which a forecast is made. Axes: H horizons, T steps, W window slots,
P features, E candidate models.
"""

from conformal.online.methods import ACI, PID, EnbPI, OnlineMethod, QuantileTracking
from conformal.online.tracker import ThresholdTracker

__all__ = ["ACI", "PID", "EnbPI", "OnlineMethod", "QuantileTracking", "ThresholdTracker"]
