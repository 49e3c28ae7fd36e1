"""`flows.run_experiment`, called from a script."""

import pandas as pd
from pandas.testing import assert_frame_equal

SCRIPT = """
import os, signal, subprocess, sys, threading, time, tomllib
from pathlib import Path

import flows
assert not {"numpy", "pandas", "pydantic", "flows.api"} & set(sys.modules)

import numpy as np, psutil
from conformal.errors import InputError

def read_state():
    handlers = [signal.getsignal(number) for number in signal.valid_signals()]
    children = [child.pid for child in psutil.Process().children(recursive=True)]
    return dict(os.environ), handlers, children, os.getcwd(), list(sys.path)

def interrupt_at_first_fit():
    while not Path("fits").exists():
        time.sleep(0.1)
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
sibling = subprocess.Popen(["sleep", "600"])
before = read_state()
for settings, options in [({"sede": 1}, {}), ({"seed": print}, {}), ({}, {"frehs": True})]:
    try:
        flows.run_experiment("spec.toml", settings, **options)
    except InputError as error:
        print("Refused:", error)

Path("hold").write_text("0")
threading.Thread(target=interrupt_at_first_fit).start()
try:
    flows.run_experiment(Path("spec.toml"))
except KeyboardInterrupt:
    print("Interrupted.")
Path("hold").unlink()
assert read_state() == before

spec = tomllib.loads(Path("spec.toml").read_text())
spec["datasets"]["table"] |= {"rows": 5, "unknown": 1}
settings = {"datasets.table.rows": np.int64(30), "datasets.table.unknown": None}
result = flows.run_experiment(spec, settings, out="out")
assert result.report == Path("out/report.html").absolute() and result.report.exists()
assert result.models == {} and read_state() == before and sibling.poll() is None
assert not {"prefect", "mlflow"} & set(sys.modules)
result.metrics.to_parquet("returned.parquet")
sibling.kill()
"""


def test_run_experiment_leaves_the_calling_process_unchanged(user, pages, expected):
    output = user.wait_for_exit(user.start("python", "-Pc", SCRIPT))
    assert output.count("Refused:") == 3 and "'seed'" in output and "'fresh'" in output
    assert "Interrupted." in output and "Report: " in output
    returned = pd.read_parquet(user.directory / "returned.parquet")
    assert_frame_equal(returned[expected.columns], expected)
    assert [run["status"] for run in pages.read_runs(user.name)[0]] == ["KILLED", "FINISHED"]
    assert not user.list_processes()
