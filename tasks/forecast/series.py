"""Fit a forecaster to each series of a table."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from joblib import Parallel, delayed
from sklearn.base import clone

from conformal import ConformalForecaster
from conformal.arrays import Floats
from conformal.errors import InputError
from conformal.intervals import Intervals
from conformal.online.calibrator import ShortHistoryError
from conformal.online.forecaster import HISTORY_LENGTH
from tasks.forecast.inputs import SeriesTable

PARALLEL_THRESHOLD_ROWS = 50_000
INNER_LEVELS = (0.25, 0.75)


@dataclass(frozen=True)
class SeriesForecast:
    label: str
    history: pd.Series
    """The values in order of time, up to the last that is not missing."""
    means: Floats
    intervals: list[Intervals]
    quartiles: Floats
    """[H, 2]"""
    times: pd.Index
    step: str | None
    season: int
    missing_count: int


def forecast_table(
    table: SeriesTable, forecaster: ConformalForecaster
) -> tuple[list[SeriesForecast], dict[str, str]]:
    """The forecasts in order of first appearance, and why each other series was too short."""
    groups = table.rows.groupby("label", sort=False)
    row_count = groups.size().clip(upper=HISTORY_LENGTH).sum()
    is_parallel = forecaster.model is None and row_count > PARALLEL_THRESHOLD_ROWS
    results = Parallel(n_jobs=-1 if is_parallel else 1)(
        delayed(_try_forecast)(str(label), rows, forecaster, table.by) for label, rows in groups
    )
    forecasts = [result for result in results if isinstance(result, SeriesForecast)]
    skipped: dict[str, str] = dict(result for result in results if isinstance(result, tuple))
    if not forecasts:
        label, reason = next(iter(skipped.items()))
        raise InputError(f"Series {label!r}: {reason}" if table.by else reason)
    return forecasts, skipped


def _try_forecast(
    label: str, rows: pd.DataFrame, forecaster: ConformalForecaster, by: str | None
) -> SeriesForecast | tuple[str, str]:
    try:
        return _forecast_series(label, rows, clone(forecaster))
    except ShortHistoryError as error:
        return label, str(error)
    except InputError as error:
        message = str(error).replace("forecast each series separately", "name the series with --by")
        raise InputError(f"Series {label!r}: {message}" if by else message) from error
    except (ValueError, TypeError) as error:
        raise InputError(f"The learner cannot fit this series. It says: {error}") from error


def _forecast_series(
    label: str, rows: pd.DataFrame, forecaster: ConformalForecaster
) -> SeriesForecast:
    times = pd.Index(rows["time"]) if "time" in rows else pd.RangeIndex(1, len(rows) + 1)
    history = pd.Series(rows["value"].to_numpy(), times).sort_index(kind="stable")
    # Rows after the last value are the future that the user wants filled in.
    history = history[history[::-1].notna().cummax().to_numpy()[::-1]]
    forecaster.fit(history.to_numpy(), history.index)
    intervals, timeline = forecaster.predict_interval(), forecaster.timeline_
    assert timeline is not None
    return SeriesForecast(
        label,
        history,
        forecaster.predict(),
        intervals,
        forecaster.predict_quantiles(np.array(INNER_LEVELS)),
        intervals[0].index,
        timeline.describe_step() if "time" in rows else None,
        forecaster.season_,
        forecaster.missing_count_,
    )
