"""The mathematics of conformal prediction intervals."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from conformal.calibration import Calibration as Calibration
    from conformal.calibration import calibrate as calibrate
    from conformal.endpoints import prediction_intervals as prediction_intervals
    from conformal.estimator import ConformalRegressor as ConformalRegressor
    from conformal.intervals import Intervals as Intervals
    from conformal.learners import as_learner as as_learner
    from conformal.online.forecaster import ConformalForecaster as ConformalForecaster
    from conformal.persistence import load_model as load_model
    from conformal.shift import estimate_likelihood_ratio as estimate_likelihood_ratio
    from conformal.weights import effective_sample_size as effective_sample_size

# Resolved on first use, so that `conformal.errors` or a bound does not load scikit-learn.
_HOMES = {
    "Calibration": "calibration",
    "ConformalForecaster": "online.forecaster",
    "ConformalRegressor": "estimator",
    "Intervals": "intervals",
    "as_learner": "learners",
    "calibrate": "calibration",
    "effective_sample_size": "weights",
    "estimate_likelihood_ratio": "shift",
    "load_model": "persistence",
    "prediction_intervals": "endpoints",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
