"""The forecaster: intervals for the next steps of one series, updated as its values arrive."""

import os
from collections.abc import Mapping
from functools import cache
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.exceptions import NotFittedError

from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.intervals import Intervals
from conformal.online.calibrator import ForecastCalibrator, make_short_history_error
from conformal.online.lags import LagStream, choose_lags
from conformal.online.linear import LinearForecaster
from conformal.online.methods import EnbPI, OnlineMethod, as_online_method
from conformal.online.models import ForecastStream, FunctionModel, PromptedStream, SeriesModel
from conformal.online.seasons import detect_season
from conformal.online.series import MAX_UPDATE_GAP, fill_grid, read_series
from conformal.online.timeline import MAX_SEASON, Timeline
from conformal.online.tracker import count_required_scores
from conformal.persistence import save_model
from conformal.seeds import draw_seed
from conformal.validation import (
    check_bounds,
    check_fraction,
    check_integer,
    check_levels,
    check_rows,
)

MAX_HORIZON = 1000
HISTORY_LENGTH = 5000
HISTORY_SEASONS = 22
"""`fit` reads the last `HISTORY_LENGTH` steps, or this many seasons if that is more."""


class ConformalForecaster(BaseEstimator):
    """Prediction intervals for the next `horizon` steps of a series, with long-run coverage.

    Parameters
    ----------
    model : None for an online linear model that needs no tuning; a scikit-learn regressor or an
        in-context model, which is fitted on lags; `icl.Chronos2()`; or a function from the recent
        values and the horizon to that many forecasts.
    method : "pid", "aci", "quantile-tracking", "enbpi", or an instance of their classes in
        `conformal.online`.
    horizon : the number of steps to forecast.
    season : the steps in one seasonal cycle, or 1 for none. None takes it from the times, or else
        from the autocorrelation.
    alpha : the fraction of steps to miss, or a list of such levels.
    bounds : limits that every value obeys, such as (0, None). With None, intervals stop at zero
        until the series has a negative value.
    lags : for a regressor: the number of recent lags, or a list of lags. None chooses them.
    refit_interval : for a regressor: the steps between refits. None means every step for an
        in-context model, and otherwise 50.
    random_state : the seed of a regressor that has none, and of EnbPI's bags.
    """

    def __init__(
        self,
        model: Any = None,
        method: str | OnlineMethod = "pid",
        *,
        horizon: int = 1,
        season: int | None = None,
        alpha: Any = 0.1,
        bounds: tuple[float | None, float | None] | None = None,
        lags: Any = None,
        refit_interval: int | None = None,
        random_state: Any = 0,
    ) -> None:
        self.model = model
        self.method = method
        self.horizon = horizon
        self.season = season
        self.alpha = alpha
        self.bounds = bounds
        self.lags = lags
        self.refit_interval = refit_interval
        self.random_state = random_state

    def fit(self, y: Any, times: Any = None) -> Self:
        """Learn from a history, and calibrate on a backtest over it. NaN marks a missing value.

        `times` are dates or numbers, in any order, and default to a date index of `y`. Without
        them the values are taken as consecutive steps.
        """
        method, alphas = self._validate_options()
        bounds = None if self.bounds is None else check_bounds(self.bounds)
        values, index = read_series(y, times)
        _check_values(values, bounds)
        observed_count, timeline = int(np.isfinite(values).sum()), None
        if observed_count < 2:
            raise make_short_history_error(observed_count, self.horizon, min(alphas))
        if index is not None:
            timeline, positions = Timeline.infer(index)
            values = fill_grid(values, positions, index)
        season = self.season or (timeline and timeline.get_season())
        season = int(season or detect_season(_select_history(values, 1)))
        values = _select_history(values, season)
        stream = self._create_stream(method, season, len(values), alphas)
        backtest = stream.run_backtest(values)
        options: dict[str, Any] = {"season": season, "method": method, "bounds": bounds}
        calibrator = ForecastCalibrator(
            values, backtest.mean, backtest.scale, alphas=alphas, **options
        )
        self.missing_count_ = int(np.isnan(values).sum())
        self.stream_, self.calibrator_, self.timeline_ = stream, calibrator, timeline
        self.season_, self.alpha_ = season, alphas if np.ndim(self.alpha) else alphas[0]
        return self

    def update(self, y: Any, times: Any = None) -> Self:
        """Append one or more new values. Each scores the intervals that were issued for it."""
        calibrator, timeline = self._get_calibrator(), self.timeline_
        if timeline is not None and isinstance(y, float) and timeline.is_next(times):
            times = None
        values, index = read_series(y, times)
        _check_values(values, calibrator.bounds)
        if not len(values):
            return self
        if timeline is None and times is not None:
            raise InputError("This forecaster was fitted without times. Omit times, or fit again.")
        if timeline is not None:
            if index is not None and timeline.is_next(index):
                index = None
            if index is not None:
                values = fill_grid(values, timeline.count_steps(index) - 1, index, MAX_UPDATE_GAP)
            timeline = timeline.move_to(None if index is None else index[-1:], len(values))
        forecasts = self.stream_.advance(values)
        calibrator.update(values, forecasts.mean, forecasts.scale)
        self.timeline_ = timeline
        return self

    def predict(self) -> Floats:
        """[horizon]: the point forecasts."""
        return self._get_calibrator().compute_means()

    def predict_interval(self, alpha: Any = None) -> Any:
        """`Intervals` with one row for each step ahead, or a list of them for a list of levels.

        `alpha` selects among the levels given to the constructor, and defaults to all of them.
        """
        calibrator, alpha = self._get_calibrator(), self.alpha_ if alpha is None else alpha
        tracked, is_list = (
            calibrator.alphas.tolist(),
            not isinstance(alpha, float | int | np.number),
        )
        requested = list(alpha) if is_list else [alpha]
        if not set(requested) <= set(tracked):
            raise InputError(
                f"This forecaster tracks alpha={self.alpha_}; got alpha={alpha}. List every level "
                "in ConformalForecaster(alpha=[...]) and fit again, or use predict_quantiles."
            )
        lower, upper = calibrator.compute_endpoints()
        horizon, intervals = lower.shape[1], []
        index = self.timeline_.get_future(horizon) if self.timeline_ else _get_steps(horizon)
        for level_index in map(tracked.index, requested):
            tracker = calibrator.trackers[level_index]
            intervals.append(
                Intervals(
                    lower[level_index],
                    upper[level_index],
                    tracker.alpha,
                    tracker.method.name,
                    calibrator.get_guarantee(level_index),
                    float(tracker.scores.get_counts()[-1]),
                    index=index,
                )
            )
        return intervals if is_list else intervals[0]

    def predict_quantiles(self, levels: Any) -> Floats:
        """[horizon, levels], from recent standardized errors. They carry no guarantee."""
        return self._get_calibrator().compute_quantiles(check_levels(levels))

    def save_model(
        self, directory: str | os.PathLike[str], metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Write the whole state to `directory`, from which `conformal.load_model` resumes it."""
        self._get_calibrator()
        save_model(self, directory, metadata)

    def _get_calibrator(self) -> ForecastCalibrator:
        if not hasattr(self, "calibrator_"):
            raise NotFittedError("This ConformalForecaster is not fitted. Call fit(y) first.")
        return self.calibrator_

    def _validate_options(self) -> tuple[OnlineMethod, list[float]]:
        for name, maximum in (("horizon", MAX_HORIZON), ("season", MAX_SEASON)):
            if (value := getattr(self, name)) is None and name == "season":
                continue
            check_integer(name, value)
            if value > maximum:
                raise InputError(
                    f"{name} must be at most {maximum}; got {value}. Resample the series to a "
                    "lower frequency."
                )
        method = as_online_method(self.method)
        alphas = list(self.alpha) if np.ndim(self.alpha) else [self.alpha]
        for alpha in alphas or [self.alpha]:
            check_fraction("alpha", alpha)
        if (required := count_required_scores(min(alphas))) > method.window:
            raise InputError(
                f"alpha={min(alphas):g} needs a window of {required} scores; got {method.window}. "
                f"Raise alpha, or pass method={type(method).__name__}(window={10 * required})."
            )
        return method, [float(alpha) for alpha in alphas]

    def _create_stream(
        self, method: OnlineMethod, season: int, value_count: int, alphas: list[float]
    ) -> ForecastStream:
        model, horizon = self.model, int(self.horizon)
        if hasattr(model, "fit") or hasattr(model, "fit_subsets"):
            if self.refit_interval is not None:
                check_integer("refit_interval", self.refit_interval)
            lags = choose_lags(season, value_count) if self.lags is None else _read_lags(self.lags)
            bag_count = method.bag_count if isinstance(method, EnbPI) else None
            seed = draw_seed(self.random_state)
            return LagStream(model, horizon, lags, self.refit_interval, bag_count, seed)
        if self.lags is not None or self.refit_interval is not None:
            raise InputError("lags and refit_interval need a regressor as model. Omit them.")
        if model is None:
            return LinearForecaster(horizon, season)
        min_length = 4
        if not isinstance(model, SeriesModel):
            if not callable(model):
                raise InputError(
                    f"model must be None, a regressor, icl.Chronos2() or a function; got {model!r}."
                )
            model = FunctionModel(model, context_length=max(1000, 2 * season))
            min_length = min(max(2 * season, value_count // 4, min_length), model.context_length)
        score_count = count_required_scores(min(alphas))
        return PromptedStream(model, horizon, season, score_count, min_length)


@cache
def _get_steps(horizon: int) -> pd.Index:
    return pd.RangeIndex(1, horizon + 1, name="step")


def _select_history(values: Floats, season: int) -> Floats:
    """The recent steps, from the first that has a value."""
    observed = np.flatnonzero(~np.isnan(values))
    length = max(HISTORY_LENGTH, HISTORY_SEASONS * season)
    return values[observed[observed > observed[-1] - length][0] :]


def _read_lags(lags: Any) -> list[int]:
    for lag in (values := list(lags) if np.ndim(lags) else [lags]) or [lags]:
        check_integer("lags", lag)
    return [int(lag) for lag in values] if np.ndim(lags) else list(range(1, lags + 1))


def _check_values(values: Floats, bounds: tuple[float, float] | None) -> None:
    if bounds is not None:
        is_outside = (values < bounds[0]) | (values > bounds[1])
        remedy = f"That contradicts bounds={bounds}: widen the bounds, or correct the value."
        check_rows(~is_outside, values, "The series", remedy)
