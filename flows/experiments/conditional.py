"""How miscoverage varies over training sets, beside every bound on it."""

from typing import Annotated

import pandas as pd
from pydantic import Field, PositiveFloat

from tasks.benchmark.contenders import Contender
from tasks.benchmark.evaluation import Protocol
from tasks.benchmark.learners import LearnerSpec
from tasks.benchmark.submission import collect_metrics, submit_evaluation
from tasks.engine.spec import Alpha, Count, Spec
from tasks.engine.steps import Label, read
from tasks.report.results import Results
from tasks.studies.shift import figures
from tasks.studies.shift.bounds import DKW, compare_with_bounds
from tasks.studies.shift.conditional import PENALTY, VARIANTS, BoundedTrials, measure_deviations

BY = ("dataset", "learner", "variant", "method", "rows", "alpha")
SAVE_INTERVAL = 50
NOTES = [
    "Ridge on x in [-1, 1] with bounded, uneven noise, which meets the assumptions of every bound "
    "shown. Weighted methods are tested under a shift with B = 2. Each trial is one training set, "
    "and its miscoverage is computed by quadrature. Split calibrates on half of the rows.",
    "`observed` is the upper delta point over training sets. A bound holds if the share that "
    "`exceeded` its threshold is within its `failure`, up to sampling error. The exact law for "
    "split is tight, so its share scatters around delta. Lemma 3 is unproved. In the figures, a "
    "bound is dotted where it is vacuous.",
]


class ConditionalSpec(Spec):
    rows: list[Annotated[int, Field(ge=20, le=1_000_000)]] = Field(
        [100, 1000, 10_000], min_length=1
    )
    trials: Count = 200
    alpha: Alpha = 0.1
    delta: Alpha = 0.05
    inflation: PositiveFloat = 0.05


def run(spec: ConditionalSpec) -> Results:
    sizes = sorted(set(spec.rows))
    protocol = Protocol(range(spec.trials), (spec.alpha,), save_interval=SAVE_INTERVAL)
    metrics, failures = collect_metrics(
        [
            submit_evaluation(
                {"dataset": "bounded-linear", "learner": "ridge", "method": method, "rows": size},
                BoundedTrials(size, method, spec.delta, spec.inflation, spec.seed),
                Contender(_create_ridge(size), method, shuffle=False),
                protocol,
            )
            for size in sizes
            for method in dict.fromkeys(variant.method for variant in VARIANTS.values())
        ]
    )
    missed = metrics[["variant", "rows"]].assign(value=1 - metrics["coverage"])
    steps = [measure_deviations(Label(f"n={n}"), n, spec.trials, spec.seed) for n in sizes]
    deviations = read(steps).assign(variant=DKW)
    observed = pd.concat([missed, deviations])
    bounds = compare_with_bounds(observed, spec.alpha, spec.delta, spec.inflation)
    plots = {
        "Miscoverage over training sets": figures.plot_bounds(missed, bounds, spec.alpha),
        "Weighted DKW deviation": figures.plot_bounds(deviations, bounds),
    }
    summary = bounds[bounds["rows"] == sizes[-1]]
    informative = summary[~summary["vacuous"]]
    finding = (
        f"With {sizes[-1]:,} training rows, {len(informative)} of the {len(summary)} bounds are "
        f"informative and the others vacuous. {(informative['exceeded'] == 0).sum()} of those were "
        f"exceeded by none of the {spec.trials} training sets, and "
        f"{(informative['exceeded'] > informative['failure']).sum()} more often than their failure "
        "probability, which sampling error alone can cause for a tight bound."
    )
    tables = {"Every bound": bounds}
    # With few rows, no finite interval has the confidence that delta asks for.
    return Results(
        metrics,
        BY,
        tables,
        plots,
        NOTES,
        summary,
        finding=finding,
        failures=failures,
        expects_infinite=True,
    )


def _create_ridge(row_count: int) -> LearnerSpec:
    return LearnerSpec(use="ridge", options={"alpha": row_count * PENALTY, "fit_intercept": False})
