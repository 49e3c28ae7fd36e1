"""The model file: a ZIP archive of a manifest and an object graph, replaced atomically."""

import json
import os
import shutil
import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

from conformal.errors import InputError
from conformal.persistence.graph import GraphWriter, read_graph
from conformal.persistence.trust import UntrustedTypesError, get_qualified_name

FORMAT = 1
MODEL_FILE = "model.zip"
STALE_SECONDS = 3600
"""A partial file of this age was left by a killed process."""

type Directory = str | os.PathLike[str]


def save_model(model: Any, directory: Directory, metadata: Mapping[str, Any] | None = None) -> None:
    """Write any fitted object of this package to `directory`, replacing an earlier model.

    `metadata` is JSON data, and defaults to the `metadata_` of a loaded model.
    """
    metadata = getattr(model, "metadata_", {}) if metadata is None else metadata
    try:
        metadata = json.loads(json.dumps({**metadata}))
    except (TypeError, ValueError) as error:
        raise InputError(f"metadata must be a dict of JSON values: {error}.") from error
    writer = GraphWriter()
    writer.encode(model)
    manifest = {
        "format": FORMAT,
        "kind": type(model).__name__,
        "packages": sorted(writer.packages - sys.stdlib_module_names),
        "untrusted_types": sorted(writer.untrusted_types),
        "metadata": metadata,
    }
    members = {
        "manifest.json": json.dumps(manifest, indent=1).encode(),
        "graph.json": json.dumps(writer.nodes, separators=(",", ":")).encode(),
        "buffer.bin": writer.buffer,
    }
    try:
        _write_atomically(members, Path(directory))
    except OSError as error:
        raise InputError(f"Cannot save the model in {directory}: {error}.") from error


def load_model(directory: Directory, trusted: Iterable[Any] = ()) -> Any:
    """The model that `save_model` wrote, with its metadata as `metadata_`.

    trusted : the classes and functions of other packages that the model may use, or their
        qualified names. `UntrustedTypesError` lists those that are missing.
    """
    if isinstance(trusted, str) or not isinstance(trusted, Iterable):
        raise InputError(f"trusted must be a list of types or of their names; got {trusted!r}.")
    names = {each if isinstance(each, str) else get_qualified_name(each) for each in trusted}
    with _open_archive(directory) as (archive, manifest):
        # This reports all names at once. `read_graph` enforces trust without the manifest.
        if missing := set(manifest["untrusted_types"]) - names:
            raise UntrustedTypesError(missing)
        nodes = json.loads(archive.read("graph.json"))
        model = read_graph(nodes, archive.read("buffer.bin"), names)
        vars(model)["metadata_"] = manifest["metadata"]
    return model


def read_manifest(directory: Directory) -> dict[str, Any]:
    """The format, kind, packages, untrusted_types and metadata of a model, without loading it."""
    with _open_archive(directory) as (_, manifest):
        return manifest


def pack_state(state: dict[str, Any]) -> dict[str, Any]:
    """A state that skops can store. Foreign objects stay visible to it, so that it audits them."""
    writer = GraphWriter(external=[])
    writer.encode(state)
    graph, buffer = json.dumps(writer.nodes), bytes(writer.buffer)
    return {"version": FORMAT, "graph": graph, "buffer": buffer, "external": writer.external}


def unpack_state(version: int, graph: str, buffer: bytes, external: list[Any]) -> Any:
    _check_format(version, "The model")
    return read_graph(json.loads(graph), buffer, (), external)


def _check_format(version: int, subject: str) -> None:
    if version > FORMAT:
        raise InputError(
            f"{subject} has format {version}, and this icj reads formats up to {FORMAT}. "
            "Upgrade icj."
        )


@contextmanager
def _open_archive(directory: Directory) -> Iterator[tuple[ZipFile, dict[str, Any]]]:
    """Also converts the errors of its block. ZIP verifies the checksum of each member read."""
    path = Path(directory) / MODEL_FILE
    if not path.is_file():
        raise InputError(
            f"{directory} is not a saved model: it has no {MODEL_FILE}. Give a directory that "
            "save_model or `icj fit` wrote."
        )
    try:
        with ZipFile(path) as archive:
            manifest = json.loads(archive.read("manifest.json"))
            _check_format(manifest["format"], f"The model in {directory}")
            yield archive, manifest
    except (InputError, MemoryError, Warning):
        raise
    except ImportError as error:
        raise InputError(
            f"The model in {directory} needs code that cannot be imported: {error}. Install it, or "
            "add its directory to PYTHONPATH."
        ) from error
    except Exception as error:
        # zipfile, zlib, json, NumPy and skops each report bad data with their own types.
        raise InputError(
            f"The model in {directory} is damaged or unreadable ({type(error).__name__}: "
            f"{str(error)[:200]}). Restore it from a copy, or fit and save it again."
        ) from error


def _write_atomically(members: Mapping[str, Any], directory: Path) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for leftover in directory.glob(f".{MODEL_FILE}.*.partial"):
        with suppress(FileNotFoundError):
            if time.time() - leftover.stat().st_mtime > STALE_SECONDS:
                leftover.unlink()
    partial = directory / f".{MODEL_FILE}.{uuid4().hex}.partial"
    try:
        with partial.open("xb") as file:
            # The model holds training rows, so restricted permissions must survive a new save.
            with suppress(FileNotFoundError):
                shutil.copymode(directory / MODEL_FILE, partial)
            with ZipFile(file, "w") as archive:
                for name, data in members.items():
                    # A ZipInfo has a fixed date, so equal models give equal files.
                    archive.writestr(ZipInfo(name), data, ZIP_DEFLATED, compresslevel=1)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(directory / MODEL_FILE)
    finally:
        partial.unlink(missing_ok=True)
