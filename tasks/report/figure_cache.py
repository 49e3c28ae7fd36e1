"""Storing a run's rendered figures, since rendering dominates a run whose steps are all stored."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd

from tasks.engine.code_digest import code_digest, get_installed_version
from tasks.engine.store import entry_name, get_or_compute
from tasks.report.outputs import save_figures
from tasks.report.results import Results
from tasks.workspace.directory import Workspace
from tasks.workspace.runs import RunRecord


def store_figures(results: Results, spec: Mapping[str, Any], record: RunRecord) -> Path | None:
    """The directory of the rendered figures; None if they may depend on more than the key.

    A built-in flow with steps draws its figures from its spec, its steps and its metrics alone.
    """
    entries = sorted(record.read_entry_names())
    if not (results.figures and entries) or ":" in spec["flow"]:
        return None
    metrics = results.metrics.drop(columns="cached", errors="ignore")
    hashes = pd.util.hash_pandas_object(metrics).to_numpy()
    code = code_digest([f"flows.experiments.{spec['flow']}", save_figures.__module__])
    arguments = [spec, entries, hashes, list(results.figures), get_installed_version("matplotlib")]
    name = entry_name("figures", code, arguments)
    with record.journal.open("a") as journal:
        journal.write(f"{name}\n")
    return get_or_compute(Workspace.current(), name, partial(save_figures, results)).directory
