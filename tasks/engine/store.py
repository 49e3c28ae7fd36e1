"""The content-addressed store: one directory of Parquet files for each distinct call of a step.

An entry counts only once its manifest is written, and only while its files match the manifest.
Work in progress lives beside it, in `<key>.partial`, and survives a kill so that it can resume.
"""

import json
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import BaseModel

from tasks.files import atomic, content_digest, json_digest, write_json
from tasks.workspace.directory import Workspace

FORMAT = 1
PARQUET_FORMAT = 2
"""In 2, `width` is infinite in every study if any interval is; see `migrate_metrics`."""
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Entry:
    directory: Path
    digest: str
    seconds: float
    """How long the step took when it was computed."""
    cached: bool


def write_frame(frame: pd.DataFrame, path: Path) -> None:
    """Write Parquet, which keeps infinite values, with the format version in its metadata."""
    table = pa.Table.from_pandas(frame)
    table = table.replace_schema_metadata(
        {**table.schema.metadata, "icj.format": str(PARQUET_FORMAT)}
    )
    # Python's own file object reports a full disk by its error number.
    with atomic(path) as temporary, temporary.open("wb") as stream:
        pq.write_table(table, stream, use_dictionary=False)


def canonical(value: Any) -> Any:
    """A JSON form of a step's argument that is equal exactly when the argument is."""
    if hasattr(value, "fingerprint"):
        return canonical(value.fingerprint())
    if isinstance(value, BaseModel):
        return [type(value).__name__, canonical(dict(value))]
    if is_dataclass(value):
        return [type(value).__name__, [canonical(getattr(value, f.name)) for f in fields(value)]]
    if isinstance(value, dict):
        return {str(key): canonical(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [canonical(item) for item in value]
    if isinstance(value, Path):
        return [value.suffix, content_digest(value)]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [str(value.dtype), value.shape, sha256(value.tobytes()).hexdigest()]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"A step cannot take a {type(value).__name__}. Pass plain values or a StepFuture."
    )


def entry_name(step: str, code: str, arguments: Any) -> str:
    return f"{step}/{json_digest([FORMAT, step, code, canonical(arguments)])[:32]}"


def get_or_compute(
    workspace: Workspace,
    name: str,
    compute: Callable[[Path], set[Path] | None],
    origin: Path = Path(),
) -> Entry:
    """The entry `name`. If it is missing, damaged or stale, `compute` first writes its files.

    `compute` returns any other files that it read; the entry is stale once one of them changes.
    Those under `origin` are recorded relative to it, so a copy of that directory uses its own.
    """
    directory = workspace.get_directory("store") / name
    with workspace.lock(name):
        if entry := _read_verified(directory, origin):
            return entry
        shutil.rmtree(directory, ignore_errors=True)
        partial = directory.with_suffix(".partial")
        partial.mkdir(parents=True, exist_ok=True)
        (partial / MANIFEST).unlink(missing_ok=True)
        start = time.perf_counter()
        input_files = compute(partial) or set()
        seconds = time.perf_counter() - start
        # Hidden names are the pieces and temporary files of work that is now complete.
        kept = [path for path in partial.iterdir() if not path.name.startswith(".")]
        files = {path.name: content_digest(path) for path in kept}
        manifest = {"format": FORMAT, "files": files, "seconds": seconds}
        inputs = {
            str(path).removeprefix(f"{origin}/"): content_digest(path)
            for path in input_files
            if path.is_file()
        }
        write_json(partial / MANIFEST, manifest | {"inputs": inputs})
        partial.rename(directory)
        for path in directory.glob(".*"):
            path.unlink()
        return Entry(directory, json_digest(files), seconds, cached=False)


def _read_verified(directory: Path, origin: Path) -> Entry | None:
    try:
        manifest = json.loads((directory / MANIFEST).read_bytes())
        files = manifest["files"]
        expected = {directory / name: digest for name, digest in files.items()}
        expected |= {origin / name: digest for name, digest in manifest.get("inputs", {}).items()}
        if all(content_digest(path) == digest for path, digest in expected.items()):
            return Entry(directory, json_digest(files), manifest["seconds"], cached=True)
    except FileNotFoundError, ValueError, KeyError:
        pass
    return None
