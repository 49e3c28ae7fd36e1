"""Compare learners and interval methods on function classes and on tables."""

from dataclasses import replace

import pandas as pd

from tasks.benchmark.run import run_benchmark
from tasks.benchmark.spec import BenchmarkSpec
from tasks.engine.grid import split_replicate
from tasks.report.results import Results
from tasks.studies.compare import figures, findings

SECONDS_NOTE = (
    "Seconds cover the test rows of every regime. Contenders that ran different numbers of trials "
    "are compared on the shared ones in `speedup` and under Paired differences."
)
BASELINE_NOTE = "`speedup` is against the baseline: {names}."
ONE_SIDED_NOTE = (
    "The intervals of {names} are one-sided. Their width is the mean distance from the target to "
    "the endpoint, and their interval score is the pinball loss over alpha. Compare them only with "
    "intervals of the same side."
)
MEASURES = ["trials", "coverage", "guarantee", "width", "interval_score", "seconds", "speedup"]


def run(spec: BenchmarkSpec) -> Results:
    benchmark, alpha, plots = run_benchmark(spec), spec.alphas[0], {}
    results, metrics = benchmark.results, benchmark.results.metrics
    finished = [each for each in benchmark.submissions if not each.get_failure()]
    for name, rows in metrics[metrics["alpha"] == alpha].groupby("dataset", sort=False):
        own = [each for each in finished if split_replicate(each.labels["dataset"])[0] == name]
        first = [each for each in own if each.labels["dataset"] == own[0].labels["dataset"]]
        if rows["dim"].max() == 1 and len(
            examples := pd.concat([s.read_examples() for s in first])
        ):
            bands = figures.plot_bands(examples[examples["alpha"] == alpha])
            plots[f"Intervals, {name}, alpha {alpha}"] = bands
        plots[f"Trials, {name}, alpha {alpha}"] = figures.plot_trials(rows, alpha)
    notes = [SECONDS_NOTE]
    if baselines := {each for name in spec.datasets for each in spec.list_baselines(name)}:
        notes.append(BASELINE_NOTE.format(names=", ".join(sorted(baselines))))
    if one_sided := ", ".join(metrics.loc[metrics["side"] != "both", "learner"].unique()):
        notes.append(ONE_SIDED_NOTE.format(names=one_sided))
    paired = findings.compare_with_best(results)
    differences = ["against", "trials", "score_difference", "width_difference"]
    return replace(
        results,
        finding=findings.describe_results(spec, results, paired),
        summary=findings.select_columns(results.means, MEASURES),
        tables={
            "Paired differences": findings.select_columns(paired[~paired["is_best"]], differences),
            **results.tables,
        },
        figures=plots,
        notes=notes,
    )
