"""Running deployments on their schedules from one process, with no work pool."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from uuid import UUID

lazy import httpx
lazy from prefect.client.orchestration import get_client
lazy from prefect.deployments.runner import DeploymentApplyError
lazy from prefect.exceptions import ObjectNotFound
lazy from prefect.runner import Runner

from conformal.errors import InputError
from flows.deployed import PARENT_VARIABLE
from flows.deployments import Deployment, create_runner_deployment
from flows.session import describe_pages, open_session
from tasks.errors import RunError
from tasks.tracking.pages import serve_pages
from tasks.tracking.tracker import Tracker, TrackingError, describe_error
from tasks.workspace.directory import Workspace
from tasks.workspace.prefect_server import Server
from tasks.workspace.processes import get_process_identity, kill_children
lazy from flows import recovery

POLL_SECONDS = 2
SHUTDOWN_TIMEOUT_SECONDS = 20


def serve_deployments(deployments: list[Deployment]) -> None:
    """Run the deployments, one flow run at a time, until the process is interrupted."""
    directory, tracker = Path.cwd(), Tracker.current()
    workspace = tracker.workspace
    os.environ.setdefault("PREFECT_RUNNER_POLL_FREQUENCY", str(POLL_SECONDS))
    with (
        _lock_deployments(workspace, deployments),
        open_session("Stopped. The schedules are paused.") as server,
    ):
        tracker.reconcile_runs()
        serve_pages(tracker)
        prepared = [create_runner_deployment(deployment, directory) for deployment in deployments]
        os.environ |= {"ICJ_HOME": str(workspace.root), PARENT_VARIABLE: get_process_identity()}
        server.wait_until_ready()
        # Concurrent runs would distort each other's timings.
        runner = Runner("icj", limit=1, pause_on_shutdown=False)
        # At level INFO the runner reports every poll that finds it busy.
        logging.getLogger("prefect.runner").setLevel(logging.WARNING)
        # Runs import from their working directory first, where a user's tasks.py would hide ours.
        os.chdir(workspace.get_directory("prefect"))
        deployment_ids = [_add_deployment(runner, deployment) for deployment in prepared]
        try:
            _recover_runs(server, tracker, deployment_ids)
            for deployment in deployments:
                print(f"  {deployment.flow}/{deployment.name}: {deployment.describe_schedules()}")
            print(f"{describe_pages(tracker, server)}\nServing until Ctrl-C.", flush=True)
            _supervise_runner(runner, server, deployment_ids)
        finally:
            # The next start repairs whatever a slow server keeps this from finishing.
            _start_thread(_stop_runner, runner, server, tracker, deployment_ids).join(
                SHUTDOWN_TIMEOUT_SECONDS
            )


def _start_thread(function: Callable[..., None], *arguments: Any) -> threading.Thread:
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def _add_deployment(runner: Runner, deployment: Any) -> UUID:
    try:
        return UUID(str(runner.add_deployment(deployment)))
    except DeploymentApplyError as error:
        cause = describe_error(error)
        raise InputError(f"Prefect refused the deployment {deployment.name}: {cause}") from error


@contextmanager
def _lock_deployments(workspace: Workspace, deployments: list[Deployment]) -> Iterator[None]:
    with ExitStack() as stack:
        for deployment in deployments:
            lock = workspace.lock_deployment(deployment.flow, deployment.name)
            try:
                stack.enter_context(lock.acquire(timeout=5))
            except TimeoutError:
                raise InputError(
                    f"Another `icj serve` is running {deployment.flow}/{deployment.name} in "
                    f"{workspace.root}. Stop it first, or rename this deployment."
                ) from None
        yield


def _recover_runs(server: Server, tracker: Tracker, deployment_ids: Sequence[UUID]) -> None:
    """Repair what an interrupted runner left behind. Call it only while no runner is active."""
    recovery.close_crashed_runs(tracker.workspace)
    with get_client(sync_client=True) as client:
        # On a team's server another host may run the same deployments, and leases expire there.
        if server.directory:
            recovery.reset_deployments(client, deployment_ids)
        recovery.skip_missed_runs(client, deployment_ids, keep_latest=False)
    tracker.reconcile_runs()


def _supervise_runner(runner: Runner, server: Server, deployment_ids: Sequence[UUID]) -> None:
    """Make every request from other threads, so that Ctrl-C never interrupts one."""
    thread = _start_thread(lambda: asyncio.run(runner.start()))
    _start_thread(_limit_backlog, runner, deployment_ids)
    while thread.is_alive():
        time.sleep(POLL_SECONDS)
        server.check_running()
    raise RunError(f"Lost the connection to the Prefect server at {server.url}.")


def _limit_backlog(runner: Runner, deployment_ids: Sequence[UUID]) -> None:
    with get_client(sync_client=True) as client:
        while not runner.stopping:
            # An idle runner may be submitting the very run that would be skipped.
            if runner.started and not runner.has_slots_available():
                with suppress(httpx.HTTPError):
                    recovery.skip_missed_runs(client, deployment_ids, keep_latest=True)
            time.sleep(POLL_SECONDS)


def _stop_runner(
    runner: Runner, server: Server, tracker: Tracker, deployment_ids: Sequence[UUID]
) -> None:
    if runner.started:
        runner.execute_in_background(runner.astop)
    kill_children()
    with suppress(httpx.HTTPError, RunError, TrackingError, ObjectNotFound):
        server.check_running()
        with get_client(sync_client=True) as client:
            for deployment_id in deployment_ids:
                with suppress(ObjectNotFound):
                    client.pause_deployment(deployment_id)
        _recover_runs(server, tracker, deployment_ids)
