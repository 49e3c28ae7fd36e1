"""Rank ICJ+ with each of our models, other libraries and your own methods on many data sets."""

from dataclasses import replace

import pandas as pd

from tasks.benchmark.functions import FunctionTrials
from tasks.benchmark.run import run_benchmark
from tasks.engine.grid import split_replicate
from tasks.report.results import Results
from tasks.studies.leaderboard import figures
from tasks.studies.leaderboard.spec import LeaderboardSpec
from tasks.studies.leaderboard.standings import Standings

NOTES = [
    "Every contender gets the same trials. Errors are over data sets, since the trials of one are "
    "alike; with a single data set they are over its trials. Ranks use the data sets on which "
    "every ranked contender ran.",
    "`set` and `gpt2` were trained on the very function class that they are tested on. The other "
    "contenders know nothing of it.",
]
DETAILS = ["dataset", "rows", "alpha", "learner", "approach", "trials", "coverage", "coverage_se"]
DETAILS += ["guarantee", "slab_coverage", "width", "width_se", "interval_score"]
DETAILS += ["interval_score_se", "crps", "crps_se", "seconds", "cached"]
HEADLINE = ["mean_rank", "wins", "score_ratio", "score_ratio_se", "crps_ratio", "coverage"]
HEADLINE += ["slab_coverage", "seconds", "cached"]


def run(spec: LeaderboardSpec) -> Results:
    results = run_benchmark(spec).results
    all_standings = _compute_standings(spec, results.metrics)
    plots = {}
    for each in [each for each in all_standings if each.alpha == spec.alphas[0]]:
        plots[f"Ranks: {each.title}"] = figures.plot_ranks(each)
        plots[f"Quality against time: {each.title}"] = figures.plot_frontier(each)
        plots[f"Coverage: {each.title}"] = figures.plot_coverage(each)
    tables = {each.title: each.table for each in all_standings}
    summary = pd.concat(
        {title: table[HEADLINE] for title, table in tables.items()}, names=["group"]
    )
    skipped = {each["dataset"] for each in spec.schedule.skipped if not each["learner"]}
    omissions = [f"{len(skipped)} data set(s) could not be used; see Skipped."] * bool(skipped)
    return replace(
        results,
        finding="\n".join([*(each.describe() for each in all_standings), *omissions]),
        summary=summary,
        tables={
            **tables,
            "Each data set": results.means.reindex(columns=DETAILS),
            **results.tables,
        },
        figures=plots,
        notes=NOTES[: 1 + results.metrics["learner"].isin(["set", "gpt2"]).any()],
    )


def _compute_standings(spec: LeaderboardSpec, metrics: pd.DataFrame) -> list[Standings]:
    """One for each kind of data, size and level: one-sided intervals and grids stand apart."""
    synthetic = [
        split_replicate(section.name)[0]
        for section in spec.schedule.sections
        if isinstance(section.dataset, FunctionTrials)
    ]
    has_many_methods = metrics.groupby("learner")["method"].transform("nunique") > 1
    rows = metrics.assign(
        kind=metrics["dataset"].isin(synthetic).map({True: "Function classes", False: "Tables"}),
        contender=metrics["learner"] + (", " + metrics["method"]).where(has_many_methods, ""),
    ).sort_values(["kind", "rows"], ascending=[False, True], kind="stable")
    result = []
    for key, group in rows.groupby(["kind", "rows", "alpha", "regime", "side"], sort=False):
        kind, row_count, alpha, regime, side = key
        title = f"{kind}, {row_count} rows" + f", alpha {alpha}" * (len(spec.alphas) > 1)
        title += f", {regime}" * (regime != "in-sample") + f", {side} side" * (side != "both")
        result.append(Standings.compute(title, group))
    return result
