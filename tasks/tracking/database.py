"""The workspace's MLflow database: creation, schema migration, and relocation after a move."""

import sqlite3
from contextlib import closing
from pathlib import Path
from urllib.parse import quote
from uuid import uuid4

lazy import sqlalchemy

from conformal.errors import InputError
from tasks.tracking.imports import import_mlflow
from tasks.workspace.databases import BUSY_TIMEOUT_SECONDS, Database, copy_database, read_revision
from tasks.workspace.directory import Workspace

ARTIFACT_DIRECTORY = "mlflow/artifacts"
# The columns in which MLflow stores absolute artifact URIs.
URI_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
PREVIOUS_ROOTS_QUERY = f"""
    SELECT DISTINCT artifact_location FROM experiments
    WHERE artifact_location LIKE 'file:%/{ARTIFACT_DIRECTORY}' AND artifact_location != ?
"""


def make_sqlite_uri(path: Path) -> str:
    return f"sqlite:///{quote(str(path))}"


def get_artifact_root(workspace: Workspace) -> str:
    return workspace.get_directory(ARTIFACT_DIRECTORY).as_uri()


def prepare_database(workspace: Workspace) -> None:
    """Create the database, or update it for the installed MLflow and the workspace's path."""
    database = Database(workspace, "mlflow")
    with workspace.lock("mlflow"), database.detect_damage():
        database.restrict_access()
        if not database.is_schema_current():
            database.check_integrity()
            _migrate_schema(database)
            database.mark_schema_current()
        _relocate_artifacts(database)


def _migrate_schema(database: Database) -> None:
    """Migrate a temporary copy, because MLflow refuses a partly migrated database."""
    for leftover in database.path.parent.glob("mlflow.partial*"):
        leftover.unlink()
    # MLflow caches engines by URI, so the name must be unique.
    partial = database.path.with_suffix(f".partial-{uuid4().hex}")
    revision = read_revision(database.path)
    try:
        if revision:
            copy_database(database.path, partial)
        _upgrade_database(partial, database)
        if read_revision(partial) != revision:
            if revision:
                database.create_backup()
            copy_database(partial, database.path)
    finally:
        partial.unlink(missing_ok=True)


def _upgrade_database(partial: Path, database: Database) -> None:
    """Run `mlflow db upgrade` on `partial`, without waiting for the disk."""
    upgrade = import_mlflow("db").upgrade
    engines = set()

    def disable_fsync(connection: sqlalchemy.Connection) -> None:
        if connection.engine.url.database == str(partial):
            engines.add(connection.engine)
            connection.connection.cursor().execute("PRAGMA synchronous=OFF")

    sqlalchemy.event.listen(sqlalchemy.Engine, "engine_connect", disable_fsync)
    try:
        upgrade([make_sqlite_uri(partial)], standalone_mode=False)
    except Exception as error:
        raise InputError(
            f"MLflow {import_mlflow().__version__} cannot migrate {database.path}, which is "
            f"unchanged: {str(error).partition(chr(10))[0]}. If a newer MLflow wrote it, upgrade "
            "MLflow. Otherwise rename the file, and a new one is created."
        ) from error
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "engine_connect", disable_fsync)
        for engine in engines:
            engine.dispose()


def _relocate_artifacts(database: Database) -> None:
    """Rewrite the artifact URIs that point into a previous location of the workspace."""
    root = get_artifact_root(database.workspace)
    with (
        closing(sqlite3.connect(database.path, timeout=BUSY_TIMEOUT_SECONDS)) as connection,
        connection,
    ):
        previous_roots = connection.execute(PREVIOUS_ROOTS_QUERY, [root]).fetchall()
        if previous_roots:
            database.create_backup()
        for (previous,) in previous_roots:
            for table, column in URI_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE instr({column} || '/', :old || '/') = 1",
                    {"new": root, "old": previous},
                )
