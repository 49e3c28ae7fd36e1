"""The record of each flow run in the workspace: its outputs, its state and the entries it used."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from uuid import uuid4

from tasks.files import write_json
from tasks.workspace.directory import Workspace
from tasks.workspace.processes import get_process_identity
from tasks.workspace.provenance import provenance

FORMAT = 1


@dataclass(frozen=True)
class RunRecord:
    directory: Path
    name: str
    spec: str
    """The digest of the spec as it was given."""
    hardware: str
    process: str
    flow_run: str
    status: str = "unfinished"
    """Or `stopped` once its process is gone, `passed`, `regressed`, or `failed` (a contender)."""

    @classmethod
    def start(cls, workspace: Workspace, name: str, spec: str, flow_run: str) -> RunRecord:
        directory = workspace.get_directory(
            f"runs/{datetime.now(UTC):%Y%m%d-%H%M%S-%f}-{uuid4().hex[:4]}"
        )
        record = cls(
            directory, name, spec, provenance()["hardware"], get_process_identity(), flow_run
        )
        return record.mark("unfinished")

    def mark(self, status: str) -> RunRecord:
        record = replace(self, status=status)
        fields = {key: value for key, value in asdict(record).items() if key != "directory"}
        write_json(self.directory / "run.json", {"format": FORMAT, **fields})
        return record

    @property
    def age_days(self) -> float:
        start_time = datetime.strptime(self.directory.name[:15], "%Y%m%d-%H%M%S").replace(
            tzinfo=UTC
        )
        return (datetime.now(UTC) - start_time) / timedelta(days=1)

    @property
    def output(self) -> Path:
        return self.directory / "output"

    @property
    def journal(self) -> Path:
        return self.directory / "entries.txt"

    def read_entry_names(self) -> set[str]:
        return set(self.journal.read_text().split()) if self.journal.exists() else set()


def read_run_records(workspace: Workspace) -> list[RunRecord]:
    """Return every readable record, oldest first."""
    records = []
    for path in sorted(workspace.root.glob("runs/*/run.json")):
        with suppress(ValueError, KeyError, TypeError):
            fields = json.loads(path.read_bytes())
            if fields.pop("format") == FORMAT:
                records.append(RunRecord(path.parent, **fields))
    return records
