"""A comparison's summary and its finding in words."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from tasks.benchmark.ranks import compute_paired_differences
from tasks.benchmark.run import BY
from tasks.benchmark.schedule import OWN_METHOD
from tasks.benchmark.spec import TRUE_INTERVAL, BenchmarkSpec
from tasks.report.results import Results
from tasks.report.text import format_cell

MAX_FINDINGS = 6


def format_contender(row: Mapping[Any, Any]) -> str:
    if row["learner"] == TRUE_INTERVAL:
        return "true interval"
    return (
        row["learner"]
        if row["method"] == OWN_METHOD
        else f"{row['approach']} with {row['learner']}"
    )


def compare_with_best(results: Results) -> pd.DataFrame:
    """Each contender against the best of those that ran the most trials, on shared trials."""
    tables, metrics = [], results.metrics
    for _, rows in metrics.groupby(["dataset", "regime", "alpha", "side"], sort=False):
        candidates = rows[rows["learner"] != TRUE_INTERVAL].groupby(["learner", "method"])
        if not candidates.ngroups:
            continue
        best = min(
            (group for _, group in candidates),
            key=lambda group: (-group["trial"].nunique(), group["interval_score"].mean()),
        )
        table = compute_paired_differences(rows, best, ["interval_score", "width"], BY)
        first = best.iloc[0].to_dict()
        is_best = (table["learner"] == first["learner"]) & (table["method"] == first["method"])
        tables.append(table.assign(against=format_contender(first), is_best=is_best))
    if not tables:
        return results.means[list(BY)].assign(is_best=False)
    names = {"interval_score": "score_difference", "width": "width_difference"}
    return pd.concat(tables).rename(
        columns=names | {f"{k}_se": f"{v}_se" for k, v in names.items()}
    )


def select_columns(table: pd.DataFrame, measures: list[str]) -> pd.DataFrame:
    """The labels that tell rows apart, then `measures` with their standard errors."""
    varying = [name for name in ("regime", "alpha") if table[name].nunique() > 1]
    errors = [f"{name}_se" for name in measures if name not in ("guarantee", "seconds", "speedup")]
    columns = ["dataset", *varying, "approach", "learner", *measures, *errors, "cached"]
    return table[[name for name in columns if name in table]]


def describe_results(spec: BenchmarkSpec, results: Results, paired: pd.DataFrame) -> str:
    """A sentence for each data set, at the first level and regime."""
    means = results.means.merge(paired[[*BY, "is_best"]]).query("alpha == @spec.alphas[0]")
    lines = [f"The target coverage is {100 * (1 - spec.alphas[0]):g}%."]
    best_rows = means[means["is_best"]].drop_duplicates("dataset").to_dict("records")
    for row in best_rows[:MAX_FINDINGS]:
        others = means[(means["dataset"] == row["dataset"]) & (means["learner"] != TRUE_INTERVAL)]
        others = others[others["regime"] == row["regime"]]
        line = f"On {row['dataset']}, {format_contender(row)} "
        if len(others) > 1:
            line += "has the lowest interval score"
            line += f" of those that ran all {row['trials']} trials" * int(
                others["trials"].nunique() > 1
            )
            line += ". It "
        line += f"covers {row['coverage']:.1%} with a mean width of {row['width']:.3g}."
        baselines = others[others["learner"].isin(spec.list_baselines(row["dataset"]))]
        if len(baselines) and row.get("speedup", 1) != 1 and pd.notna(row["speedup"]):
            baseline = format_contender(baselines.iloc[0].to_dict())
            speedup = format_cell(row["speedup"], 3)
            line += f" It runs at {speedup} times the speed of the baseline, {baseline}."
        lines.append(line)
    return "\n".join(lines)
