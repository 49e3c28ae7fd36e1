import json
import os
import signal

import joblib
from pandas.testing import assert_frame_equal


def test_two_workers_give_the_sequential_metrics_though_both_are_killed(user, pages, expected):
    with user.hold_run(
        3, "--set", "learners.watched.chunk=6", waiting=2, ICJ_DASK="2", OMP_NUM_THREADS="999"
    ) as process:
        workers = {fit["pid"] for fit in user.read_fits()}
        assert len(workers) == 2 and process.pid not in workers
        assert set(user.list_listening_addresses()) == {"127.0.0.1"}
        for worker in workers:
            os.kill(worker, signal.SIGKILL)
    user.wait_for_exit(process)
    assert_frame_equal(user.read_metrics(), expected)
    assert len(user.read_fits()) == 12 + 2
    assert {fit["threads"] for fit in user.read_fits()} == {str(max(1, joblib.cpu_count() // 2))}
    (parent,), _ = pages.read_runs(user.name)
    assert [task["state_type"] for task in pages.list_for_flow_run("task_runs", parent)] == [
        "COMPLETED"
    ] * 3
    user.wait_until(lambda: not user.list_processes())


def test_on_a_scheduler_training_goes_to_the_gpu_worker(user, pages, tmp_path):
    elsewhere = tmp_path / "elsewhere"
    elsewhere.mkdir()
    shared = ["--scheduler-file", tmp_path / "scheduler.json", "--host", "127.0.0.1"]
    shared += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    # The workers know nothing of the workspace or the user's directory but what a run tells them.
    isolation = {"cwd": elsewhere, "ICJ_HOME": str(elsewhere / "unused"), "DO_NOT_TRACK": "1"}
    isolation["PREFECT_HOME"] = str(elsewhere / "prefect")
    scheduler = user.start("dask", "scheduler", "--port", "0", *shared, **isolation)
    workers = [
        user.start("dask", "worker", "--nthreads=1", "--no-nanny", *shared, *extra, **isolation)
        for extra in ([], ["--resources", "GPU=1"])
    ]
    user.wait_until(lambda: scheduler.output().count("Starting worker compute") == 2, scheduler)
    address = json.loads((tmp_path / "scheduler.json").read_text())["address"]
    models = [f"--set=models.m{i}={{seed={i}, network.width=8, recipe.steps=2}}" for i in range(3)]
    user.run("--dask", address, *models)
    assert [worker.output().count("train_model") > 0 for worker in workers] == [False, True]
    assert {fit["pid"] for fit in user.read_fits()} <= {worker.pid for worker in workers}
    assert not (elsewhere / "unused").exists()
    # A worker that holds `own` cannot run an edited one, nor another directory's.
    holder = user.read_fits()[0]["pid"]
    next(worker for worker in workers if worker.pid != holder).kill()
    user.wait_until(lambda: "Remove worker" in scheduler.output(), scheduler)
    own = (user.directory / "own.py").read_text()
    other = tmp_path / "other"
    other.mkdir()
    (other / "own.py").write_text(own)
    command = ["icj", "run", user.directory / "spec.toml", "--dask", address]
    assert "Restart the workers" in user.wait_for_exit(user.start(*command, cwd=other), code=1)
    (user.directory / "own.py").write_text(own.replace("1e6", "1e5"))
    assert "Restart the workers" in user.run("--dask", address, code=1)
