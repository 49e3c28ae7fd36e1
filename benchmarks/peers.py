"""CPU seconds from rows to intervals, against MAPIE and crepes, on one thread.

python benchmarks/peers.py [cqr|strata|ridge]

`speedup` is the peer's time over ours. The exit status is 1 if any is under its target.
"""

import sys
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import click
import numpy as np
import pandas as pd
from crepes import WrapRegressor
from mapie.regression import ConformalizedQuantileRegressor, CrossConformalRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut, train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from threadpoolctl import threadpool_limits

from conformal import ConformalRegressor
from conformal.arrays import Floats, Table, take_rows
from conformal.errors import DataWarning

SPLIT_ROW_COUNTS = (200, 100_000)
JACKKNIFE_ROW_COUNTS = (100, 1000)
JACKKNIFE_QUERY_COUNT = 100
NUMERIC_COLUMNS = list("abcdefghij")
MINIMUM_SECONDS, MINIMUM_REPEATS = 1.0, 2


class Problem(NamedTuple):
    X: Table
    y: Floats
    queries: Table


class Comparison(NamedTuple):
    name: str
    problem: Problem
    run_ours: Callable[[Problem], Any]
    run_peer: Callable[[Problem], Any]
    target: float


def draw_problem(row_count: int, query_count: int, kind: str = "array") -> Problem:
    """`kind` is "array", "numeric frame", or "mixed frame" for one with text and missing values."""
    rng, total = np.random.default_rng(0), row_count + query_count
    values = rng.normal(size=(total, len(NUMERIC_COLUMNS)))
    y = values[:, 0] + np.exp(values[:, 1] / 2) * rng.normal(size=total)
    X: Table = values if kind == "array" else pd.DataFrame(values, columns=NUMERIC_COLUMNS)
    if kind == "mixed frame":
        X = X.assign(
            j=X["j"].mask(rng.random(total) < 0.05),
            region=rng.choice(["north", "south", "east", "west"], total),
            plan=rng.choice(["basic", "plus", "premium"], total),
        )
    training, queries = slice(row_count), slice(row_count, None)
    return Problem(take_rows(X, training), y[training], take_rows(X, queries))


def predict_ours(learner: Any, method: str, problem: Problem, **options: Any) -> Any:
    model = ConformalRegressor(learner, method, random_state=0, n_jobs=1, **options)
    return model.fit(problem.X, problem.y).predict_interval(problem.queries, alpha=0.1)


def split_rows(problem: Problem) -> tuple[tuple[Table, Floats], tuple[Table, Floats]]:
    """Random halves for training and calibration, as method="split" takes."""
    parts = train_test_split(problem.X, problem.y, test_size=0.5, random_state=0)
    return (parts[0], parts[2]), (parts[1], parts[3])


def predict_mapie_cqr(learner: Any, problem: Problem) -> Any:
    training, calibration = split_rows(problem)
    model = ConformalizedQuantileRegressor(learner).fit(*training).conformalize(*calibration)
    return model.predict_interval(problem.queries, symmetric_correction=True)


def get_stratum(X: Floats) -> Any:
    return np.digitize(X[:, 1], [-0.5, 0.5])


def predict_crepes_strata(problem: Problem) -> Any:
    training, calibration = split_rows(problem)
    model = WrapRegressor(Ridge())
    model.fit(*training)
    model.calibrate(*calibration, mc=get_stratum)
    return model.predict_int(problem.queries, confidence=0.9)


def predict_mapie_jackknife_plus(learner: Any, problem: Problem) -> Any:
    model = CrossConformalRegressor(learner, method="plus", cv=LeaveOneOut())
    return model.fit_conformalize(problem.X, problem.y).predict_interval(problem.queries)


def create_cqr_comparisons() -> Iterator[Comparison]:
    learner = HistGradientBoostingRegressor(
        loss="quantile", quantile=0.5, max_iter=10, early_stopping=False, random_state=0
    )
    run_ours = partial(predict_ours, learner, "split", score="quantile")
    for row_count in SPLIT_ROW_COUNTS:
        problem = draw_problem(row_count, row_count)
        yield Comparison("CQR, MAPIE", problem, run_ours, partial(predict_mapie_cqr, learner), 1)


def create_strata_comparisons() -> Iterator[Comparison]:
    run_ours = partial(predict_ours, Ridge(), "split", by=get_stratum)
    for row_count in SPLIT_ROW_COUNTS:
        problem = draw_problem(row_count, row_count)
        yield Comparison("strata, crepes", problem, run_ours, predict_crepes_strata, 1)


def create_ridge_comparisons() -> Iterator[Comparison]:
    encoder = make_column_transformer(
        (SimpleImputer(strategy="median", add_indicator=True), NUMERIC_COLUMNS),
        (OneHotEncoder(handle_unknown="ignore"), ["region", "plan"]),
    )
    pipeline = make_pipeline(encoder, Ridge())
    peer_learners = {"array": Ridge(), "numeric frame": Ridge(), "mixed frame": pipeline}
    run_ours = partial(predict_ours, Ridge(), "jackknife+")
    for kind, learner in peer_learners.items():
        run_peer = partial(predict_mapie_jackknife_plus, learner)
        for row_count in JACKKNIFE_ROW_COUNTS:
            problem = draw_problem(row_count, JACKKNIFE_QUERY_COUNT, kind)
            yield Comparison(f"ridge jackknife+ ({kind}), MAPIE", problem, run_ours, run_peer, 100)


def measure_seconds(comparison: Comparison) -> tuple[float, float]:
    """The minimum CPU time of ours and of the peer, over runs that alternate between them."""
    timings: tuple[list[float], list[float]] = [], []
    while len(timings[1]) < MINIMUM_REPEATS or sum(map(sum, timings)) < MINIMUM_SECONDS:
        for run, seconds in zip((comparison.run_ours, comparison.run_peer), timings, strict=True):
            # Short runs repeat, so that neither is timed only on caches that the other has evicted.
            deadline = time.process_time() + MINIMUM_SECONDS / 20
            while (start := time.process_time()) < deadline:
                run(comparison.problem)
                seconds.append(time.process_time() - start)
    return min(timings[0]), min(timings[1])


PARTS = {
    "cqr": create_cqr_comparisons,
    "strata": create_strata_comparisons,
    "ridge": create_ridge_comparisons,
}


@click.command(help=__doc__)
@click.argument("parts", nargs=-1, type=click.Choice(list(PARTS)))
def main(parts: tuple[str, ...]) -> None:
    warnings.simplefilter("ignore", DataWarning)
    records = []
    with threadpool_limits(1):
        for comparison in (each for part in parts or PARTS for each in PARTS[part]()):
            ours, peer = measure_seconds(comparison)
            records.append(
                {
                    "comparison": comparison.name,
                    "rows": len(comparison.problem.y),
                    "our_seconds": ours,
                    "peer_seconds": peer,
                    "speedup": peer / ours,
                    "target": comparison.target,
                    "status": "ok" if peer / ours >= comparison.target else "missed",
                }
            )
    click.echo(pd.DataFrame(records).to_string(index=False, float_format="{:.4g}".format))
    sys.exit(any(record["status"] == "missed" for record in records))


if __name__ == "__main__":
    main()
