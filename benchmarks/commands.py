"""Time and peak memory of the table commands, start-up included, beside plain pandas scripts.

    python benchmarks/commands.py [--rows 1000000] [--learners ridge tabular]

Fails if scoring a million rows takes 1 GB or more.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

TRAINING_ROWS = 1000
MEMORY_LIMIT_MB = 1000
# A child's peak memory starts from its parent's, so this process imports nothing large.
CREATE_TABLES = """
import sys, numpy as np, pandas as pd
rng = np.random.default_rng(0)
for name, count in zip(("train", "small", "large"), map(int, sys.argv[1:])):
    table = pd.DataFrame(rng.normal(size=(count, 8)).round(4)).add_prefix("x")
    table["town"] = rng.choice(["north", "south", "east", "west"], count)
    table["day"] = np.datetime64("2024-01-01") + rng.integers(365, size=count).astype("m8[D]")
    table["y"] = (table.x0 * 3 + (table.town == "north") + rng.normal(size=count)).round(4)
    table.to_csv(f"{name}.csv", index=False)
"""
PEER_PREDICT = """
import sys, pandas as pd
from sklearn.linear_model import Ridge
train, new = pd.read_csv("train.csv"), pd.read_csv(sys.argv[1])
X, X_new = (pd.get_dummies(each.drop(columns=["day", "y"])) for each in (train, new))
means = Ridge().fit(X, train.y).predict(X_new)
new.assign(prediction=means, lower=means - 1, upper=means + 1).to_csv("peer.csv", index=False)
"""
PEER_EVALUATE = """
import pandas as pd
table = pd.read_csv("out.csv", parse_dates=["day"])
is_covered = table.y.between(table.lower, table.upper)
print([is_covered.groupby(key).mean() for key in (table.town, table.day.dt.month)])
"""


def measure_process(*arguments: str) -> tuple[float, float, float]:
    """The wall seconds, CPU seconds and peak resident megabytes of a Python process."""
    start = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([sys.executable, *arguments], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        if process.returncode:
            sys.exit(log.read().decode())
    megabytes = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e6 / 1024)
    return time.perf_counter() - start, usage.ru_utime + usage.ru_stime, megabytes


def report_command(command: str, peer_seconds: float | None = None) -> float:
    """Print a line of measurements, and return the peak megabytes."""
    wall, cpu, megabytes = measure_process(
        "-c", "import flows.cli as c; c.main()", *command.split()
    )
    ratio = f"{cpu / peer_seconds:.2f}" if peer_seconds else ""
    print(f"{wall:7.1f} {cpu:7.1f} {ratio:>7} {megabytes:7.0f}  icj {command}", flush=True)
    return megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--learners", nargs="+", default=["ridge"])
    options, peaks = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        measure_process("-c", CREATE_TABLES, str(TRAINING_ROWS), "100", str(options.rows))
        print(" wall s   CPU s  / peer      MB")
        for learner in options.learners:
            report_command(f"evaluate train.csv --target y --learner {learner}")
            report_command(f"fit train.csv --target y --learner {learner} --out {learner}")
        for file in ("small.csv", "large.csv"):
            peer_seconds = measure_process("-c", PEER_PREDICT, file)[1]
            for learner in options.learners:
                command = f"predict --model {learner} {file} --out out.csv"
                peaks.append(report_command(command, peer_seconds))
            peer_seconds = measure_process("-c", PEER_EVALUATE)[1]
            report_command("evaluate out.csv --target y --by town --time day", peer_seconds)
        assert Path("out.csv").read_bytes().count(b"\n") == options.rows + 1
    if max(peaks) >= MEMORY_LIMIT_MB:
        sys.exit(f"Scoring took {max(peaks):.0f} MB; the limit is {MEMORY_LIMIT_MB} MB.")


if __name__ == "__main__":
    main()
