"""The lifetime of a command that needs the workspace's servers."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tasks.tracking.tracker import Tracker
from tasks.workspace.directory import USER_NAME, Workspace
from tasks.workspace.prefect_server import Server, use_prefect_server
from tasks.workspace.processes import interrupt_on_termination, kill_children

INTERRUPTED_STATUS = 130


@contextmanager
def open_session(interrupt_message: str) -> Iterator[Server]:
    """Provide a Prefect server to a command, and leave no process behind when the command ends.

    This owns the process: on Ctrl-C it prints `interrupt_message` and exits. From a script or a
    notebook, call `flows.run_experiment`.
    """
    workspace = Workspace.current()
    try:
        with (
            interrupt_on_termination(),
            workspace.guard_disk_space(),
            use_prefect_server(workspace) as server,
        ):
            yield server
    except BaseException as error:
        kill_children()
        if isinstance(error, Exception | SystemExit):
            raise
        print(f"\n{interrupt_message}", file=sys.stderr)
        sys.stdout.flush()
        # The libraries' exit handlers would wait for threads and servers that are gone.
        os._exit(INTERRUPTED_STATUS)


def describe_pages(tracker: Tracker, server: Server) -> str:
    """Return the addresses of both web interfaces, and how to sign in."""
    credentials = tracker.workspace.credentials
    mlflow = f"MLflow:  {tracker.address}"
    if not tracker.is_remote:
        mlflow = f"MLflow:  {tracker.get_latest_page()}  (user {USER_NAME}, password {credentials})"
    prefect = f"Prefect: {server.url.removesuffix('/api')}"
    return f"{mlflow}\n{prefect}" + (f"  (password {credentials})" if server.directory else "")
