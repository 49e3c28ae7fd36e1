"""Fitting a learner on the subsets of each trial, by retraining or by prompting.

Only predictions are stored, so that another level or another method on the same plan fits nothing.
"""

import time
from collections.abc import Sequence
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
import pandas as pd

from conformal import batch
from conformal.arrays import Floats
from conformal.plans import Plan
from tasks.benchmark.contenders import Contender
from tasks.benchmark.trials import Dataset, Trial
from tasks.engine.steps import Label, cache_partial_result, step
lazy from conformal.learners import as_learner


def stack_queries(trial: Trial) -> tuple[Floats, list[slice]]:
    """The queries of all sets, and each set's rows among them. Sets may share one array."""
    arrays = {id(queries.X): queries.X for queries in trial.query_sets}
    stops = dict(zip(arrays, np.cumsum([len(X) for X in arrays.values()]).tolist(), strict=True))
    slices = [slice(stops[id(q.X)] - len(q.X), stops[id(q.X)]) for q in trial.query_sets]
    return np.concatenate(list(arrays.values())), slices


@step(timed=True)
def fit_subsets(
    name: Label,
    dataset: Dataset,
    contender: Contender,
    plan: Plan,
    trials: range,
    save_interval: int,
) -> pd.DataFrame:
    """A row for each trial, saved every `save_interval` trials so that a kill loses little."""
    contender = contender.resolve()
    batch_size = contender.call(partial(_get_batch_size, contender))

    def fit(indices: Sequence[int]) -> pd.DataFrame:
        rows = []
        for chunk in batched(indices, batch_size, strict=False):
            datasets = [_to_dataset(dataset.draw_trial(index), contender) for index in chunk]
            rows += contender.call(partial(_fit_datasets, contender, plan, datasets), len(chunk))
        return pd.DataFrame(rows).assign(trial=indices)

    if save_interval > 1:
        # Loading the model would otherwise dominate the seconds of so cheap a trial.
        fit(trials[:1])
    chunks = batched(trials, max(save_interval, batch_size), strict=False)
    parts = [cache_partial_result(str(chunk), partial(fit, chunk)) for chunk in chunks]
    return pd.concat(parts, ignore_index=True)


def _to_dataset(trial: Trial, contender: Contender) -> batch.Dataset:
    return batch.Dataset(trial.X, trial.y, stack_queries(trial)[0], contender.get_seed(trial.seed))


def _get_batch_size(contender: Contender) -> int:
    learner = contender.build()
    return learner.get_batch_size() if isinstance(learner, batch.SupportsDatasetBatches) else 1


def _fit_datasets(
    contender: Contender, plan: Plan, datasets: Sequence[batch.Dataset]
) -> list[dict[str, Any]]:
    """Fit the data sets together if the learner can. They share the elapsed seconds equally."""
    learner = as_learner(contender.build(), score=contender.score)
    start = time.perf_counter()
    if isinstance(learner, batch.SupportsDatasetBatches):
        results = learner.predict_datasets(datasets, plan)
    else:
        results = [batch.predict_dataset(learner, dataset, plan) for dataset in datasets]
    seconds = (time.perf_counter() - start) / len(datasets)
    return [
        {"seconds": seconds, **held_out.to_record("held_out"), **query.to_record("query")}
        for held_out, query in results
    ]
