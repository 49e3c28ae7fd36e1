"""Fit a contender on each trial, and score its intervals."""

import random
import sys
import time
import warnings
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched
from typing import Any, Literal

import numpy as np
import pandas as pd

from conformal.arrays import take_rows
from conformal.errors import DataWarning, InfiniteIntervalWarning
from tasks.benchmark import metrics
from tasks.benchmark.contenders import Contender
from tasks.benchmark.learners import is_interval_method
from tasks.benchmark.trials import Dataset, QuerySet, Trial
from tasks.engine.steps import MAIN, Label, cache_partial_result, step
lazy from conformal import ConformalRegressor
lazy from conformal.diagnostics import find_worst_slab
lazy from tasks.benchmark.interval_methods import IntervalMethodAdapter
lazy from tasks.tables.peers import for_tables

type Extra = Literal["seconds", "crps", "slab", "thirds"]
WARM_UP_ROWS, SLAB_FRACTION, MINIMUM_SLAB_QUERIES = 30, 0.2, 30
_WARM_KEYS: set[str] = set()


@dataclass(frozen=True)
class Protocol:
    """What is measured, and on which trials."""

    trials: range
    alphas: tuple[float, ...]
    extras: tuple[Extra, ...] = ()
    save_interval: int = 1
    """Trials between two saves, from which a killed step resumes."""


@step(timed=True)
def evaluate_trials(
    name: Label, dataset: Dataset, contender: Contender, protocol: Protocol
) -> dict[str, pd.DataFrame]:
    """A row for each trial, level and set of queries."""
    contender, examples = contender.resolve(), {}

    def evaluate(indices: Sequence[int]) -> pd.DataFrame:
        rows = []
        for index in indices:
            trial = dataset.draw_trial(index)
            rows += contender.call(partial(evaluate_trial, trial, contender, protocol))
        frames = metrics.collect_rows(rows, example_count=1)
        examples.update(frames)
        return frames[MAIN]

    chunks = list(batched(protocol.trials, protocol.save_interval, strict=False))
    parts = [cache_partial_result(str(chunk), partial(evaluate, chunk)) for chunk in chunks]
    return examples | {MAIN: pd.concat(parts, ignore_index=True)}


def evaluate_trial(trial: Trial, contender: Contender, protocol: Protocol) -> list[metrics.Row]:
    with warnings.catch_warnings():
        # These would repeat for every trial. The metrics show infinite intervals.
        warnings.simplefilter("ignore", DataWarning)
        warnings.simplefilter("ignore", InfiniteIntervalWarning)
        if "seconds" in protocol.extras:
            _warm_up(trial, contender, protocol.alphas[0])
        model, fit_seconds = _fit_model(trial, contender)
        rows = []
        for queries in trial.query_sets:
            crps: dict[str, float] = {}
            for alpha in protocol.alphas:
                start = time.perf_counter()
                intervals = model.predict_interval(
                    queries.X, alpha, side=contender.side, **queries.options
                )
                seconds = fit_seconds + time.perf_counter() - start
                row = metrics.create_row(trial, queries, intervals, alpha)
                row |= {"seconds": seconds} if "seconds" in protocol.extras else {}
                if "crps" in protocol.extras and not crps:
                    crps["crps"] = _compute_crps(model, queries)
                rows.append(row | crps | _diagnose(model, queries, intervals, protocol.extras))
    return rows


def _fit_model(trial: Trial, contender: Contender) -> tuple[Any, float]:
    """The fitted model, and the seconds of its fit."""
    seed = contender.get_seed(trial.seed)
    if contender.get_timeout():
        # A plug-in may use the global generators. It has a process of its own.
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        if torch := sys.modules.get("torch"):
            torch.manual_seed(seed)
    model = contender.build()
    if is_interval_method(model):
        model = IntervalMethodAdapter(model)
    else:
        by = contender.get_selector(trial.X)
        model = ConformalRegressor(
            model if isinstance(trial.X, np.ndarray) else for_tables(model),
            contender.method,
            score=contender.score,
            by=trial.by if by is None else by,
            bounds=contender.bounds or trial.bounds,
            shuffle=contender.shuffle,
            random_state=seed,
        )
    start = time.perf_counter()
    model.fit(trial.X, trial.y, trial.groups)
    return model, time.perf_counter() - start


def _warm_up(trial: Trial, contender: Contender, alpha: float) -> None:
    """Fit a few rows once in each process, so that no timed trial pays for imports or loading."""
    if contender.key not in _WARM_KEYS:
        _WARM_KEYS.add(contender.key)
        X, y = take_rows(trial.X, slice(WARM_UP_ROWS)), trial.y[:WARM_UP_ROWS]
        # Too few rows may be an error here. The trial itself reports any other.
        with suppress(Exception):
            model, _ = _fit_model(replace(trial, X=X, y=y, groups=None), contender)
            model.predict_interval(X, alpha)


def _compute_crps(model: Any, queries: QuerySet) -> float:
    if queries.y is None or getattr(getattr(model, "method_", None), "name", "") == "full":
        return np.nan
    return metrics.compute_crps(queries.y, model.predict_quantiles(queries.X, metrics.CRPS_LEVELS))


def _diagnose(
    model: Any, queries: QuerySet, intervals: Any, extras: Collection[Extra]
) -> dict[str, float]:
    """Conditional coverage: in the worst slab of the features, and by third of the prediction."""
    row, y, lower, upper = {}, queries.y, intervals.lower, intervals.upper
    if y is not None and "slab" in extras and len(y) >= MINIMUM_SLAB_QUERIES:
        options = {"minimum_fraction": SLAB_FRACTION, "direction_count": 100}
        row["slab_coverage"] = find_worst_slab(y, (lower, upper), queries.X, **options).coverage  # type: ignore[arg-type]
    if y is not None and "thirds" in extras:
        is_ours = isinstance(model, ConformalRegressor)
        centers = model.predict(queries.X) if is_ours else np.nan_to_num(lower) / 2 + upper / 2
        thirds = np.array_split(((lower <= y) & (y <= upper))[centers.argsort(kind="stable")], 3)
        row |= {name: float(part.mean()) for name, part in zip(metrics.THIRDS, thirds, strict=True)}
    return row
