"""The directory that holds all state: the store, the runs and both databases."""

import errno
import json
import os
import secrets
import shutil
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from platformdirs import user_data_path

from conformal.errors import InputError
from tasks.errors import DiskFullError
from tasks.files import atomic, json_digest, write_json
from tasks.workspace.processes import LOOPBACK

FORMAT = 1
USER_NAME = "icj"
# Below this, SQLite and the servers fail with messages that do not name the disk.
MINIMUM_FREE_BYTES = 20_000_000


@dataclass(frozen=True)
class Workspace:
    root: Path

    @classmethod
    def current(cls) -> Workspace:
        """Return `ICJ_HOME`, or else the user's data directory. Nothing is created yet."""
        root = os.environ.get("ICJ_HOME") or user_data_path("icj")
        return cls(Path(root).expanduser().resolve())

    def get_directory(self, name: str) -> Path:
        """Return a directory of the workspace, created on demand."""
        self._read_secret()
        (self.root / name).mkdir(parents=True, exist_ok=True)
        return self.root / name

    def lock(self, name: str) -> FileLock:
        """Return a lock between processes, which the system releases if its holder is killed."""
        return FileLock(self.get_directory("locks") / f"{name}.lock")

    def lock_deployment(self, flow_name: str, name: str) -> FileLock:
        """Return the lock that `icj serve` holds for as long as it runs a deployment."""
        return self.lock(f"deployment-{json_digest([flow_name, name])[:16]}")

    @property
    def credentials(self) -> str:
        """The `user:password` of this workspace's Prefect and MLflow servers."""
        return f"{USER_NAME}:{self._read_secret()}"

    @property
    def id(self) -> str:
        """A public identifier, which does not change when the workspace is moved."""
        return json_digest(self._read_secret())[:16]

    def get_port(self, service: str) -> int:
        """Return the port of `service`. It is stored, so that links survive restarts and moves."""
        path = self.get_directory("ports") / service
        with suppress(FileNotFoundError, ValueError):
            return int(path.read_text())
        port = 20_000 + int(json_digest([str(self.root), service]), 16) % 10_000
        write_json(path, port)
        return port

    def open_listener(self, service: str) -> socket.socket:
        """Listen on the loopback port of `service`, or on a new one if that is in use."""
        try:
            return socket.create_server((LOOPBACK, self.get_port(service)))
        except OSError:
            listener = socket.create_server((LOOPBACK, 0))
            write_json(self.get_directory("ports") / service, listener.getsockname()[1])
            return listener

    @contextmanager
    def guard_disk_space(self) -> Iterator[None]:
        """Raise `DiskFullError` if the disk is full at the start, or when the block fails."""
        disk_full = DiskFullError(
            f"The disk is full. Finished steps are safe in {self.root}. Free some space "
            "(`icj workspace prune` may help) and repeat the command to resume."
        )
        if self._is_disk_full():
            raise disk_full
        try:
            yield
        except Exception as error:
            no_space = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT)
            if no_space or self._is_disk_full():
                raise disk_full from error
            raise

    def _is_disk_full(self) -> bool:
        existing = next(path for path in (self.root, *self.root.parents) if path.exists())
        return shutil.disk_usage(existing).free < MINIMUM_FREE_BYTES

    def _read_secret(self) -> str:
        """Read workspace.json, which is created first if the workspace is new."""
        path = self.root / "workspace.json"
        if not path.exists():
            self.root.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(self.root / "workspace.lock"):
                if not path.exists():
                    with atomic(path) as temporary:
                        temporary.touch(mode=0o600)
                        description = {"format": FORMAT, "secret": secrets.token_urlsafe(24)}
                        temporary.write_text(json.dumps(description))
        try:
            description = json.loads(path.read_bytes())
            version, secret = description["format"], description["secret"]
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{path} is damaged. Delete it; it holds no results.") from error
        if version != FORMAT:
            raise InputError(
                f"The workspace {self.root} has format {version}, and this icj reads format "
                f"{FORMAT}. Upgrade icj, or set ICJ_HOME to another directory."
            )
        return str(secret)
