"""Measuring one contender on one problem: warm-up, repeats, and peak memory."""

import ctypes
import gc
import math
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import pandas as pd
import psutil
import torch

from conformal.errors import InfiniteIntervalWarning, InputError
from icl.devices import pick_device, synchronize
from tasks.benchmark.metrics import compute_metrics
from tasks.engine.spec import Settings
from tasks.engine.steps import Label, step
from tasks.errors import attribute_errors
from tasks.studies.timing.contenders import Setting, create_solvers
from tasks.studies.timing.problem import Problem, Solver
lazy from icl.training import Job
lazy from icl.training.trainer import estimate_seconds

STORED_QUERY_COUNT = 1000
"""Queries whose endpoints are stored, to show that two contenders agree."""
LONG_RUN_BUDGETS = 3
"""A first run that takes this many budgets is not repeated."""


class TimingLimits(Settings):
    repeats: int
    budget: float
    """Seconds after which no further repeat starts."""
    minimum_repeats: int = 2
    timeout: float | None
    """Seconds after which a slow baseline stops and is scaled up; None to finish."""


@step(cached=False)
def measure_contender(
    name: Label, contender: str, problem: Problem, limits: TimingLimits, seed: int, device: str
) -> pd.DataFrame:
    """A row for each repeat, or one row that says why the contender cannot run."""
    setting = Setting(problem, device, limits.timeout or math.inf)
    try:
        solvers = create_solvers(contender, setting)
    except InputError as error:
        return pd.DataFrame([{"trial": 0, "skipped": str(error)}])
    torch_device = pick_device(device)
    with (
        warnings.catch_warnings(action="ignore", category=InfiniteIntervalWarning),
        attribute_errors(),
    ):
        measurements = [
            pd.DataFrame(_measure_repeats(solve, problem, limits, seed, torch_device))
            for solve in solvers
        ]
    return min(measurements, key=lambda repeats: repeats["seconds"].median())


def _measure_repeats(
    solve: Solver, problem: Problem, limits: TimingLimits, seed: int, device: torch.device
) -> list[dict[str, Any]]:
    def time_repeat(repeat: int) -> dict[str, Any]:
        data = problem.draw(seed, repeat)
        synchronize(device)
        start = time.perf_counter()
        endpoints, completed_fraction = solve(data)
        synchronize(device)
        row = {
            "trial": repeat,
            "seconds": (time.perf_counter() - start) / completed_fraction,
            "scaled": completed_fraction < 1,
        }
        if endpoints is None:
            return row
        quality = compute_metrics(data.query_sets[0].y, endpoints[0], endpoints[1], problem.alpha)
        return row | quality | {"endpoints": endpoints[:, :STORED_QUERY_COUNT].ravel()}

    # The small run pays for imports and worker processes; the full one for new shapes.
    minimum_rows = math.ceil(1 / problem.alpha) + 2
    solve(
        problem.model_copy(update={"rows": min(minimum_rows, problem.rows), "queries": 2}).draw(
            seed, 0
        )
    )
    _wait_until_idle()
    start = time.perf_counter()
    with measure_peak_memory(device) as peak:
        first = time_repeat(0)
    elapsed = time.perf_counter() - start
    rows = [first] if elapsed > limits.budget else []
    minimum_repeats = 1 if elapsed > LONG_RUN_BUDGETS * limits.budget else limits.minimum_repeats
    while len(rows) < limits.repeats and (
        len(rows) < minimum_repeats or time.perf_counter() - start < limits.budget
    ):
        rows.append(time_repeat(len(rows)))
    return [row | {"megabytes": peak[0] / 1e6} for row in rows]


def _wait_until_idle() -> None:
    """Wait a little for servers that are starting, or still recording the last step."""
    for _ in range(50):
        if psutil.cpu_percent(interval=0.1) * (psutil.cpu_count() or 1) < 30:
            return


@contextmanager
def measure_peak_memory(device: torch.device) -> Iterator[list[float]]:
    """The most that this process, its workers and the GPU hold beyond what they held before."""
    gc.collect()
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # Or memory freed earlier would be reused unseen.
    own_process = psutil.Process()
    processes = [own_process]
    for child in own_process.children(recursive=True):
        with suppress(psutil.Error):
            processes += [child] if "loky" in " ".join(child.cmdline()) else []

    def get_resident_bytes() -> int:
        total = 0
        for process in processes:
            with suppress(psutil.Error):  # joblib retires idle workers.
                total += process.memory_info().rss
        return total

    before, peak, stop = get_resident_bytes(), [0.0], threading.Event()

    def sample_memory() -> None:
        while not stop.wait(0.002):
            peak[0] = max(peak[0], get_resident_bytes() - before)

    if on_gpu := device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        allocated = torch.cuda.memory_allocated(device)
    sampler = threading.Thread(target=sample_memory, daemon=True)
    sampler.start()
    try:
        yield peak
    finally:
        stop.set()
        sampler.join()
    peak[0] = max(peak[0], get_resident_bytes() - before)
    if on_gpu:
        peak[0] += torch.cuda.max_memory_allocated(device) - allocated


@step(cached=False)
def estimate_pretraining(architectures: list[str], device: str) -> pd.DataFrame:
    """Seconds to train each 1-D model by its default recipe, scaled up from timed steps."""
    seconds = [estimate_seconds(Job(name), device) for name in architectures]
    return pd.DataFrame({"contender": architectures, "pretraining seconds": np.array(seconds)})
