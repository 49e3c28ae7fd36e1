"""What reproduces a run elsewhere: its spec, plug-in sources, digests, versions and commits."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from tasks.engine.code_digest import find_user_sources
from tasks.engine.plugins import is_user_plugin
from tasks.engine.spec import Spec
from tasks.files import atomic, content_digest, write_json
from tasks.workspace.provenance import get_package_versions, get_user_commit, provenance

FORMAT = 2
PLUGINS = "plugins"
PROVENANCE = "provenance.json"


def write_bundle(
    directory: Path,
    spec: Mapping[str, Any],
    digests: Mapping[str, str],
    models: Mapping[str, str],
    alarms: list[str],
) -> None:
    """Call it last: it lists the files that `directory` holds."""
    write_json(directory / "spec.json", spec)
    sources = _find_plugin_sources(spec)
    for relative, path in sources.items():
        (directory / PLUGINS / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, directory / PLUGINS / relative)
    record: dict[str, Any] = {
        "format": FORMAT,
        **provenance(),
        "user_commit": get_user_commit(Path.cwd()),
    }
    record |= {
        "inputs": dict(digests),
        "models": dict(models),
        "alarms": alarms,
        "files": _list_files(directory),
    }
    record["plugins"] = {str(relative): content_digest(path) for relative, path in sources.items()}
    write_json(directory / PROVENANCE, record | {"packages": get_package_versions()})


def restore_digests(spec: Spec, directory: Path) -> None:
    """Attach to `spec` the digests that the run with outputs in `directory` recorded, if any."""
    record = read_bundle(directory)
    spec._recorded_digests = record.get("inputs", {}) | record.get("plugins", {})


def list_changed_inputs(spec: Spec, digests: Mapping[str, str]) -> list[str]:
    """A sentence for each table, checkpoint or plug-in that differs from the recorded one."""
    if not (recorded := spec._recorded_digests):
        return []
    sources = _find_plugin_sources(spec.model_dump(mode="json"))
    current = {**digests, **{str(name): content_digest(path) for name, path in sources.items()}}
    return [
        f"{name} differs from the one in {PROVENANCE} (digest {digest[:12]}, recorded "
        f"{recorded[name][:12]}), so this run may not reproduce that one."
        for name, digest in current.items()
        if recorded.get(name, digest) != digest
    ]


def _find_plugin_sources(spec: Mapping[str, Any]) -> dict[Path, Path]:
    names = filter(is_user_plugin, _list_strings(spec))
    return find_user_sources({name.partition(":")[0] for name in names})


def _list_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _list_strings(item)


def _list_files(directory: Path) -> list[str]:
    return sorted(p.relative_to(directory).as_posix() for p in directory.rglob("*") if p.is_file())


def read_bundle(directory: Path) -> dict[str, Any]:
    """The provenance of the run whose outputs are in `directory`; empty if there is none."""
    with suppress(OSError, ValueError):
        if isinstance(record := json.loads((directory / PROVENANCE).read_bytes()), dict):
            return record
    return {}


def copy_files(source: Path, target: Path) -> None:
    """Copy a tree, replacing each file whole. Of other files, only an earlier run's are deleted."""
    names = _list_files(source)
    stale = set(read_bundle(target).get("files", [])) & set(_list_files(target)) - set(names)
    for name in names:
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        with atomic(target / name) as temporary:
            shutil.copyfile(source / name, temporary)
    for name in stale:
        (target / name).unlink()
