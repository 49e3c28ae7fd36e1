"""Running a flow from the command line: check everything, then start the servers and go."""

import os
import shlex
import shutil
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING

from flows.options import Options
from flows.preparation import prepare_spec
from flows.session import open_session
from tasks.engine.spec import Spec
from tasks.report.history import compute_spec_digest
from tasks.tracking.tracker import Tracker
from tasks.workspace.directory import Workspace
from tasks.workspace.runs import read_run_records

if TYPE_CHECKING:
    from flows.runner import Outcome

STOPPED = "Stopped. Finished steps are stored: the same command resumes."


def launch(spec: Spec, options: Options) -> Outcome:
    # The steps print their own progress, and the command prints errors. Prefect keeps its logs.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    with ExitStack() as stack:
        # A spec that has run before will almost surely pass its check, so the server starts
        # during it. Any other starts nothing until it is known to be valid.
        server = (
            stack.enter_context(open_session(STOPPED)) if _has_run_before(spec, options) else None
        )
        spec, digest = prepare_spec(spec, options)
        server = server or stack.enter_context(open_session(STOPPED))
        print(f"Running {spec.name} in {Workspace.current().root}", file=sys.stderr)
        # While the server starts on another core, import the clients and create MLflow's tables.
        # A lazy import would run only at its first use, after `server.wait_until_ready()`.
        Tracker.current().reconcile_runs()
        from flows.runner import run_now

        server.wait_until_ready()
        outcome = run_now(spec, digest, options)
    for name, uri in outcome.models.items():
        print(f"Model {name}: {uri}")
    home = f"ICJ_HOME={shlex.quote(os.environ['ICJ_HOME'])} " if os.environ.get("ICJ_HOME") else ""
    program = "icj" if shutil.which("icj") else shlex.quote(sys.argv[0])
    print(f"To open MLflow and Prefect: {home}{program} ui")
    return outcome


def _has_run_before(spec: Spec, options: Options) -> bool:
    digest = compute_spec_digest(spec.model_dump(mode="json"), options.fresh)
    return any(record.spec == digest for record in read_run_records(Workspace.current()))
