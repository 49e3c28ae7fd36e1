"""Running a flow once for each combination of a spec's own grid, as one set of results."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pandas as pd

from tasks.engine.grid import format_name, format_value, list_labels
from tasks.engine.spec import Spec
from tasks.engine.steps import get_submitted_digests
from tasks.errors import ContenderError
from tasks.report.bundle import list_changed_inputs
from tasks.report.results import Failure, Results

type Part = tuple[dict[str, Any], Results]


def run_variants(run: Callable[[Any], Results], spec: Spec) -> Results:
    """Each key of the grid becomes a column of the configuration, and `seed` the replicate.

    A spec from a run's outputs gets an alarm for each input that differs from that run's.
    """
    results = _run_grid(run, spec) if spec.variants else run(spec)
    changes = list_changed_inputs(spec, get_submitted_digests())
    return replace(results, alarms=[*changes, *results.alarms]) if changes else results


def _run_grid(run: Callable[[Any], Results], spec: Spec) -> Results:
    parts: list[Part] = []
    failures = []
    for settings, variant in spec.list_variants():
        try:
            results = run(variant)
        except ContenderError as error:
            failures.append(Failure(format_name("", settings), "", " ".join(str(error).split())))
            continue
        parts.append((settings, results))
        failures += [f._replace(learner=format_name(f.learner, settings)) for f in results.failures]
    if not parts:
        raise ContenderError("\n".join(Failure.describe(failures)))
    return replace(_merge_results(spec, parts), failures=failures)


def _merge_results(spec: Spec, parts: list[Part]) -> Results:
    def merge(attribute: str) -> dict[str, Any]:
        return {
            format_name(name, settings): value
            for settings, results in parts
            for name, value in getattr(results, attribute).items()
        }

    metrics, columns = _label_rows(spec, parts)
    first = parts[0][1]
    tables = {format_name("Summary", settings): results.headline for settings, results in parts}
    findings = [f"{format_name('', s)} {' '.join(r.finding.splitlines())}" for s, r in parts]
    return Results(
        metrics,
        list(dict.fromkeys([*columns, *first.by])),
        tables | merge("tables"),
        merge("figures"),
        list(dict.fromkeys(note for _, results in parts for note in results.notes)),
        models=merge("models"),
        finding="\n".join(findings),
        alarms=[f"{format_name('', s)} {alarm}" for s, r in parts for alarm in r.alarms],
        medians=first.medians,
        expects_infinite=first.expects_infinite,
    )


def _label_rows(spec: Spec, parts: list[Part]) -> tuple[pd.DataFrame, list[str]]:
    """All metrics with a column for each key of the grid, and those columns except the seed's."""
    metrics = pd.concat([results.metrics for _, results in parts], ignore_index=True)
    columns = []
    for key, values in spec.variants.items():
        by_text = dict(zip(map(format_value, values), list_labels(values), strict=True))
        labels = pd.Series([by_text[format_value(settings[key])] for settings, _ in parts])
        labels = labels.repeat([len(r.metrics) for _, r in parts]).reset_index(drop=True)
        if key == "seed":
            inner = " " + metrics["replicate"] if "replicate" in metrics else ""
            metrics["replicate"] = labels.astype(str) + inner
            continue
        # `trials` is the summary's count of rows.
        is_taken = key == "trials" or (key in metrics and list(metrics[key]) != list(labels))
        columns.append(f"grid.{key}" if is_taken else key)
        metrics[columns[-1]] = labels
    return metrics, columns
