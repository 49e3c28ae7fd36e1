"""Dask: a local cluster of some number of workers, or a scheduler at an address."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

lazy import dask
lazy import distributed
lazy import joblib
lazy from dask.base import annotate
lazy from prefect_dask.task_runners import DaskTaskRunner

from conformal.errors import InputError
from tasks.engine.isolation import stop_worker
from tasks.workspace.processes import LOOPBACK
from tasks.workspace.provenance import gpu_names
lazy from tasks.engine.tls import isolate_tls_errors

THREAD_LIMITS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "LOKY_MAX_CPU_COUNT")
LOCAL_CONFIG = {
    # Refitting in parallel needs processes of the worker's own.
    "distributed.worker.daemon": False,
    # Dask's default hands every freed tensor back to the system, and retraining then spends
    # most of its time on page faults.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.system-monitor.gil.enabled": False,
}


def check_setting(setting: str) -> None:
    if not (setting.isdecimal() and 0 < int(setting) <= 256) and "://" not in setting:
        raise InputError(
            f"Cannot use {setting!r} for Dask. Give 1 to 256 local workers, or a scheduler's "
            "address such as tcp://127.0.0.1:8786."
        )
    if not find_spec("prefect_dask"):
        raise InputError(
            "Dask is not installed. In the project's directory, run `make setup`, or "
            "`pip install '.[dask]'` in your own environment."
        )


@dataclass(frozen=True)
class Cluster:
    runner: Any
    has_gpu: bool

    def submit(self, task: Any, parameters: dict[str, Any], *, gpu: bool) -> Any:
        # A request that no worker can meet would wait for ever.
        with annotate(resources={"GPU": 1} if gpu and self.has_gpu else {}):
            return self.runner.submit(task, parameters)


@contextmanager
def dask_cluster(setting: str | None) -> Iterator[Cluster | None]:
    if setting is None:
        yield None
        return
    isolate_tls_errors()
    with ExitStack() as stack:
        if setting.isdecimal():
            # A worker that replaces a killed one reads the configuration again.
            stack.enter_context(dask.config.set(LOCAL_CONFIG))
            runner = DaskTaskRunner(cluster=stack.enter_context(_create_cluster(int(setting))))
        else:
            runner = DaskTaskRunner(address=setting, client_kwargs={"timeout": 15})
        stack.enter_context(runner)
        try:
            workers = runner.client.scheduler_info(n_workers=-1)["workers"].values()
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot reach the Dask scheduler at {setting}: {error}") from error
        if not workers and not setting.isdecimal():
            print(f"Waiting for a worker: start one with `dask worker {setting}`.", file=sys.stderr)
        try:
            yield Cluster(runner, any("GPU" in worker["resources"] for worker in workers))
        except KeyboardInterrupt:
            # An orderly close would wait for the running steps. Local workers die with us.
            stack.pop_all()
            raise
        if setting.isdecimal():
            runner.client.run(stop_worker, on_error="ignore")


def _create_cluster(workers: int) -> Any:
    """One step at a time on each worker, with its share of the cores; one training on each GPU."""
    share, asked = joblib.cpu_count() // workers, os.environ.get("OMP_NUM_THREADS", "")
    share = min(share, int(asked)) if asked.isdecimal() else share
    # Workers inherit these, and they would override any setting of Dask's.
    os.environ |= dict.fromkeys(THREAD_LIMITS, str(max(1, share)))
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(len(gpu_names())))))
    gpus = [gpu for gpu in visible.split(",") if gpu][: len(gpu_names())]
    # Anyone who can reach a scheduler can run code on it, so even on loopback it needs a key.
    security = distributed.Security.temporary()
    private = {"host": LOOPBACK, "protocol": "tls", "security": security}
    private |= {"dashboard": False, "dashboard_address": f"{LOOPBACK}:0"}

    def worker(index: int) -> dict[str, Any]:
        gpu, trains = gpus[index % len(gpus)] if gpus else "", index < len(gpus)
        options = {"nthreads": 1, "memory_limit": 0, "silence_logs": logging.CRITICAL, **private}
        options |= {"resources": {"GPU": 1} if trains else {}, "env": {"CUDA_VISIBLE_DEVICES": gpu}}
        options |= {"preload": ["tasks.engine.dask_preload"]}
        return {"cls": distributed.Nanny, "options": options}

    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return distributed.SpecCluster(
            {index: worker(index) for index in range(workers)},
            {"cls": distributed.Scheduler, "options": {"port": 0, **private}},
            security=security,
            silence_logs=logging.CRITICAL,
        )
