"""Run a forecaster along a series, and score its intervals."""

import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import numpy as np
import pandas as pd

from tasks.benchmark import metrics
from tasks.benchmark.contenders import Contender
from tasks.engine.steps import MAIN, Label, step
from tasks.studies.forecast.series import RollingOrigin
from tasks.studies.forecast.spec import ForecasterSpec

PATH = "path"
"""The frame with each scored step's value and endpoints."""


@step(timed=True)
def evaluate_series(
    name: Label,
    dataset: RollingOrigin,
    forecaster: ForecasterSpec,
    horizon: int,
    alpha: float,
    device: str,
) -> dict[str, pd.DataFrame]:
    run = partial(roll_origin, dataset, forecaster, horizon, alpha, device)
    return Contender(forecaster).call(run)


def roll_origin(
    dataset: RollingOrigin, spec: ForecasterSpec, horizon: int, alpha: float, device: str
) -> dict[str, pd.DataFrame]:
    """Score the intervals `horizon` steps ahead. A value is revealed only after its forecasts."""
    trial = dataset.draw_trial(0)
    (queries,) = trial.query_sets
    assert queries.y is not None
    forecaster = spec.create_forecaster(dataset, horizon, alpha, device).fit(trial.y)
    endpoints, start = np.empty((2, len(queries.y))), time.process_time()
    for index, value in enumerate(queries.y.tolist()):
        intervals = forecaster.predict_interval()
        endpoints[:, index] = intervals.lower[-1], intervals.upper[-1]
        forecaster.update(value)
    seconds = (time.process_time() - start) / len(queries.y)

    y = queries.y[horizon - 1 :]
    lower, upper = endpoints[:, : len(y)]
    row = metrics.create_row(
        trial, replace(queries, y=y), SimpleNamespace(lower=lower, upper=upper), alpha
    )
    guarantee = getattr(forecaster.predict_interval(), "guarantee", None)
    if guarantee and guarantee.max_excess_misses is not None:
        row["guarantee"] = max(1 - alpha - guarantee.max_excess_misses / len(y), 0)
    return {
        MAIN: pd.DataFrame([row | {"horizon": horizon, "seconds": seconds}]),
        PATH: pd.DataFrame({"y": y, "lower": lower, "upper": upper}),
    }
