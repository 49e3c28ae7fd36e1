"""Real `icj` processes on loopback, run from a directory that has a tasks.py of its own."""

import json
import os
import re
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from uuid import uuid4

import httpx
import pandas as pd
import psutil
import pytest

from flows.experiments import compare
from flows.registry import load_spec
from tasks.workspace.prefect_server import NO_TELEMETRY

BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 240
# pytest's filters do not reach subprocesses. These match warnings attributed to the project's code.
WARNING_FILTERS = ",".join(
    rf"error::{category}:/(conformal|icl|tasks|flows)\..*/"
    for category in ("DeprecationWarning", "PendingDeprecationWarning", "FutureWarning")
)
SPEC = """
name = "{name}"
[datasets.table]
source = "own:table"
trials = 12
rows = 30
[learners.watched]
use = "own:RecordingLearner"
"""


def wait_until(condition, process=None):
    """Wait for a truthy value. The time-out is only there to end a test that has failed."""
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not (value := condition()):
        assert process is None or process.poll() is None, process.output()
        assert time.monotonic() < deadline, process and process.output()
        time.sleep(0.2)
    return value


class User:
    """Someone with a directory, a spec and a workspace."""

    wait_until = staticmethod(wait_until)

    def __init__(self, directory, root):
        self.directory, self.root = directory, root
        self.name = f"case-{uuid4().hex[:8]}"
        self.environment = {"ICJ_HOME": str(root), "ICJ_TEST": self.name}
        self.environment["PYTHONWARNINGS"] = WARNING_FILTERS
        # A comment would not change the key, and each user must have results of its own.
        own = (Path(__file__).parent / "own.py").read_text()
        (directory / "own.py").write_text(f"{own}\nUSER = {self.name!r}\n")
        (directory / "tasks.py").write_text("raise SystemExit('the wrong tasks.py was imported')")
        (directory / "spec.toml").write_text(SPEC.format(name=self.name))

    def start(self, *command, cwd=None, **environment):
        log = self.directory / f"{uuid4().hex}.log"
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("MLFLOW")}
        with log.open("w") as output:
            process = subprocess.Popen(
                [BIN / command[0], *map(str, command[1:])],
                cwd=cwd or self.directory,
                env=inherited | self.environment | environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        process.output = log.read_text
        return process

    def wait_for_exit(self, process, code=0):
        assert process.wait(TIMEOUT_SECONDS) == code, process.output()
        assert "Traceback" not in process.output(), process.output()
        assert "nanobind: leaked" not in process.output(), process.output()
        return process.output()

    def run(self, *arguments, code=0, **environment):
        return self.wait_for_exit(self.start_run(*arguments, **environment), code)

    def start_run(self, *arguments, **environment):
        return self.start("icj", "run", "spec.toml", "--out", "out", *arguments, **environment)

    @contextmanager
    def hold_run(self, after, *arguments, waiting=1, **environment):
        """A run that has finished `after` fits and is stuck in the next ones."""
        (self.directory / "hold").write_text(str(after))
        process = self.start_run(*arguments, **environment)
        wait_until(lambda: len(self.read_fits()) >= after + waiting, process)
        yield process
        (self.directory / "hold").unlink()

    def interrupt(self, process):
        """Ctrl-C reaches the terminal's whole process group."""
        os.killpg(process.pid, signal.SIGINT)
        process.wait(TIMEOUT_SECONDS)

    def serve(self, path):
        return Pages(self, self.start("icj", "serve", path, PREFECT_RUNNER_POLL_FREQUENCY="1"))

    def query_database(self, package, statement):
        path = self.root / package / f"{package}.db"
        with closing(sqlite3.connect(path, timeout=60)) as connection, connection:
            return [value for (value,) in connection.execute(statement)]

    def read_fits(self):
        path = self.directory / "fits"
        return list(map(json.loads, path.read_text().splitlines())) if path.exists() else []

    def read_metrics(self, out="out"):
        return drop_timings(pd.read_parquet(self.directory / out / "metrics.parquet"))

    def list_processes(self):
        """All that this user's commands started and that still lives, orphans included."""
        result = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("ICJ_TEST") == self.name:
                    result.append(process)
        return result

    def list_listening_addresses(self):
        connections = [
            c for process in self.list_processes() for c in process.net_connections("inet")
        ]
        assert {c.raddr.ip for c in connections if c.raddr} <= {"127.0.0.1"}
        return [c.laddr.ip for c in connections if c.status == psutil.CONN_LISTEN]

    def kill_processes(self):
        for process in self.list_processes():
            with suppress(psutil.Error):
                process.kill()


def drop_timings(metrics):
    return metrics.drop(columns=["seconds", "cached"])


class Pages:
    """A running `icj ui` or `icj serve`, through whose HTTP APIs the tests see the runs."""

    def __init__(self, owner, process):
        self.owner, self.process = owner, process
        pattern = r"MLflow: +(\S+)/#/experiments/.+\nPrefect: (\S+) +\(password (\S+)\)"
        match = wait_until(lambda: re.search(pattern, process.output()), process)
        self.mlflow_url, self.prefect_url, self.secret = match.groups()
        self.auth = tuple(self.secret.split(":"))

    @property
    def mlflow_credentials(self):
        return {"MLFLOW_TRACKING_USERNAME": self.auth[0], "MLFLOW_TRACKING_PASSWORD": self.auth[1]}

    @property
    def client_settings(self):
        """For Prefect's own commands."""
        return NO_TELEMETRY | {
            "PREFECT_API_URL": f"{self.prefect_url}/api",
            "PREFECT_API_AUTH_STRING": self.secret,
            "PREFECT_HOME": str(self.owner.directory / "prefect"),
        }

    def call_prefect(self, path, method="POST", **body):
        url, auth = f"{self.prefect_url}/api/{path}", self.auth

        def send_request():
            reply = httpx.request(method, url, json=body, auth=auth, timeout=60, trust_env=False)
            # Prefect answers 503 while SQLite is locked, and expects its clients to retry.
            return None if reply.status_code == httpx.codes.SERVICE_UNAVAILABLE else reply

        reply = wait_until(send_request, self.process).raise_for_status()
        return reply.json() if reply.content else None

    def call_mlflow(self, path, method="POST", **values):
        options = {"json": values} if method == "POST" else {"params": values}
        url = f"{self.mlflow_url}/api/2.0/mlflow/{path}"
        reply = httpx.request(method, url, **options, auth=self.auth, timeout=60, trust_env=False)
        return reply.json()

    def read_runs(self, name):
        """The parent runs and the child runs of an experiment, oldest first."""
        result = self.call_mlflow("experiments/get-by-name", "GET", experiment_name=name)
        ids = [result["experiment"]["experiment_id"]] if "experiment" in result else []
        listed = self.call_mlflow("runs/search", experiment_ids=ids, order_by=["start_time ASC"])
        runs = [
            run["info"]
            | {
                kind: {item["key"]: item["value"] for item in run["data"].get(kind, [])}
                for kind in ("tags", "params", "metrics")
            }
            for run in listed.get("runs", [])
        ]
        children = [run for run in runs if "mlflow.parentRunId" in run["tags"]]
        return [run for run in runs if run not in children], children

    def read_flow_run(self, run):
        return self.call_prefect(f"flow_runs/{run['tags']['icj.flow_run']}", "GET")

    def list_for_flow_run(self, kind, run):
        flow_runs = {"id": {"any_": [run["tags"]["icj.flow_run"]]}}
        return self.call_prefect(f"{kind}/filter", flow_runs=flow_runs)


def pytest_collection_modifyitems(items):
    for item in items:
        if Path(__file__).parent in item.path.parents:
            item.add_marker(pytest.mark.processes)


@pytest.fixture(scope="session")
def shared_workspace(tmp_path_factory):
    """A user whose first two runs started together, on a new workspace."""
    user = User(
        tmp_path_factory.mktemp("shared_workspace"),
        tmp_path_factory.mktemp("new") / "work %20 space?",
    )
    try:
        for process in [user.start_run(), user.start_run("--out", "twin")]:
            user.wait_for_exit(process)
        user.remaining_processes = user.list_processes()
        # A copy with both databases and no server, from which isolated workspaces start quickly.
        user.template = shutil.copytree(user.root, user.root.with_name("template"))
        yield user
    finally:
        user.kill_processes()


@pytest.fixture(scope="session")
def pages(shared_workspace):
    pages = Pages(shared_workspace, shared_workspace.start("icj", "ui", "--no-browser"))
    yield pages
    shared_workspace.interrupt(pages.process)


@pytest.fixture
def user(pages, tmp_path):
    """A user of the shared workspace, whose servers are up."""
    user = User(tmp_path, pages.owner.root)
    yield user
    user.kill_processes()


@pytest.fixture
def isolated_workspace(shared_workspace, tmp_path):
    """A user whose commands must start and stop the servers themselves."""
    user = User(tmp_path, shutil.copytree(shared_workspace.template, tmp_path / "workspace"))
    yield user
    user.kill_processes()


@pytest.fixture(scope="session")
def expected(shared_workspace):
    """The metrics of the spec, from plain function calls with no server."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        ridge = ["learners.watched.use=ridge"]
        return drop_timings(
            compare.run(load_spec(str(shared_workspace.directory / "spec.toml"), ridge)).metrics
        )
