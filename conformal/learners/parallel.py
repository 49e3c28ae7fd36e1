"""Run jobs sequentially, or in parallel if their estimated time exceeds a threshold."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from multiprocessing import active_children
from time import perf_counter
from typing import Any, Literal

from sklearn.utils.parallel import Parallel, delayed


def _get_threshold_seconds(prefer: str) -> float:
    """The seconds of remaining work from which workers repay their overhead."""
    if prefer == "threads":
        return 0.05
    # joblib keeps its processes for a while. New ones must first import scikit-learn.
    running = any(child.name.startswith("LokyProcess") for child in active_children())
    return 0.3 if running else 3.0


def run_jobs[Job, Result](
    work: Callable[[Job], Result],
    jobs: Sequence[Job],
    n_jobs: int | None,
    prefer: Literal["processes", "threads"],
) -> list[Result]:
    """`work` on each job, in order. n_jobs=None decides by timing the first jobs."""
    results: list[Result] = []
    seconds: list[float] = []
    threshold = _get_threshold_seconds(prefer)
    while len(results) < len(jobs) and n_jobs in (None, 1):
        start = perf_counter()
        results.append(work(jobs[len(results)]))
        seconds.append(perf_counter() - start)
        # The first job may pay for imports and warm-up, and any one for a busy machine.
        trusted = len(seconds) > 1 or seconds[0] > threshold
        remaining = len(jobs) - len(results)
        is_expensive = remaining > 1 and min(seconds[-3:]) * remaining > threshold
        if n_jobs is None and trusted and is_expensive:
            n_jobs = -1
    if rest := jobs[len(results) :]:
        with _omit_torch_filters() if prefer == "processes" else nullcontext():
            results += Parallel(n_jobs, prefer=prefer)(delayed(work)(job) for job in rest)
    return results


@contextmanager
def _omit_torch_filters() -> Iterator[None]:
    """Workers receive the warning filters, and would take seconds to import torch for one."""
    with warnings.catch_warnings():
        filters: Any = warnings.filters
        filters[:] = [
            f for f in filters if not getattr(f[2], "__module__", "").startswith("torch.")
        ]
        yield
