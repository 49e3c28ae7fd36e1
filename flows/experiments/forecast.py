"""Compare online intervals on time series by rolling origin, against MAPIE's EnbPI and ACI."""

import numpy as np
import pandas as pd

from tasks.benchmark.submission import Submission, collect_metrics
from tasks.engine.steps import Label
from tasks.report.results import Results
from tasks.studies.forecast import figures
from tasks.studies.forecast.evaluation import PATH, evaluate_series
from tasks.studies.forecast.spec import ForecastSpec

NOTES = [
    "`score_ratio` is the interval score over the reference's on the same series, and its summary "
    "is a geometric mean. The reference is the better MAPIE method on each series, or without "
    "MAPIE the first contender. One infinite interval makes a score infinite.",
    "`seconds` is the CPU time of one prediction and one update. `speedup` is the faster "
    "reference's time over that. `guarantee` is the long-run bound at the series' step count.",
]
DETAILS = ["dataset", "learner", "rows", "queries", "coverage", "guarantee", "finite_width"]
DETAILS += ["infinite_share", "interval_score", "score_ratio", "seconds", "speedup"]


def run(spec: ForecastSpec) -> Results:
    omissions, submissions = spec.find_omissions(), {}
    for dataset_name, dataset in spec.series.items():
        for name, contender in spec.contenders.items():
            if name not in omissions:
                label, options = Label(f"{dataset_name} {name}"), (spec.horizon, spec.alpha)
                steps = [evaluate_series(label, dataset, contender, *options, spec.device)]
                labels = {"dataset": dataset_name, "learner": name, "method": contender.method}
                submissions[dataset_name, name] = Submission(labels, steps, steps)
    metrics, failures = collect_metrics(submissions.values())
    metrics = _add_ratios(metrics, [name for name, c in spec.contenders.items() if c.is_peer])
    paths = {
        key: each.steps[0].read(PATH) for key, each in submissions.items() if not each.get_failure()
    }
    ratios = metrics.pivot_table("score_ratio", "dataset", "learner", sort=False)
    summary = _summarize(metrics, spec.alpha)
    return Results(
        metrics,
        summary=summary,
        finding="\n".join(f"{name} is left out: {reason}." for name, reason in omissions.items()),
        tables={"Each series": metrics[DETAILS]},
        figures={
            "Coverage over time": figures.plot_coverage(paths, spec.alpha),
            "Interval scores": figures.plot_score_ratios(ratios),
        },
        notes=NOTES,
        failures=failures,
    )


def _add_ratios(metrics: pd.DataFrame, peers: list[str]) -> pd.DataFrame:
    is_reference = metrics["learner"].isin(peers)
    if not is_reference.any():
        is_reference = metrics["learner"] == metrics["learner"].iloc[0]
    values = metrics[["interval_score", "seconds"]].where(is_reference)
    best = values.groupby(metrics["dataset"]).transform("min")
    return metrics.assign(
        score_ratio=metrics["interval_score"] / best["interval_score"],
        speedup=best["seconds"] / metrics["seconds"],
    )


def _summarize(metrics: pd.DataFrame, alpha: float) -> pd.DataFrame:
    return (
        metrics.assign(error=(metrics["coverage"] - (1 - alpha)).abs())
        .groupby("learner", sort=False)
        .agg(
            series=("dataset", "size"),
            coverage=("coverage", "mean"),
            max_coverage_error=("error", "max"),
            score_ratio=("score_ratio", lambda ratios: np.exp(np.log(ratios).mean())),
            max_score_ratio=("score_ratio", "max"),
            infinite_share=("infinite_share", "mean"),
            seconds=("seconds", "median"),
            speedup=("speedup", "median"),
            cached=("cached", "any"),
        )
        .reset_index()
    )
