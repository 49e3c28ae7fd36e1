"""Calling someone else's interval method, and validating what it returns."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from conformal import ConformalRegressor
from conformal.arrays import Floats, Table
from conformal.encoding import Encoder
from conformal.intervals import Intervals
from tasks.errors import ContenderError


@dataclass(frozen=True)
class Endpoints:
    lower: Floats
    upper: Floats
    guarantee: Any = None


class IntervalMethodAdapter:
    """Gives an object with `fit(X, y)` and `predict_interval(X, alpha)` the estimator's interface.

    The object gets float arrays, encoded from the training rows, unless `takes_frames` is true.
    It gets copies, so it cannot change a trial.
    """

    def __init__(self, method: Any) -> None:
        self.method = method
        self.takes_frames = getattr(method, "takes_frames", isinstance(method, ConformalRegressor))

    def fit(self, X: Table, y: Floats, groups: Any) -> None:
        is_encoded = self.takes_frames or isinstance(X, np.ndarray)
        self._encoder = None if is_encoded else Encoder().fit(X)
        self._target_range = y.min(), y.max()
        takes_groups = "groups" in inspect.signature(self.method.fit).parameters
        options = {"groups": groups} if takes_groups and groups is not None else {}
        self.method.fit(self._encode(X), y.copy(), **options)

    def predict_interval(self, X: Table, alpha: float, **options: Any) -> Intervals | Endpoints:
        result = self.method.predict_interval(self._encode(X), alpha)
        if not isinstance(result, Intervals):
            return read_endpoints(result, X.shape[0])
        # This library's own intervals may be empty, which they show as lower > upper.
        for values in (result.lower, result.upper):
            _read_array("predict_interval", values, (X.shape[0],))
        return result

    def predict_quantiles(self, X: Table, levels: Floats) -> Floats:
        """[Q, L] at symmetric `levels`. Without its own, a method's central intervals give them."""
        if hasattr(self.method, "predict_quantiles"):
            result = self.method.predict_quantiles(self._encode(X), levels)
            quantiles = _read_array("predict_quantiles", result, (X.shape[0], len(levels)))
        else:
            alphas = (2 * levels[levels < 0.5]).round(10).tolist()
            intervals = [self.predict_interval(X, alpha) for alpha in alphas]
            quantiles = np.column_stack([end for i in intervals for end in (i.lower, i.upper)])
        # One infinite quantile would make the CRPS infinite.
        return np.sort(
            np.where(np.isinf(quantiles), quantiles.clip(*self._target_range), quantiles)
        )

    def _encode(self, X: Table) -> Table:
        return X.copy() if self._encoder is None else self._encoder.transform(X)


def read_endpoints(result: Any, query_count: int) -> Endpoints:
    """Raise `ContenderError` unless `result` holds one valid interval for each query."""
    if hasattr(result, "lower") and hasattr(result, "upper"):
        pair = result.lower, result.upper
    elif isinstance(result, tuple | list | np.ndarray) and len(result) == 2:
        pair = result[0], result[1]
    else:
        shape = f" of shape {result.shape}" if hasattr(result, "shape") else ""
        raise ContenderError(
            f"predict_interval returned a {type(result).__name__}{shape}. Return (lower, upper), "
            "or an object with those attributes."
        )
    lower, upper = (_read_array("predict_interval", each, (query_count,)) for each in pair)
    if (is_crossed := (lower > upper) | (lower == np.inf) | (upper == -np.inf)).any():
        raise ContenderError(
            f"predict_interval returned crossed endpoints for {is_crossed.sum()} of {query_count} "
            "queries. Return lower <= upper."
        )
    return Endpoints(lower, upper, getattr(result, "guarantee", None))


def _read_array(name: str, values: Any, shape: tuple[int, ...]) -> Floats:
    array = np.array(values, dtype=np.float64)
    if array.shape != shape:
        raise ContenderError(f"{name} returned values of shape {array.shape}; expected {shape}.")
    if nan_count := np.isnan(array).sum():
        raise ContenderError(f"{name} returned NaN in {nan_count} of {array.size} values.")
    return array
