"""Repairing Prefect's state after a process was killed, or while no process runs deployments."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from uuid import UUID

from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import GlobalConcurrencyLimitUpdate
from prefect.client.schemas.filters import FlowRunFilter
from prefect.client.schemas.objects import FlowRun
from prefect.client.schemas.sorting import FlowRunSort
from prefect.exceptions import ObjectNotFound
from prefect.states import Cancelled, Crashed, Scheduled

from tasks.workspace.directory import Workspace
from tasks.workspace.processes import is_process_running
from tasks.workspace.runs import read_run_records

PAGE_SIZE = 200
ACTIVE_STATES = ("PENDING", "RUNNING", "CANCELLING")
WAITING_STATE_NAME = "Needs icj serve"


def _read_flow_runs(client: Any, states: Sequence[str], **conditions: Any) -> Iterator[FlowRun]:
    """Yield the flow runs in `states` that match Prefect's filter `conditions`, latest first."""
    selection = FlowRunFilter.model_validate({"state": {"type": {"any_": states}}, **conditions})
    sort, offset = FlowRunSort.EXPECTED_START_TIME_DESC, 0
    while page := client.read_flow_runs(
        flow_run_filter=selection, sort=sort, limit=PAGE_SIZE, offset=offset
    ):
        yield from page
        offset += len(page)


def _read_due_runs(client: Any, **conditions: Any) -> list[FlowRun]:
    due = {"before_": datetime.now(UTC)}
    return list(_read_flow_runs(client, ["SCHEDULED"], expected_start_time=due, **conditions))


def close_crashed_runs(workspace: Workspace) -> None:
    """Mark as Crashed the flow run of each run record whose process has died."""
    for record in read_run_records(workspace):
        if record.status == "unfinished" and is_process_running(record.process) is False:
            with get_client(sync_client=True) as client, suppress(ObjectNotFound):
                state = client.read_flow_run(UUID(record.flow_run)).state
                if state and not state.is_final():
                    crashed: Any = Crashed(message="Its process was killed.")
                    client.set_flow_run_state(record.flow_run, crashed, force=True)
            record.mark("stopped")


def reset_deployments(client: Any, deployment_ids: Sequence[UUID]) -> None:
    """End the active runs of deployments that no process is running, and free their slots."""
    selection = {"any_": deployment_ids}
    for run in list(_read_flow_runs(client, ACTIVE_STATES, deployment_id=selection)):
        state: Any = Crashed(message="`icj serve` was stopped during this run.")
        client.set_flow_run_state(run.id, state, force=True)
    for deployment_id in deployment_ids:
        # Slots are stored in the database, but the leases that release them die with the server.
        limit = client.read_deployment(deployment_id).global_concurrency_limit
        if limit and limit.active_slots:
            update = GlobalConcurrencyLimitUpdate(active_slots=0)
            client.update_global_concurrency_limit(limit.name, update)


def skip_missed_runs(client: Any, deployment_ids: Sequence[UUID], *, keep_latest: bool) -> None:
    """Cancel overdue runs that a schedule created. Runs that a user requested stay queued."""
    seen: set[tuple[UUID | None, str | None]] = set()
    for run in _read_due_runs(client, deployment_id={"any_": deployment_ids}):
        if run.auto_scheduled:
            schedule = (run.deployment_id, str(run.created_by and run.created_by.id))
            if schedule in seen or not keep_latest:
                state: Any = Cancelled(name="Skipped", message="A later run replaces it.")
                with suppress(ObjectNotFound):
                    client.set_flow_run_state(run.id, state)
            seen.add(schedule)


def label_waiting_runs(workspace: Workspace) -> list[str]:
    """Label the due runs that neither `icj serve` nor a worker will start. Returns their names."""
    names = []
    with get_client(sync_client=True) as client:
        for run in _read_due_runs(client):
            if run.work_pool_name or not run.deployment_id or run.state_name == WAITING_STATE_NAME:
                continue
            deployment = client.read_deployment(run.deployment_id)
            flow_name = client.read_flow(deployment.flow_id).name
            with (
                suppress(TimeoutError),
                workspace.lock_deployment(flow_name, deployment.name).acquire(timeout=0),
            ):
                message = "`icj ui` only shows runs. Start `icj serve` to run this one."
                state: Any = Scheduled(
                    name=WAITING_STATE_NAME, message=message, scheduled_time=run.expected_start_time
                )
                client.set_flow_run_state(run.id, state)
                names.append(run.name)
    return names
