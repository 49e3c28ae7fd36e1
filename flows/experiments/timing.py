"""Time retraining against prompting, and icj against its peers. Nothing is ever cached."""

import numpy as np
import pandas as pd

from tasks.engine.steps import Label
from tasks.errors import ContenderError
from tasks.report.results import Failure, Results
from tasks.studies.timing import report
from tasks.studies.timing.problem import Problem
from tasks.studies.timing.spec import TimingSpec
lazy from tasks.studies.timing.clock import TimingLimits, estimate_pretraining, measure_contender

BY = ("learner", "rows", "queries", "dim", "size")
NOTES = [
    "Seconds are the median for fitting and then giving intervals, on a new linear data set at "
    "each repeat, after a warm-up. Baselines use all cores; where MAPIE may run with or without "
    "workers, the faster counts. Memory is the peak growth of the process, its workers and GPU.",
    "A time marked as scaled up comes from the first folds only, and so has no coverage or width. "
    "GPT-2 has random weights except at the small size in 1-D: its times hold, its widths do not.",
    "The seconds of `matrix-product` are those that ICJ+'s arithmetic would take at the rate of a "
    "large float32 product, so the speed-up over it is ICJ+'s fraction of that rate.",
]


def run(spec: TimingSpec) -> Results:
    measured: report.Measurements = {}
    skipped, failures = [], []
    for (name, problem), finish in spec.list_entries().items():
        limits = _get_limits(spec, finish)
        label = Label(f"{name} {problem.rows}x{problem.dim}, {problem.queries} queries")
        # Reading waits, so that even on a cluster one measurement runs at a time.
        step = measure_contender(label, name, problem, limits, spec.seed, spec.device)
        if message := step.get_failure():
            failures.append(Failure(name, "linear", message))
        elif "skipped" in (repeats := step.read()):
            skipped.append({"learner": name, **dict(problem), "reason": repeats["skipped"][0]})
        else:
            measured[name, problem] = repeats
    if not measured:
        reasons = [*Failure.describe(failures), *(str(each["reason"]) for each in skipped)]
        raise ContenderError("\n".join(["Nothing could be timed.", *reasons]))
    records = [
        {"learner": n, **dict(p), **report.summarise_repeats(r)} for (n, p), r in measured.items()
    ]
    tables = {"Every measurement": pd.DataFrame(records), "Skipped": pd.DataFrame(skipped)}
    if spec.costs:
        trained = estimate_pretraining(
            [name for name in spec.costs if name in ("gpt2", "set")], spec.device
        )
        tables = {
            "Costs": report.tabulate_costs(measured, list(spec.costs), trained.read()),
            **tables,
        }
    comparisons = [
        report.evaluate_comparison(measured, name, each) for name, each in spec.races.items()
    ]
    return Results(
        pd.concat(
            [_tabulate_metrics(spec, measured, *entry) for entry in measured], ignore_index=True
        ),
        BY,
        tables={title: table for title, table in tables.items() if len(table)},
        figures={name: report.plot_sweep(measured, sweep) for name, sweep in spec.sweeps.items()},
        notes=NOTES,
        summary=pd.DataFrame(comparisons) if comparisons else None,
        finding=report.describe_comparisons(comparisons, len(measured)),
        alarms=report.list_missed_targets(comparisons),
        failures=failures,
        medians=["seconds"],
    )


def _get_limits(spec: TimingSpec, finish: bool) -> TimingLimits:
    if finish:
        return TimingLimits(repeats=spec.repeats, budget=spec.budget, timeout=None)
    budget = min(spec.budget, spec.patience)
    return TimingLimits(
        repeats=spec.repeats, budget=budget, minimum_repeats=1, timeout=spec.patience
    )


def _tabulate_metrics(
    spec: TimingSpec, measured: report.Measurements, name: str, problem: Problem
) -> pd.DataFrame:
    """`speedup` is against the contender's first baseline in a race."""
    baselines = [r.against for r in spec.races.values() if (r.ours, r.problem) == (name, problem)]
    method = {"bags": "jackknife+ab", "cv": "cv+", "point": "none", "product": "none"}.get(
        name.split("-")[-1], "jackknife+"
    )
    columns = ["trial", "coverage", "width", "finite_width", "infinite_share", "interval_score"]
    columns += ["seconds", "megabytes", "scaled"]
    return (
        measured[name, problem]
        .reindex(columns=columns)
        .assign(
            dataset="linear",
            learner=name,
            method=method,
            **dict(problem),
            speedup=report.compute_speedup(measured, name, baselines[0], problem)
            if baselines
            else np.nan,
        )
    )
