"""Interrupt `icj serve` at random moments under a short schedule, and check that it recovers.

Run it with: python benchmarks/serve_soak.py [INTERRUPTIONS] [SEED]

After each interruption the command is started again. It must start a run within a minute, with no
backlog, no stale run left active in Prefect or MLflow, and every finished result intact.
"""

import json
import os
import random
import signal
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing, suppress
from datetime import UTC, datetime
from pathlib import Path

import psutil

from tasks.files import content_digest

INTERVAL_SECONDS = 5
RESUME_TIMEOUT_SECONDS = 60
SPEC = {
    "datasets": {"table": {"source": "diabetes", "trials": 30}},
    "learners": {"ridge": "ridge"},
}
DEPLOYMENT = {
    "name": "soak",
    "entrypoint": "flows.deployed.compare",
    "parameters": {"spec": SPEC, "options": {"fresh": True}},
    "schedules": [{"interval": INTERVAL_SECONDS}],
    "concurrency_limit": 1,
}
INTERRUPTIONS = {
    "Ctrl-C": lambda process: os.killpg(process.pid, signal.SIGINT),
    "SIGTERM": lambda process: process.terminate(),
    "kill -9": lambda process: process.kill(),
    "kill -9 of all": lambda process: kill_tree(process),
}


def kill_tree(process: subprocess.Popen) -> None:
    """Kill the command, its flow run and the Prefect server together."""
    for member in [process, *psutil.Process(process.pid).children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            member.kill()


def count_rows(root: Path, package: str, table: str, condition: str) -> int:
    uri = f"{(root / package / f'{package}.db').as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, uri=True, timeout=60)) as connection:
        return connection.execute(f"SELECT COUNT(*) FROM {table} WHERE {condition}").fetchone()[0]


def digest_results(root: Path) -> dict[Path, str]:
    """Return the digest of each stored step, and of the metrics of each finished run."""
    paths = [path for path in root.glob("store/*/*/*.parquet") if not path.parent.suffix]
    for record in root.glob("runs/*/run.json"):
        if json.loads(record.read_bytes())["status"] in ("passed", "regressed"):
            paths.append(record.parent / "output" / "metrics.parquet")
    return {path: content_digest(path) for path in paths if not path.name.startswith(".")}


def start_server(directory: Path) -> subprocess.Popen:
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("PREFECT", "MLFLOW"))}
    with (directory / "serve.log").open("a") as log:
        return subprocess.Popen(
            [Path(sys.executable).with_name("icj"), "serve", "deployments.yaml"],
            cwd=directory,
            env=inherited | {"ICJ_HOME": str(directory / "workspace")},
            stdout=log,
            stderr=log,
            start_new_session=True,
        )


def check_recovery(root: Path, process: subprocess.Popen) -> tuple[float, list[str]]:
    """Wait until `process` runs a flow. Returns the seconds that took, and the violations."""
    start = time.time()
    since = f"'{datetime.fromtimestamp(start, UTC):%Y-%m-%d %H:%M:%S.%f}'"
    while process.poll() is None and time.time() - start < 5 * RESUME_TIMEOUT_SECONDS:
        with suppress(sqlite3.OperationalError):  # The first start creates the tables.
            if count_rows(root, "prefect", "flow_run", f"run_count AND start_time > {since}"):
                break
        time.sleep(0.2)
    else:
        return time.time() - start, ["no run started"]
    seconds = time.time() - start
    is_stale = f"state_type NOT IN ('COMPLETED', 'CRASHED', 'CANCELLED') AND created < {since}"
    is_overdue = f"expected_start_time < {since}"
    is_running = f"status = 'RUNNING' AND start_time < {1000 * start}"
    violations = {
        "slow start": seconds > RESUME_TIMEOUT_SECONDS,
        "backlog or stale flow run": count_rows(
            root, "prefect", "flow_run", f"{is_stale} AND {is_overdue}"
        ),
        "MLflow run left RUNNING": count_rows(root, "mlflow", "runs", is_running),
    }
    return seconds, [name for name, is_violated in violations.items() if is_violated]


def run_soak(directory: Path, interruption_count: int, seed: int) -> bool:
    (directory / "deployments.yaml").write_text(json.dumps({"deployments": [DEPLOYMENT]}))
    root, rng, results = directory / "workspace", random.Random(seed), {}
    durations, failure_count = [], 0
    process = start_server(directory)
    try:
        check_recovery(root, process)
        if process.poll() is not None:
            sys.exit((directory / "serve.log").read_text())
        for index in range(interruption_count):
            name, delay = list(INTERRUPTIONS)[index % len(INTERRUPTIONS)], rng.uniform(0, 15)
            if during_startup := rng.random() < 0.2:
                process.terminate()
                process.wait(RESUME_TIMEOUT_SECONDS)
                process = start_server(directory)
            time.sleep(delay)
            INTERRUPTIONS[name](process)
            process.wait(RESUME_TIMEOUT_SECONDS)
            results = digest_results(root) | results
            process = start_server(directory)
            seconds, violations = check_recovery(root, process)
            if not results.items() <= digest_results(root).items():
                violations.append("finished work lost")
            durations.append(seconds)
            failure_count += bool(violations)
            moment = f"{delay:4.1f} s after {'launch' if during_startup else 'a run began'}"
            print(
                f"{name:<15} {moment:<26} resumed in {seconds:4.1f} s",
                *violations,
                sep="  ",
                flush=True,
            )
    finally:
        process.terminate()
        process.wait()
    completed = count_rows(root, "prefect", "flow_run", "state_type = 'COMPLETED'")
    print(
        f"{failure_count} of {interruption_count} recoveries failed; the slowest took "
        f"{max(durations):.1f} s. {completed} runs completed; {len(results)} result files checked."
    )
    if failure_count:
        print((directory / "serve.log").read_text()[-5000:])
    return not failure_count


if __name__ == "__main__":
    arguments = [int(argument) for argument in sys.argv[1:]]
    with tempfile.TemporaryDirectory() as temporary:
        is_success = run_soak(Path(temporary), *arguments, *[20, 0][len(arguments) :])
    sys.exit(0 if is_success else 1)
