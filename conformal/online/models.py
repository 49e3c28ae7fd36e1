"""Point forecasters as streams: values go in, and the forecasts made after each come out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.online.buffers import DelayLine
from conformal.online.linear import LinearForecaster
from conformal.prediction import Prediction

WEIGHT_PRIOR_COUNT = 6
WEIGHT_FORGETTING_RATE = 0.005


class ForecastStream(Protocol):
    """Both methods map values [T] to forecasts [T, H]. Row t uses no value after values[t]."""

    def run_backtest(self, values: Floats) -> Prediction:
        """The first call. Rows are NaN before the first forecast."""
        ...

    def advance(self, values: Floats) -> Prediction:
        """Every later call. If it raises, the state is unchanged."""
        ...


@runtime_checkable
class SeriesModel(Protocol):
    """A model that is prompted with the recent values of a series, and needs no training."""

    context_length: int
    backtest_length: int
    """How many past origins `fit` forecasts from, for each horizon."""
    linear_weight: float
    """The initial weight of the default linear model in an average with this one; 0 for none."""

    def predict_series(self, contexts: list[Floats], horizon: int) -> Prediction:
        """B contexts, with NaN for missing values -> means, and perhaps scales, [B, horizon]."""
        ...


@dataclass(frozen=True)
class FunctionModel:
    """`function(history, horizon)`, where `history` has its missing values filled forward."""

    function: Callable[[Floats, int], Any]
    context_length: int
    backtest_length: int = 500
    linear_weight: float = 0.0

    def predict_series(self, contexts: list[Floats], horizon: int) -> Prediction:
        means = np.empty((len(contexts), horizon))
        for index, context in enumerate(contexts):
            forecast = np.asarray(self.function(fill_forward(context), horizon), dtype=np.float64)
            if forecast.size not in (1, horizon):
                raise InputError(
                    f"model(history, {horizon}) must return {horizon} values; got {forecast.size}."
                )
            means[index] = forecast.ravel()
        return Prediction(means)


class OnlineAverage:
    """Averages two forecasts with the least-squares weight of their past errors, for each horizon.

    The weight is in [0, 1]. It is shrunk towards `initial_weight`, that of the second forecast.
    """

    def __init__(self, horizon: int, initial_weight: float) -> None:
        self.initial_weight, self.issued = initial_weight, DelayLine(horizon, 2)
        self.sums = np.zeros((4, horizon))
        """With e the second forecast's error and d = first - second: 1, e e, d e and d d."""
        # Errors h steps ahead overlap, so n of them are worth about n / h independent ones.
        self.prior_counts = WEIGHT_PRIOR_COUNT * np.arange(1.0, horizon + 1)

    def advance(self, value: float, first: Floats, second: Floats) -> Floats:
        """Record `value`, and average the forecasts [H] that follow it. `second` may be NaN."""
        due = self.issued.get_due()
        errors, differences = value - due[:, 1], due[:, 0] - due[:, 1]
        terms = np.array([np.ones(len(due)), errors**2, differences * errors, differences**2])
        is_scored = np.isfinite(errors + differences)
        self.sums += np.where(is_scored, terms - WEIGHT_FORGETTING_RATE * self.sums, 0.0)
        self.issued.push(np.column_stack([first, second]))
        counts, error_squares, products, difference_squares = self.sums
        penalties = self.prior_counts * error_squares / np.maximum(counts, 1) + 1e-300
        weights = products + penalties * (1 - self.initial_weight)
        weights = np.clip(weights / (difference_squares + penalties), 0, 1)
        return np.where(np.isnan(second), first, second + weights * (first - second))


class PromptedStream:
    """Prompts a `SeriesModel` with the latest values. The first prompt has `min_length` of them."""

    def __init__(
        self, model: SeriesModel, horizon: int, season: int, score_count: int, min_length: int
    ) -> None:
        self.model, self.horizon, self.min_length = model, horizon, min_length
        self.linear = LinearForecaster(horizon, season) if model.linear_weight else None
        self.average = OnlineAverage(horizon, model.linear_weight)
        # An average takes its earlier backtest from the linear model alone.
        required = 0 if self.linear else score_count + horizon + 2
        self.origin_count = max(model.backtest_length, required) + horizon
        self.history = np.empty(0)

    def run_backtest(self, values: Floats) -> Prediction:
        return self._forecast_from(values, max(len(values) - self.origin_count, 0))

    def advance(self, values: Floats) -> Prediction:
        return self._forecast_from(values, 0)

    def _forecast_from(self, values: Floats, first_index: int) -> Prediction:
        history, length = np.concatenate([self.history, values]), self.model.context_length
        first_index = max(first_index, self.min_length - 1 - len(self.history))
        stops = range(len(self.history) + first_index + 1, len(history) + 1)
        means, spreads = np.full((2, len(values), self.horizon), np.nan)
        if stops:
            contexts = [history[max(stop - length, 0) : stop] for stop in stops]
            prediction = self.model.predict_series(contexts, self.horizon)
            means[first_index:] = check_forecasts(prediction.mean)
            spreads[first_index:] = np.nan if prediction.scale is None else prediction.scale
        if self.linear:
            linear = self.linear.advance(values).mean
            for index in range(first_index, len(values)):
                linear[index] = self.average.advance(values[index], means[index], linear[index])
            means = linear
        self.history = history[-length:].copy()
        return Prediction(means, spreads)


def fill_forward(values: Floats) -> Floats:
    """A copy in which each missing value is the previous one, or the first one at the start."""
    if not np.isnan(values).any():
        return values.copy()
    return np.array(pd.Series(values).ffill().bfill())


def check_forecasts(means: Floats) -> Floats:
    if not np.isfinite(means).all():
        raise InputError(
            "The model's forecast is NaN or infinite. Check the model, and that the series has no "
            "gap as long as the model's context."
        )
    return means
