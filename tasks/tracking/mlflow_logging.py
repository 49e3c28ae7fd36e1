"""What MLflow shows of a run's results, and under which names.

A flow run is a parent run, with one child for each configuration. Children share their parameter
and metric names, so that they can be compared. The parent repeats the headline metrics under each
configuration's name, so that each has its own chart across runs.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import urlencode

import pandas as pd

from tasks.benchmark.training import read_metadata
from tasks.engine.spec import Spec
from tasks.report.results import Results, summarise
from tasks.tracking.markdown import escape_markdown
from tasks.tracking.registry import register_checkpoint
from tasks.tracking.tracker import DESCRIPTION_TAG, VIEW_QUERY, Run

NAME_KEYS = ("approach", "learner", "dataset")
"""These come first in a child's name, since MLflow's table truncates it."""
CONTENDER_KEYS = ("approach", "learner", "method")
PARENT_METRICS = ("coverage", "width", "speedup")
MAX_COMPARED_RUNS = 60
MAX_FINDING_LENGTH = 3000


def name_configurations(configurations: pd.DataFrame) -> list[str]:
    """Return a short, distinct name for each row. A key that distinguishes nothing is omitted."""
    keys = [key for key in NAME_KEYS if key in configurations] or [configurations.columns[0]]
    for key in configurations.columns.difference(keys, sort=False):
        distinct_count = len(configurations[keys].drop_duplicates())
        if len(configurations[[*keys, key]].drop_duplicates()) > distinct_count:
            keys.append(key)

    def name_row(row: Mapping[str, Any]) -> str:
        present = {key: value for key, value in row.items() if pd.notna(value)}
        return " ".join(v if isinstance(v, str) else f"{k}={v}" for k, v in present.items())

    return [name_row(row) for row in configurations[keys].to_dict("records")]


def add_relative_width(means: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Add each width divided by the smallest on the same problem, so that data sets compare."""
    problem_keys = [key for key in by if key not in CONTENDER_KEYS]
    if "width" not in means or not problem_keys:
        return means
    smallest = means.groupby(problem_keys, dropna=False, observed=True)["width"].transform("min")
    return means.assign(relative_width=means["width"] / smallest)


def log_configurations(
    parent: Run, results: Results, spec: Spec, tags: Mapping[str, str]
) -> list[Run]:
    """Log and return a child run for each configuration."""
    means, number = add_relative_width(results.means, results.by), tags["icj.run_number"]
    if "width" in results.metrics:
        # MLflow cannot store infinity, so it gets the fraction of trials with an infinite width.
        is_infinite = results.metrics["width"].eq(math.inf)
        flags = results.metrics[list(results.by)].assign(infinite_trials=is_infinite)
        means = means.assign(infinite_trials=summarise(flags, results.by)["infinite_trials"])
    children: list[Run] = []
    parent_metrics: list[tuple[str, float, int]] = []
    names = name_configurations(means[list(results.by)])
    for name, row in zip(names, means.to_dict("records"), strict=True):
        labels = {key: row.pop(key) for key in results.by}
        row["trials"] = row.pop("trials")  # Last, as MLflow plots the first metric by default.
        own_tags = {
            "mlflow.parentRunId": parent.id,
            "icj.cached": str(bool(row.pop("cached", False))).lower(),
            "icj.configuration": name,
        }
        child = parent.tracker.create_run(
            parent.experiment, f"{name} #{number}", {**tags, **own_tags}
        )
        with child.running():
            params = {**spec.get_settings(labels), **labels, "seed": spec.seed, "run": number}
            child.log(params, [(key, float(value), 0) for key, value in row.items()])
        children.append(child)
        suffix = name.replace("+", "plus").replace("=", " ").replace("/", "-")[:230]
        parent_metrics += [(f"{k}/{suffix}", float(row[k]), 0) for k in PARENT_METRICS if k in row]
    parent.log(metrics=parent_metrics)
    return children


def log_description(
    parent: Run, results: Results, problems: Sequence[str], children: Sequence[Run]
) -> None:
    """Describe the parent run: its alarms and failures, its finding and links to its results."""
    run_ids = [child.id for child in children[:MAX_COMPARED_RUNS]]
    values = {"runs": run_ids, "experiments": [parent.experiment]}
    query = urlencode({key: json.dumps(ids, separators=(",", ":")) for key, ids in values.items()})
    paragraphs = [f"**{escape_markdown(text)}**" for text in problems]
    paragraphs += map(escape_markdown, results.finding.splitlines())
    experiment = f"#/experiments/{parent.experiment}/runs"
    links = [
        f"[Compare the configurations](#/compare-runs?{query})",
        f"[Chart all runs]({experiment}{VIEW_QUERY}&compareRunsMode=CHART)",
        f"[Report]({experiment}/{parent.id}/artifacts/report.html)",
    ]
    text = "\n\n".join(paragraphs)[:MAX_FINDING_LENGTH]
    parent.log(tags={DESCRIPTION_TAG: " | ".join(links) + f"\n\n{text}"})


def log_models(parent: Run, results: Results) -> dict[str, str]:
    """Register each checkpoint, with its whole loss curve, and return the URIs by name."""
    uris = {}
    for name, step in results.models.items():
        metadata = read_metadata(step)
        points = [
            (f"{name}/{key}", value, point["step"])
            for point in metadata["history"]
            for key, value in point.items()
            if key != "step"
        ]
        final = metadata["validation"] | {"seconds": metadata["seconds"]}
        points += [(f"{name}/final_{key}", value, 0) for key, value in final.items()]
        tags = {
            "architecture": metadata["architecture"],
            "prior": metadata["prior"]["name"],
            "dim": metadata["prior"]["dim"],
            "steps": metadata["step"],
        }
        tags = {key: str(value) for key, value in tags.items()}
        uris[name] = register_checkpoint(parent, name, step.directory / "checkpoint", tags)
        parent.log(metrics=points, tags={f"icj.model.{len(uris)}": uris[name]})
    return uris
