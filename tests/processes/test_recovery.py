import shutil
import socket
import socketserver
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from pandas.testing import assert_frame_equal

from icl.training import Job, train

MAIN = "\nfrom flows.cli import main; main()"
KILL_IN_THIRD_WRITE = """
import os, pyarrow.parquet as pq
real, calls = pq.write_table, []
def write(table, stream, **options):
    calls.append(real(table, stream, **options))
    if len(calls) == 3:
        stream.truncate(100)
        os.kill(os.getpid(), 9)
pq.write_table = write
"""
KILL_AFTER_TENTH_SAVE = """
import os, icl.checkpoint, icl.training.trainer
icl.training.trainer.SAVE_SECONDS = 0
real, calls = icl.checkpoint.write_tensors, []
def write(*arguments):
    calls.append(real(*arguments))
    if len(calls) == 10:
        os.kill(os.getpid(), 9)
icl.checkpoint.write_tensors = write
"""


def test_kills_in_a_write_and_in_retraining_lose_only_the_trial_under_way(user, pages, expected):
    user.wait_for_exit(
        user.start("python", "-Pc", KILL_IN_THIRD_WRITE + MAIN, "run", "spec.toml"), -9
    )
    fit_count = len(user.read_fits())
    assert fit_count in (2, 3)
    with user.hold_run(7) as process:
        process.kill()
        process.wait()
    user.run()
    assert_frame_equal(user.read_metrics(), expected)
    assert len(user.read_fits()) == 12 + 2
    parents, _ = pages.read_runs(user.name)
    assert [run["status"] for run in parents] == ["KILLED", "KILLED", "FINISHED"]
    states = [pages.read_flow_run(run)["state_name"] for run in parents]
    assert states == ["Crashed", "Crashed", "Completed"]


def test_killed_training_resumes_and_its_registered_model_serves_a_spec(user, pages, tmp_path):
    job = Job("set", "linear", 2, network={"width": 16}, recipe={"steps": 50})
    arguments = [*job.command().split()[1:], "--set", f"name={user.name}", "--out", "model"]
    user.wait_for_exit(user.start("python", "-Pc", KILL_AFTER_TENTH_SAVE + MAIN, *arguments), -9)
    assert "models:/set-linear-2d/1" in user.wait_for_exit(user.start("icj", *arguments))
    train(job, tmp_path / "uninterrupted")
    weights = [
        (tmp_path / name / "model.safetensors").read_bytes() for name in ("model", "uninterrupted")
    ]
    assert weights[0] == weights[1]

    def read_steps(key):
        run = pages.read_runs(user.name)[0][-1]["run_id"]
        points = pages.call_mlflow("metrics/get-history", "GET", run_id=run, metric_key=key)[
            "metrics"
        ]
        return sorted(int(point["step"]) for point in points)

    assert read_steps("live/set-linear-2d/loss") == list(range(11, 51))
    assert read_steps("set-linear-2d/loss") == list(range(1, 51))
    assert not list((user.root / "mlflow").rglob("*.pkl"))
    user.run(
        "--set", "learners.watched.use=models:/set-linear-2d/1", "--set", "learners.folder=model"
    )
    by_uri, by_path = (list(rows["width"]) for _, rows in user.read_metrics().groupby("learner"))
    assert by_uri == by_path
    (tmp_path / "downloaded").mkdir()
    load = (
        "import mlflow, pandas as pd;"
        # MLflow cannot load a model in place from a path with "%20", as this workspace has.
        "model = mlflow.pyfunc.load_model('models:/set-linear-2d/1', dst_path='downloaded');"
        "print(model.predict(pd.DataFrame({'x': [1., 2, 3, 4], 'y': [1, 2, 3, None]})).shape)"
    )
    settings = {"MLFLOW_TRACKING_URI": pages.mlflow_url, "MLFLOW_DISABLE_TELEMETRY": "true"}
    settings |= pages.mlflow_credentials
    assert "(1, 3)" in user.wait_for_exit(user.start("python", "-Pc", load, **settings))


@pytest.mark.parametrize("options", [[], ["--dask", "2"]], ids=["sequential", "dask"])
def test_ctrl_c_ends_a_stuck_run_and_all_its_processes(isolated_workspace, options):
    with isolated_workspace.hold_run(2, *options) as process:
        isolated_workspace.interrupt(process)
        assert "the same command resumes" in isolated_workspace.wait_for_exit(process, 130)
        isolated_workspace.wait_until(lambda: not isolated_workspace.list_processes())
    statuses = isolated_workspace.query_database("mlflow", "SELECT status FROM runs")
    assert set(statuses) == {"FINISHED", "KILLED"}


@contextmanager
def open_proxy(url):
    """A second address for a server, which goes dead at the end of the block."""
    sockets = []

    def forward_bytes(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as upstream:
                sockets.extend([self.request, upstream])
                threading.Thread(
                    target=forward_bytes, args=[upstream, self.request], daemon=True
                ).start()
                forward_bytes(self.request, upstream)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()
            for end in sockets:
                with suppress(OSError):
                    end.shutdown(socket.SHUT_RDWR)


def test_losing_the_mlflow_server_loses_no_work(user, pages, expected):
    with ExitStack() as connection:
        url = connection.enter_context(open_proxy(pages.mlflow_url))
        with user.hold_run(3, MLFLOW_TRACKING_URI=url, **pages.mlflow_credentials) as process:
            connection.close()
    assert f"Error: MLflow at {url} failed" in user.wait_for_exit(process, 1)
    assert_frame_equal(user.read_metrics(), expected)
    user.run()
    assert len(user.read_fits()) == 12
    assert [run["status"] for run in pages.read_runs(user.name)[0]] == ["KILLED", "FINISHED"]


def test_full_disk_and_new_host_name_lose_no_work(isolated_workspace, shared_workspace, expected):
    """In private namespaces, the workspace is a small tmpfs and the host name can change."""
    if not shutil.which("unshare") or subprocess.run(["unshare", "-rmu", "true"]).returncode:
        pytest.skip("This system gives no private mounts.")
    script = """
        mount -t tmpfs -o size=100m none "$ICJ_HOME" && cp -a "$1/." "$ICJ_HOME" || exit 9
        echo 5 > hold; touch fits
        "$0" run spec.toml & run=$!
        until [ "$(wc -l < fits)" = 6 ]; do sleep 0.2; done
        cat /dev/zero > "$ICJ_HOME/filler"; rm hold
        wait $run; echo "exit status $?"
        rm "$ICJ_HOME/filler"; echo 8 > hold
        "$0" run spec.toml --out out & run=$!
        until [ "$(wc -l < fits)" = 9 ]; do sleep 0.2; done
        hostname renamed || exit 9
        sleep 2.5; rm hold  # The server checks its leases every second.
        wait $run
    """
    icj = Path(sys.executable).with_name("icj")
    process = isolated_workspace.start(
        shutil.which("unshare"), "-rmu", "sh", "-c", script, icj, shared_workspace.template
    )
    output = isolated_workspace.wait_for_exit(process)
    assert "Error: The disk is full" in output and "exit status 1" in output
    assert_frame_equal(isolated_workspace.read_metrics(), expected)
    assert len(isolated_workspace.read_fits()) == 12 + 1
