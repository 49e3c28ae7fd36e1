"""The workspace's Prefect server, which its first client starts and its last client stops.

Prefect's own temporary server loses task runs at exit, dies on Ctrl-C before the flow can report,
and outlives a kill -9. This one is a full server that monitors its clients' leases.

Each server has a directory `prefect/servers/IDENTITY`, with its address and one lease per client.
"""

import gc
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
lazy import urllib.request

import psutil
lazy import httpx
lazy import uvicorn
lazy from prefect.client.orchestration import get_client
lazy from prefect.server.api.server import create_app

from conformal.errors import InputError
from tasks.errors import RunError
from tasks.files import write_json
from tasks.workspace.databases import Database, read_revision
from tasks.workspace.directory import Workspace
from tasks.workspace.processes import (
    LOOPBACK,
    find_process,
    get_process_identity,
    is_process_running,
    override_environment,
)

START_TIMEOUT_SECONDS = 300
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
    "PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY": "false",
    "PREFECT_SERVER_UI_SHOW_PROMOTIONAL_CONTENT": "false",
}
# Paths are relative to the server's working directory, so that they need no URL escaping.
SERVER_SETTINGS = {
    "PREFECT_SERVER_DATABASE_CONNECTION_URL": "sqlite+aiosqlite:///prefect.db",
    "PREFECT_SERVER_DATABASE_TIMEOUT": "60",
    "PREFECT_SERVER_SERVICES_EVENT_PERSISTER_FLUSH_INTERVAL": "0.5",
    "PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS": "10",
    "PREFECT_SERVER_UI_API_URL": "/api",
    "PREFECT_SERVER_UI_STATIC_DIRECTORY": "ui",
}


@dataclass(frozen=True)
class Server:
    url: str
    directory: Path | None = None
    """The directory of the workspace's own server. None for a team's server."""

    def check_running(self) -> None:
        """Raise a RunError if the process of the workspace's server has exited."""
        if self.directory and not find_process(self.directory.name):
            log = self.directory.parents[1] / "server.log"
            raise RunError(f"The Prefect server has exited. See {log}, and repeat the command.")

    def wait_until_ready(self) -> None:
        """Return once the workspace's server responds, or a team's accepts the credentials."""
        if self.directory:
            deadline = time.monotonic() + START_TIMEOUT_SECONDS
            while not _is_server_ready(self.url):
                self.check_running()
                if time.monotonic() > deadline:
                    raise RunError(f"The Prefect server at {self.url} does not respond.")
                time.sleep(0.1)
            return
        try:
            with get_client(sync_client=True) as client:
                client.read_flow_runs(limit=1)
        except (httpx.HTTPError, RuntimeError) as error:
            cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
            raise InputError(
                f"Cannot use the Prefect server at {self.url}: {cause}. Check PREFECT_API_URL and "
                "PREFECT_API_AUTH_STRING, or unset them to use the workspace's own server."
            ) from error


def _is_server_ready(url: str) -> bool:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"{url}/health", timeout=2):
            return True
    except OSError:
        return False


@contextmanager
def use_prefect_server(workspace: Workspace) -> Iterator[Server]:
    """Point Prefect, which must not be imported yet, at a server. It may still be starting."""
    variables = {name: os.environ.get(name, value) for name, value in NO_TELEMETRY.items()}
    if url := os.environ.get("PREFECT_API_URL"):
        with override_environment(variables):
            yield Server(url.rstrip("/"))
        return
    home = workspace.get_directory("prefect")
    no_proxy = os.environ.get("no_proxy", os.environ.get("NO_PROXY"))
    variables |= {
        "PREFECT_HOME": str(home),
        "PREFECT_PROFILES_PATH": str(home / "profiles.toml"),
        "PREFECT_API_AUTH_STRING": workspace.credentials,
        "no_proxy": ",".join(filter(None, [LOOPBACK, no_proxy])),
    }
    with workspace.lock("prefect-server"):
        directory = _find_server(workspace) or _start_server(workspace, variables)
        lease = directory / f"{get_process_identity()}.lease"
        lease.touch()
    try:
        server = Server(_read_address(directory)["url"], directory)
        with override_environment(variables | {"PREFECT_API_URL": server.url}):
            yield server
    finally:
        lease.unlink(missing_ok=True)
        _stop_if_unused(workspace, directory)


def _read_address(directory: Path) -> dict[str, str]:
    return dict(json.loads((directory / "address.json").read_bytes()))


def _find_server(workspace: Workspace) -> Path | None:
    """Return the directory of this workspace's running server, and delete stale ones."""
    for directory in workspace.get_directory("prefect/servers").glob("*_*_*"):
        is_running = is_process_running(directory.name)
        with suppress(FileNotFoundError, ValueError):
            # A copy of a workspace also lists the server of the original.
            if is_running and _read_address(directory)["root"] == str(workspace.root):
                return directory
        if is_running is not None:
            shutil.rmtree(directory, ignore_errors=True)
    return None


def _start_server(workspace: Workspace, variables: dict[str, str]) -> Path:
    database = Database(workspace, "prefect")
    database.restrict_access()
    database.check_integrity()
    if not database.is_schema_current() and read_revision(database.path):
        database.create_backup()  # The server migrates the schema when it starts.
    home = database.path.parent
    private = {
        "ICJ_HOME": str(workspace.root),
        "PREFECT_SERVER_API_AUTH_STRING": workspace.credentials,
    }
    # Binding here gives the address at once; requests queue until the server is ready.
    with workspace.open_listener("prefect") as listener, (home / "server.log").open("w") as log:
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(listener.fileno())],
            pass_fds=[listener.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=home,
            env=os.environ | variables | SERVER_SETTINGS | private,
            start_new_session=True,
        )
        url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/api"
    directory = workspace.get_directory(f"prefect/servers/{get_process_identity(child.pid)}")
    write_json(directory / "address.json", {"url": url, "root": str(workspace.root)})
    return directory


def _stop_if_unused(workspace: Workspace, directory: Path) -> None:
    with workspace.lock("prefect-server"):
        if any(find_process(lease.stem) for lease in directory.glob("*.lease")):
            return
        shutil.rmtree(directory, ignore_errors=True)
        if process := find_process(directory.name):
            # Each client has waited for its own records, and SQLite keeps what was committed.
            with suppress(psutil.Error):
                process.kill()
                process.wait(1)


def _monitor_leases(workspace: Workspace) -> None:
    """Kill this server once it has no running client, or its workspace is moved or deleted."""
    with suppress(OSError, InputError):
        with workspace.lock("prefect-server"):
            directory = _find_server(workspace)
        is_listed = directory and find_process(directory.name) == psutil.Process()
        while directory and is_listed and directory.exists():
            _stop_if_unused(workspace, directory)
            time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


def _run_server(descriptor: int) -> None:
    gc.set_threshold(200_000)
    workspace = Workspace.current()
    threading.Thread(target=_monitor_leases, args=[workspace], daemon=True).start()

    class StampingServer(uvicorn.Server):
        async def startup(self, sockets: list[socket.socket] | None = None) -> None:
            await super().startup(sockets)  # Includes Prefect's migrations.
            if self.started:
                Database(workspace, "prefect").mark_schema_current()

    config = uvicorn.Config(create_app(final=True), log_level="warning", timeout_keep_alive=60)
    StampingServer(config).run([socket.socket(fileno=descriptor)])


if __name__ == "__main__":
    _run_server(int(sys.argv[1]))
