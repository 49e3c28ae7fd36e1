"""Writing files all at once or not at all, and naming them by their content."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from uuid import uuid4


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path, with the same suffix, that replaces `path` once it is complete.

    An existing file keeps its mode, and a symbolic link has its target replaced.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{uuid4().hex[:8]}.{path.name}")
    try:
        if target.is_file():
            temporary.touch(0o600)
        yield temporary
        if target.is_file():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as temporary:
        temporary.write_text(json.dumps(value, indent=1), encoding="utf-8")


def json_digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def content_digest(path: Path) -> str:
    """The SHA-256 of a file, or of the names and contents of the files under a directory."""
    if path.is_dir():
        files = (file for file in path.rglob("*") if file.is_file())
        return json_digest({f.relative_to(path).as_posix(): content_digest(f) for f in files})
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def size(path: Path) -> int:
    """The bytes in a file, or under a directory."""
    files = path.rglob("*") if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files if file.is_file())
