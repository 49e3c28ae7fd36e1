"""A user's own module: a learner that records its fits, and can be held at one of them."""

import json
import math
import os
import time
from contextlib import suppress
from pathlib import Path

import numpy as np
from sklearn.linear_model import Ridge

from conformal import as_learner

HERE = Path(__file__).parent


def table():
    rng = np.random.default_rng(0)
    X = rng.standard_normal((300, 2))
    return X, X @ [1.0, -1.0] + rng.standard_normal(300)


def read_hold():
    # Opened for writing too, so that the file is no input of the stored result.
    with suppress(FileNotFoundError), (HERE / "hold").open("r+") as file:
        return int(file.read() or 0)
    return math.inf


class RecordingLearner:
    """While the file `hold` exists, fits after the number that it holds wait."""

    def fit_subsets(self, X, y, plan, *, seed):
        threads = os.environ.get("OMP_NUM_THREADS")
        # A plug-in runs in a child of the process that executes the step.
        line = json.dumps({"pid": os.getppid(), "seed": seed, "threads": threads}) + "\n"
        with (HERE / "fits").open("ab", buffering=0) as log:
            log.write(line.encode())
            offset = log.tell()
        # Count up to this fit's own line: another worker may have appended since.
        number = (HERE / "fits").read_bytes()[:offset].count(b"\n")
        while number > read_hold():
            time.sleep(0.05)
        penalty = 1e6 if (HERE / "degrade").exists() else 1.0
        return as_learner(Ridge(penalty)).fit_subsets(X, y, plan, seed=seed)
