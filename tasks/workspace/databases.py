"""The workspace's SQLite databases: damage detection, schema revisions and backups."""

import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Literal

from conformal.errors import InputError
from tasks.files import atomic, write_json
from tasks.workspace.directory import Workspace

BUSY_TIMEOUT_SECONDS = 60
DAMAGE_CODES = (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)


def copy_database(source: Path, target: Path) -> None:
    """Replace the contents of `target` in one transaction. Both may be open elsewhere."""
    with (
        closing(sqlite3.connect(source, timeout=BUSY_TIMEOUT_SECONDS)) as reader,
        closing(sqlite3.connect(target, timeout=BUSY_TIMEOUT_SECONDS)) as writer,
    ):
        reader.backup(writer)


def read_revision(path: Path) -> str | None:
    """Return the Alembic schema revision, or None if the database is missing or has none."""
    if not path.exists():
        return None
    with closing(sqlite3.connect(path, timeout=BUSY_TIMEOUT_SECONDS)) as connection:
        if not connection.execute("PRAGMA table_info(alembic_version)").fetchall():
            return None
        row = connection.execute("SELECT version_num FROM alembic_version").fetchone()
    return str(row[0]) if row else None


@dataclass(frozen=True)
class Database:
    workspace: Workspace
    package: Literal["mlflow", "prefect"]

    @property
    def path(self) -> Path:
        return self.workspace.get_directory(self.package) / f"{self.package}.db"

    @property
    def _stamp_path(self) -> Path:
        return self.path.with_name("schema.json")

    def restrict_access(self) -> None:
        """Deny other users access, even if `ICJ_HOME` is an existing, readable directory."""
        with suppress(PermissionError):  # Only the owner may change the mode.
            self.path.parent.chmod(0o700)

    def make_damage_error(self, cause: object) -> InputError:
        return InputError(
            f"{self.path} is damaged ({cause}). Stop all icj commands, rename or delete that "
            "file, and repeat the command, which creates a new one. Stored steps, checkpoints, "
            "reports and the history that alarms use are not in it."
        )

    @contextmanager
    def detect_damage(self) -> Iterator[None]:
        """Raise SQLite's errors about a corrupt file as an InputError that names the file."""
        try:
            yield
        except sqlite3.DatabaseError as error:
            if error.sqlite_errorcode & 0xFF in DAMAGE_CODES:
                raise self.make_damage_error(error) from error
            raise

    def check_integrity(self) -> None:
        """Read every page of the database, and raise an InputError if one is corrupt."""
        if self.path.exists():
            connection = sqlite3.connect(self.path, timeout=BUSY_TIMEOUT_SECONDS)
            with self.detect_damage(), closing(connection):
                (result,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if result != "ok":
                raise self.make_damage_error(" ".join(result.split()))

    def _get_stamp(self) -> dict[str, str | None]:
        with self.detect_damage():
            return {"version": metadata.version(self.package), "revision": read_revision(self.path)}

    def is_schema_current(self) -> bool:
        """Return whether the installed version of the package has migrated this database."""
        stamp = self._get_stamp()
        with suppress(FileNotFoundError, ValueError):
            return bool(json.loads(self._stamp_path.read_bytes()) == stamp)
        return False

    def mark_schema_current(self) -> None:
        write_json(self._stamp_path, self._get_stamp())

    def create_backup(self) -> Path:
        """Copy the database into the workspace's `backups` directory, and return the copy."""
        directory = self.workspace.get_directory("backups")
        directory.chmod(0o700)
        path = directory / f"{self.package}-{datetime.now(UTC):%Y%m%d-%H%M%S-%f}.db"
        with self.detect_damage(), atomic(path) as temporary:
            copy_database(self.path, temporary)
        return path
