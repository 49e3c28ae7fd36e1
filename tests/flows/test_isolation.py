"""The worker process of a plug-in: what it reads, what it leaves running, and how it resumes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import psutil
import pytest

from tasks.engine import isolation
from tasks.engine.steps import cache_partial_result, call_contender, step
from tasks.errors import ContenderError

LIMIT = isolation.TimeLimit(60, "test", int)


@pytest.fixture(autouse=True)
def _stop_worker():
    yield
    isolation.stop_worker()


@step
def read_settings(name):
    def read_setting(index):
        return int(Path(name).read_text().split()[index])

    def compute(index):
        return pd.DataFrame({"value": [call_contender(lambda: read_setting(index), LIMIT)]})

    return pd.concat([cache_partial_result(str(i), lambda i=i: compute(i)) for i in range(2)])


def test_partial_results_are_discarded_when_a_file_that_they_read_changes(tmp_path):
    path = tmp_path / "settings.txt"
    path.write_text("1 typo")
    assert "ValueError" in read_settings(str(path)).get_failure()
    path.write_text("2 3")
    assert read_settings(str(path)).read()["value"].tolist() == [2, 3]


def test_a_worker_keeps_recording_after_it_grows_and_leaves_no_child_after_a_crash(
    tmp_path, monkeypatch
):
    def call(function):
        return isolation.call_isolated(function, LIMIT, tmp_path)

    def allocate():
        sys.allocation = b"x" * 320_000_000
        time.sleep(1.1)  # loky measures the memory at most once a second.

    def import_by_name():
        sys.path.append(str(Path.cwd()))
        return __import__("computed_name").VALUE + int(Path("data.txt").read_text())

    # The user's directory lies within an excluded one, here the workspace.
    monkeypatch.setenv("ICJ_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    files = {tmp_path / "computed_name.py": "VALUE = 1", tmp_path / "data.txt": "2"}
    for path, text in files.items():
        path.write_text(text)
    worker_id, _ = call(os.getpid)
    call(allocate)
    assert call(os.getpid)[0] == worker_id
    value, paths = call(import_by_name)
    assert value == 3 and set(files) <= paths
    child = psutil.Process(call(lambda: subprocess.Popen(["sleep", "60"]).pid)[0])
    with pytest.raises(ContenderError, match="crashed"):
        call(lambda: os._exit(1))
    assert not psutil.wait_procs([child], 2)[1] or child.status() == psutil.STATUS_ZOMBIE


def test_after_a_timeout_only_that_contender_fails_at_once():
    limit = isolation.TimeLimit(0.2, "slow", int)
    for function in (lambda: time.sleep(60), int):
        with pytest.raises(ContenderError, match=r"timeout of 0\.2 s"):
            isolation.call_isolated(function, limit, "run")
    assert isolation.call_isolated(int, LIMIT, "run")[0] == 0
