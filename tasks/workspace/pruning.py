"""What the workspace holds, and pruning the stored results that no run needs."""

import math
import shutil
from collections import defaultdict
from pathlib import Path

import pandas as pd

from conformal.errors import InputError
from tasks.files import size
from tasks.workspace.directory import Workspace
from tasks.workspace.processes import is_process_running
from tasks.workspace.runs import RunRecord, read_run_records


def find_required_entries(records: list[RunRecord], keep: int, days: float = math.inf) -> set[str]:
    """Return the entries of each spec's last `keep` finished runs and of later unfinished ones.

    Runs that started more than `days` ago require none.
    """
    finished_counts: dict[str, int] = defaultdict(int)
    names: set[str] = set()
    for record in reversed(records):
        maybe_running = (
            record.status == "unfinished" and is_process_running(record.process) is not False
        )
        if (finished_counts[record.spec] < keep and record.age_days <= days) or maybe_running:
            names |= record.read_entry_names()
        finished_counts[record.spec] += record.status in ("passed", "regressed", "failed")
    return names


def list_entries(workspace: Workspace, keep: int = 1, days: float = math.inf) -> pd.DataFrame:
    """Return a row for each entry of the store, complete or partial."""
    names = find_required_entries(read_run_records(workspace), keep, days)
    rows = [
        (path.parent.name, path, size(path), f"{path.parent.name}/{path.stem}" in names)
        for path in sorted(workspace.root.glob("store/*/*"))
        if path.is_dir()
    ]
    frame = pd.DataFrame(rows, columns=["step", "path", "bytes", "required"])
    return frame.astype({"bytes": int, "required": bool})


def prune_entries(workspace: Workspace, keep: int, days: float = math.inf) -> pd.DataFrame:
    """Delete the entries that are not needed, and return them."""
    # A run takes this lock to begin, so none can start to rely on an entry being deleted.
    with workspace.lock("runs"):
        for record in read_run_records(workspace):
            if record.status == "unfinished" and is_process_running(record.process):
                raise InputError(f"A run of {record.name} is in progress. Prune when it has ended.")
        stored = list_entries(workspace, keep, days)
        unused = stored[~stored["required"]]
        for step, path in zip(unused["step"], map(Path, unused["path"]), strict=True):
            shutil.rmtree(path)
            Path(workspace.lock(f"{step}/{path.stem}").lock_file).unlink(missing_ok=True)
    return unused
