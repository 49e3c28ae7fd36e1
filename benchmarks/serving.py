"""Milliseconds for one query to a 100-row model, against MAPIE's jackknife+ with a forest.

python benchmarks/serving.py

Ours is timed in this process, and over HTTP from `mlflow models serve` on loopback. MAPIE is timed
in this process only. The exit status is 1 if a served model is under 10 times faster.
"""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import click
import httpx
import numpy as np
import pandas as pd
from mapie.regression import CrossConformalRegressor
from sklearn.ensemble import RandomForestRegressor
from sklearn.linear_model import Ridge
from sklearn.model_selection import LeaveOneOut
from threadpoolctl import threadpool_limits

from conformal import ConformalRegressor
from icl import InContextRegressor
from tasks.tracking.pyfunc import export_model

ROW_COUNT, COLUMN_COUNT = 100, 10
TARGET = 10
START_TIMEOUT_SECONDS = 120


def measure_milliseconds(function: Callable[[], Any], repeat_count: int) -> float:
    """The median wall time, after one call that is not timed."""
    function()
    seconds = []
    for _ in range(repeat_count):
        start = time.perf_counter()
        function()
        seconds.append(time.perf_counter() - start)
    return 1000 * float(np.median(seconds))


@contextmanager
def serve_model(model: ConformalRegressor) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    with tempfile.TemporaryDirectory() as temporary:
        model.save_model(temporary)
        directory = export_model(Path(temporary), Path(temporary, "mlflow"))
        options = ["-m", str(directory), "--env-manager", "local", "-h", "127.0.0.1", "-p", port]
        command = [sys.executable, "-m", "mlflow", "models", "serve", *map(str, options)]
        search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        process = subprocess.Popen(
            command,
            cwd=temporary,
            env=os.environ | {"OMP_NUM_THREADS": "1", "PATH": search_path},
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        try:
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client:
                wait_until_ready(client, process)
                yield client
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def wait_until_ready(client: httpx.Client, process: subprocess.Popen[bytes]) -> None:
    deadline = time.monotonic() + START_TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            client.get("/ping").raise_for_status()
            return
        time.sleep(0.2)
    raise click.ClickException("`mlflow models serve` did not start.")


def send_query(client: httpx.Client, query: pd.DataFrame) -> Any:
    body = {"dataframe_records": query.to_dict("records")}
    return client.post("/invocations", json=body).raise_for_status().json()


@click.command(help=__doc__)
def main() -> None:
    generator = np.random.default_rng(0)
    table = pd.DataFrame(generator.normal(size=(ROW_COUNT + 1, COLUMN_COUNT))).add_prefix("x")
    X, query = table[:ROW_COUNT], table[ROW_COUNT:]
    y = X["x0"] + np.sin(2 * X["x1"]) + generator.normal(0, 0.3, ROW_COUNT)
    records = []
    with threadpool_limits(1):
        forest = RandomForestRegressor(random_state=0)
        peer = CrossConformalRegressor(forest, method="plus", cv=LeaveOneOut())
        peer.fit_conformalize(X, y)
        for name, learner in {"ridge": Ridge(), "tabular": InContextRegressor()}.items():
            model = ConformalRegressor(learner, random_state=0).fit(X, y)
            with serve_model(model) as client:
                served = measure_milliseconds(partial(send_query, client, query), 50)
            library = measure_milliseconds(partial(model.predict_interval, query), 50)
            mapie = measure_milliseconds(partial(peer.predict_interval, query), 3)
            record = {"learner": name, "library_ms": library, "served_ms": served}
            records.append(record | {"mapie_ms": mapie, "speedup": mapie / served})
    results = pd.DataFrame(records).assign(target=TARGET)
    click.echo(results.to_string(index=False, float_format="{:.4g}".format))
    sys.exit(bool((results["speedup"] < TARGET).any()))


if __name__ == "__main__":
    main()
