"""`mlflow models serve` on loopback answers with the library's numbers."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx
import numpy as np
import pandas as pd
import pytest

from conformal import ConformalRegressor
from tasks.tracking.serving import register_model
from tasks.tracking.tracker import Tracker

BIN = Path(sys.executable).parent
TIMEOUT_SECONDS = 120


@pytest.fixture
def start_server(tmp_path):
    """A function from a model's URI to the URL of its running server."""
    processes = []

    def start(uri):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = listener.getsockname()[1]
        options = ["-m", uri, "--env-manager", "local", "-h", "127.0.0.1", "-p", str(port)]
        environment = os.environ | {
            "MLFLOW_TRACKING_URI": Tracker.current().uri,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
        }
        command = [BIN / "mlflow", "models", "serve", *options]
        process = subprocess.Popen(command, cwd=tmp_path, env=environment, start_new_session=True)
        processes.append(process)
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + TIMEOUT_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                httpx.get(f"{url}/ping", trust_env=False).raise_for_status()
                return url
            time.sleep(0.2)
        pytest.fail("The server did not start.")

    yield start
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_a_registered_model_serves_intervals_as_valid_json(start_server, tmp_path):
    generator = np.random.default_rng(0)
    X = pd.DataFrame({"area": generator.uniform(30, 200, 50), "zone": ["01", "02"] * 25})
    model = ConformalRegressor().fit(X, X["area"] + generator.normal(size=50))
    model.save_model(tmp_path / "saved")
    url = start_server(register_model(tmp_path / "saved", "houses")) + "/invocations"

    def send_request(**options):
        return httpx.post(url, trust_env=False, timeout=TIMEOUT_SECONDS, **options)

    def read_predictions(response):
        return json.loads(response.raise_for_status().text, parse_constant=pytest.fail)

    def compute_expected(alpha):
        intervals = model.predict_interval(X[:3], alpha).to_frame()
        return {"predictions": intervals.assign(prediction=model.predict(X[:3])).to_dict("records")}

    body = {"dataframe_records": X[:3].to_dict("records")}
    response = send_request(json=body | {"params": {"alpha": 0.2}})
    assert read_predictions(response) == compute_expected(0.2)

    csv = X[:3].to_csv(index=False)
    response = send_request(content=csv, headers={"Content-Type": "text/csv"})
    expected = [pytest.approx(row) for row in compute_expected(0.1)["predictions"]]
    assert read_predictions(response)["predictions"] == expected

    response = send_request(json=body | {"params": {"alpha": 0.001}})
    endpoints = [(row["lower"], row["upper"]) for row in read_predictions(response)["predictions"]]
    assert endpoints == [(None, None)] * 3

    response = send_request(json=body | {"params": {"alpha": 2.0}})
    assert response.status_code == httpx.codes.BAD_REQUEST
    assert "alpha must" in response.text
