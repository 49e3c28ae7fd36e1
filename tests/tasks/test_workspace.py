"""Process identities, ports and Prefect's database, without a running server."""

import os
import socket
import sys
import tarfile
from pathlib import Path

import pytest

from conformal.errors import InputError
from tasks.workspace.databases import Database, read_revision
from tasks.workspace.directory import Workspace
from tasks.workspace.prefect_server import use_prefect_server
from tasks.workspace.processes import get_process_identity, is_process_running

RELEASED_WORKSPACE = Path(__file__).parents[1] / "fixtures" / "workspace-0.1.0.tar.xz"


@pytest.fixture
def database(home):
    with tarfile.open(RELEASED_WORKSPACE) as archive:
        archive.extractall(home, filter="data")
    return Database(Workspace.current(), "prefect")


@pytest.fixture
def idle_server(tmp_path, monkeypatch):
    """Replace the server's program by one that only sleeps."""
    program = tmp_path / "sleep"
    program.write_text("#!/bin/sh\nexec sleep 60\n")
    program.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(program))


def test_identity_survives_a_change_of_host_name(monkeypatch):
    identity = get_process_identity()
    monkeypatch.setattr(socket, "gethostname", lambda: "renamed")
    assert get_process_identity() == identity
    assert is_process_running(f"previous_{identity.split('_', 1)[1]}") is True
    assert is_process_running(f"renamed_{os.getpid()}_-100") is False
    assert is_process_running(f"elsewhere_{os.getpid()}_-100") is None


def test_links_follow_a_port_that_had_to_change():
    workspace = Workspace.current()
    with workspace.open_listener("mlflow") as first, workspace.open_listener("mlflow") as second:
        assert first.getsockname()[1] != second.getsockname()[1] == workspace.get_port("mlflow")


@pytest.mark.parametrize("size", [50, 5000, 500_000])
def test_truncated_prefect_database_is_named(database, size):
    database.path.write_bytes(database.path.read_bytes()[:size])
    with pytest.raises(InputError) as raised, use_prefect_server(database.workspace):
        pass
    assert str(raised.value).startswith(f"{database.path} is damaged")


@pytest.mark.usefixtures("idle_server")
def test_prefect_database_is_backed_up_only_before_a_migration(database, home):
    environment = dict(os.environ)
    for _ in range(2):
        with use_prefect_server(database.workspace) as server:
            assert os.environ["PREFECT_API_URL"] == server.url
            database.mark_schema_current()
    (backup,) = home.glob("backups/*")
    assert read_revision(backup) == read_revision(database.path) is not None
    assert os.environ == environment and not is_process_running(server.directory.name)


@pytest.mark.usefixtures("idle_server")
def test_copy_of_a_workspace_does_not_use_the_server_of_the_original(home, tmp_path):
    with use_prefect_server(Workspace.current()) as original:
        copy = Workspace(home.copy(tmp_path / "copy"))
        del os.environ["PREFECT_API_URL"]
        with use_prefect_server(copy) as server:
            assert server.directory.name != original.directory.name
        original.check_running()
