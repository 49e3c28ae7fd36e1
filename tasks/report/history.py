"""The metrics of earlier runs: all of them for analysis, and each configuration's for alarms."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from conformal.errors import InputError
from icl.options import require_known
from tasks.engine.spec import Spec
from tasks.files import json_digest
from tasks.report.alarms import split_configurations
from tasks.report.bundle import read_bundle
from tasks.report.results import Results
from tasks.workspace.directory import Workspace
from tasks.workspace.runs import RunRecord, read_run_records

HISTORY_LENGTH = 10
MAX_RUNS_SEARCHED = 100


def load_history(name: str) -> pd.DataFrame:
    """The metrics of every finished run of the experiment `name`, oldest first.

    Each row also has `run`, its `time` in UTC, its `status`, the `commit` of icj, and the
    `user_commit` of the directory that it ran in.
    """
    records = read_run_records(Workspace.current())
    if not records:
        raise InputError(f"{Workspace.current().root} has no runs. Run one, or set ICJ_HOME.")
    require_known(name, dict.fromkeys(record.name for record in records), "experiment")
    frames = []
    for record, metrics in _read_runs([each for each in records if each.name == name]):
        run, provenance = record.directory.name, _read_provenance(record)
        time = datetime.strptime(run[:22], "%Y%m%d-%H%M%S-%f").replace(tzinfo=UTC)
        labels = {"run": run, "time": time, "status": record.status}
        labels |= {key: provenance.get(key, "") for key in ("commit", "user_commit")}
        frames.append(metrics.assign(**labels)[list(dict.fromkeys([*labels, *metrics]))])
    if not frames:
        raise InputError(f"No run of {name} has finished. Run it to its end.")
    return pd.concat(frames, ignore_index=True)


def compute_spec_digest(values: dict[str, Any], is_fresh: bool) -> str:
    """Of a spec as it was given, before a fresh run replaces its seed."""
    return json_digest([values, is_fresh])[:16]


def read_baselines(
    spec: Spec, results: Results, is_fresh: bool, record: RunRecord
) -> dict[str, list[pd.DataFrame]]:
    """Each configuration's rows in its latest runs with equal settings and no alarm on it.

    Repeats on fixed data agree exactly, so they are never mixed with fresh runs. Speed counts on
    equal hardware only.
    """
    current = split_configurations(results.metrics, results.by)
    settings = {name: spec.get_settings(labels) for name, (labels, _) in current.items()}
    history: dict[str, list[pd.DataFrame]] = {name: [] for name in current}
    records = [each for each in read_run_records(Workspace.current()) if each.name == record.name]
    for other, metrics in _read_runs(records[::-1][:MAX_RUNS_SEARCHED]):
        pending = {name for name, frames in history.items() if len(frames) < HISTORY_LENGTH}
        if not pending:
            break
        with suppress(OSError, ValueError, KeyError):
            values = json.loads((other.output / "spec.json").read_bytes())
            was_fresh = other.spec != compute_spec_digest(values, is_fresh=False)
            earlier = type(spec).parse(values)
            if was_fresh != is_fresh or not (is_fresh or earlier.seed == spec.seed):
                continue
            # A run that recorded no list of alarms counts only if it had none.
            unlisted = pending if other.status == "regressed" else ()
            pending -= set(_read_provenance(other).get("alarms", unlisted))
            if other.hardware != record.hardware:
                metrics = metrics.drop(columns="speedup", errors="ignore")
            for name, (labels, rows) in split_configurations(metrics, results.by).items():
                if name in pending and earlier.get_settings(labels) == settings[name]:
                    history[name].append(rows)
    return history


def _read_runs(records: Sequence[RunRecord]) -> Iterator[tuple[RunRecord, pd.DataFrame]]:
    for record in [each for each in records if each.status not in ("unfinished", "stopped")]:
        try:
            metrics = pd.read_parquet(record.output / "metrics.parquet")
        except OSError, pa.ArrowException:
            continue
        yield record, migrate_metrics(metrics)


def migrate_metrics(metrics: pd.DataFrame) -> pd.DataFrame:
    """In format 1, the shift studies had `infinite`, and a `width` of the finite intervals."""
    if "infinite" not in metrics or "finite_width" in metrics:
        return metrics
    metrics = metrics.rename(columns={"infinite": "infinite_share", "width": "finite_width"})
    return metrics.assign(width=metrics["finite_width"].mask(metrics["infinite_share"] > 0, np.inf))


def _read_provenance(record: RunRecord) -> dict[str, Any]:
    if provenance := read_bundle(record.output):
        return provenance
    # Outputs of format 1 name their commit in the report alone.
    with suppress(OSError):
        page = (record.output / "report.html").read_text(encoding="utf-8")
        return {"commit": "".join(re.findall(r"<th>commit</th><td>(.*?)</td>", page))}
    return {}
