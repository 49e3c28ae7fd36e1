"""Running steps as Prefect tasks, one after another or on Dask."""

import logging
import sys
import time
from dataclasses import dataclass, field
from typing import Any

from prefect import Task
from prefect.cache_policies import NO_CACHE
from prefect.client.orchestration import get_client
from prefect.client.schemas.objects import State
from prefect.exceptions import FailedRun
from prefect.states import Completed

from conformal.errors import InputError
from tasks.engine.cluster import Cluster
from tasks.engine.steps import Call, RunContext, StepFuture
from tasks.engine.store import Entry
from tasks.errors import RunError


def _drop_traceback(record: logging.LogRecord) -> bool:
    error = record.exc_info[1] if record.exc_info else None
    if isinstance(error, InputError | RunError | FailedRun):
        record.msg, record.args, record.exc_info = str(error), (), None
    return True


def shorten_error_logs() -> None:
    """Make Prefect log an expected error as its message alone, with no traceback."""
    for name in ("prefect.task_runs", "prefect.flow_runs"):
        logging.getLogger(name).addFilter(_drop_traceback)


def _execute(call: Call, upstream: list[Entry]) -> State[Entry]:
    shorten_error_logs()
    entry = call.execute(upstream)
    return Completed(name="Cached" if entry.cached else "Completed", data=entry)


@dataclass
class PrefectDispatcher:
    context: RunContext
    cluster: Cluster | None = None
    refs: list[StepFuture] = field(default_factory=list)
    digests: dict[str, str] = field(default_factory=dict)

    def submit(self, call: Call, upstream: list[StepFuture]) -> StepFuture:
        for ref in [] if self.cluster else upstream:
            if ref.get_failure():
                return ref  # Prefect would leave a task with a failed input Pending.
        task: Any = Task(
            _execute,
            name=call.step.name,
            task_run_name=call.label.replace("{", "{{").replace("}", "}}"),
            # The store does the caching: Prefect's own misses damaged files and edited helpers.
            cache_policy=NO_CACHE,
            persist_result=False,
        )
        # Passing the upstream states or futures is what draws the edges of Prefect's graph.
        parameters = {"call": call, "upstream": [ref.handle for ref in upstream]}
        if self.cluster:
            handle = self.cluster.submit(task, parameters, gpu=call.step.gpu)
        else:
            handle = task(**parameters, return_state=True)

        def resolve() -> Entry:
            for ref in upstream:
                ref.wait()  # Raises the failure that kept this step from starting.
            entry: Entry = handle.result()
            outcome = "cached" if entry.cached else f"{entry.seconds:.1f} s"
            print(f"  {call.label}: {outcome}", file=sys.stderr)
            return entry

        ref = StepFuture(resolve, handle)
        self.refs.append(ref)
        if not self.cluster and (failure := ref.get_failure()):
            print(f"  {call.label}: FAILED. {failure}", file=sys.stderr)
        return ref

    def await_records(self, flow_run: Any, timeout: float = 20) -> None:
        """Task runs reach the server as events, some time after they end."""
        deadline = time.monotonic() + timeout
        count = sum(not ref.get_failure() for ref in self.refs)
        with get_client(sync_client=True) as client:
            while time.monotonic() < deadline:
                done = {"state": {"type": {"any_": ["COMPLETED"]}}}
                query = {"flow_runs": {"id": {"any_": [str(flow_run)]}}, "task_runs": done}
                if client.request("POST", "/task_runs/count", json=query).json() >= count:
                    return
                time.sleep(0.1)
