"""Scoring the intervals that stored predictions give, and the true interval."""

import warnings
from types import SimpleNamespace
from typing import Any

import pandas as pd
from scipy.special import ndtri

from conformal.calibration import calibrate
from conformal.endpoints import prediction_intervals
from conformal.errors import InfiniteIntervalWarning
from conformal.learner import Prediction
from conformal.methods import as_method
from tasks.benchmark.contenders import Contender
from tasks.benchmark.fits import stack_queries
from tasks.benchmark.functions import FunctionTrials
from tasks.benchmark.metrics import Row, collect_rows, create_row
from tasks.benchmark.trials import Dataset, Trial
from tasks.engine.steps import Label, StepFuture, read, step
from tasks.errors import attribute_errors
lazy from conformal.labels import Strata

type Record = dict[Any, Any]


@step
def score_predictions(
    name: Label,
    dataset: Dataset,
    contender: Contender,
    fits: list[StepFuture],
    centers: list[StepFuture],
    alphas: tuple[float, ...],
    example_count: int,
) -> dict[str, pd.DataFrame]:
    """The queries are predicted by `centers`: the plan's own fits, but for the plain jackknife."""
    fitted = read(fits).to_dict("records")
    is_centered = as_method(contender.method).centred_on_all_rows
    rows: list[Row] = []
    for fit, center in zip(
        fitted, read(centers).to_dict("records") if is_centered else fitted, strict=True
    ):
        trial = dataset.draw_trial(fit["trial"])
        seconds = fit["seconds"] + is_centered * center["seconds"]
        with (
            attribute_errors(),
            warnings.catch_warnings(action="ignore", category=InfiniteIntervalWarning),
        ):
            scored = _score_trial(trial, contender, fit, center, alphas)
        rows += [row | {"seconds": seconds} for row in scored]
    return collect_rows(rows, example_count)


def _score_trial(
    trial: Trial, contender: Contender, fit: Record, center: Record, alphas: tuple[float, ...]
) -> list[Row]:
    method = as_method(contender.method)
    subsets = method.plan.draw(len(trial.y), contender.get_seed(trial.seed))
    held_out = Prediction.from_record(fit, "held_out", subsets.calibration.shape)
    strata = codes = None
    if contender.by is not None:
        strata, codes = Strata.fit(contender.get_selector(trial.X), trial.X.copy())
    calibration = calibrate(subsets, trial.y, held_out, contender.score, strata=codes)
    stacked, slices = stack_queries(trial)
    model_count = 1 if method.centred_on_all_rows else subsets.n_models
    prediction = Prediction.from_record(center, "query", (len(stacked), model_count))
    rows = []
    for alpha in alphas:
        for queries, positions in zip(trial.query_sets, slices, strict=True):
            ratio = queries.options.get("likelihood_ratio")
            intervals = prediction_intervals(
                method,
                calibration,
                prediction[positions],
                alpha,
                side=contender.side,
                bounds=contender.bounds,
                weights=ratio(trial.X) if ratio else None,
                query_weights=ratio(queries.X) if ratio else None,
                query_strata=strata.encode(queries.X.copy())[0] if strata else None,
            )
            rows.append(create_row(trial, queries, intervals, alpha))
    return rows


@step
def score_true_intervals(
    name: Label, dataset: FunctionTrials, trials: range, alphas: tuple[float, ...]
) -> dict[str, pd.DataFrame]:
    """The noise-free signal, plus or minus the normal quantile of the noise."""
    rows, noise = [], dataset.prior.build().noise
    for trial in map(dataset.draw_trial, trials):
        for alpha in alphas:
            for queries in trial.query_sets:
                signal = dataset.draw_rows(trial.index, queries.labels["regime"])[2]
                half_width = ndtri(1 - alpha / 2) * noise
                intervals = SimpleNamespace(
                    lower=signal - half_width,
                    upper=signal + half_width,
                    guarantee=SimpleNamespace(coverage=1 - alpha),
                )
                rows.append(create_row(trial, queries, intervals, alpha))
    return collect_rows(rows, example_count=1)
