"""Using several CPU cores for many small, independent jobs."""

import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import torch


def get_thread_count(device: torch.device) -> int:
    """How many jobs `parallel_map` runs at once."""
    return torch.get_num_threads() if device.type == "cpu" else 1


def parallel_map[Job, Result](
    run: Callable[[Job], Result], jobs: Sequence[Job], device: torch.device
) -> list[Result]:
    """Run each job without gradients, on a core of its own.

    Torch would split every small operation among the cores, which then mostly wait for each other.
    """
    threads, run = get_thread_count(device), torch.no_grad()(run)
    if threads == 1:
        return [run(job) for job in jobs]
    return list(_pool(threads, os.getpid()).map(run, jobs))


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Kept for the life of a process, since each thread builds its own cache of kernels."""
    pool, everyone = ThreadPoolExecutor(threads), threading.Barrier(threads)

    def use_one_core(_: int) -> None:
        torch.get_num_threads()  # A thread's first call into torch resets its count.
        torch.set_num_threads(1)
        everyone.wait()

    list(pool.map(use_one_core, range(threads)))
    torch.set_num_threads(threads)  # The workers also changed the default for new threads.
    return pool
