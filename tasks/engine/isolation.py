"""Running a plug-in in a worker process, where a hang or a crash cannot stop the run.

The worker also records the files that it reads, which become inputs of the step's stored result.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from importlib.util import source_from_cache
from pathlib import Path
from typing import Any

lazy from joblib.externals import loky

from tasks.engine.code_digest import PROJECT, ROOT, get_source_paths, is_installed
from tasks.errors import ContenderError, attribute_errors
from tasks.workspace.directory import Workspace

SYSTEM_DIRECTORIES = ("/proc", "/sys", "/dev", "/etc", "/usr", sys.prefix, sys.base_prefix)
IMPORT_TIMEOUT_SECONDS = 120.0
_READ_PATHS: set[str] = set()
_WRITTEN_PATHS: set[str] = set()


@dataclass(frozen=True)
class TimeLimit:
    seconds: float
    key: str
    """Identifies the contender. After one timeout, its other calls in the run fail at once."""
    prepare: Callable[[], None]
    """Imports what the contender needs, once in each worker, before its time starts."""


@dataclass
class _Worker:
    run: Hashable = None
    """Identifies the run. Another run gets a new process, which imports its modules again."""
    executor: Any = None
    group_id: int | None = None
    """The process group of the worker and of any process that a contender starts."""
    timeouts: dict[str, str] = field(default_factory=dict)
    """The message of each contender that timed out in this run."""
    prepared_keys: set[str] = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)


_WORKER = _Worker()


def call_isolated[T](
    function: Callable[[], T], limit: TimeLimit, run: Hashable
) -> tuple[T, set[Path]]:
    """The result, and the files that the worker has read, except those in a code digest."""
    key, timeout = limit.key, max(limit.seconds, IMPORT_TIMEOUT_SECONDS)
    with _WORKER.lock:
        if run != _WORKER.run:
            stop_worker()
            _WORKER.run = run
        if key in _WORKER.timeouts:
            raise ContenderError(_WORKER.timeouts[key])
        try:
            if _WORKER.executor is None:
                _WORKER.executor = loky.ProcessPoolExecutor(1)
                _WORKER.group_id = _WORKER.executor.submit(_initialize, os.getpid()).result()
            if key not in _WORKER.prepared_keys:
                _WORKER.executor.submit(_call, limit.prepare).result(timeout)
                _WORKER.prepared_keys.add(key)
            timeout = limit.seconds
            result, files = _WORKER.executor.submit(_call, function).result(timeout)
        except TimeoutError:
            _kill_worker()
            _WORKER.timeouts[key] = f"It exceeded its timeout of {timeout:g} s."
            raise ContenderError(_WORKER.timeouts[key]) from None
        except loky.BrokenProcessPool:
            _kill_worker()
            raise ContenderError("Its process crashed, or was killed for lack of memory.") from None
    return result, files - get_source_paths()


def stop_worker() -> None:
    _kill_worker()
    _WORKER.timeouts.clear()


def _kill_worker() -> None:
    if _WORKER.executor is not None:
        _WORKER.executor.shutdown(kill_workers=True)
        if _WORKER.group_id:
            # The children of a crashed worker are no longer its descendants.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(_WORKER.group_id, signal.SIGKILL)
        _WORKER.executor = _WORKER.group_id = None
        _WORKER.prepared_keys.clear()


def _initialize(parent_id: int) -> int:
    """Set up the worker, and return the id of its process group."""

    def exit_with_parent() -> None:
        while os.getppid() == parent_id:
            time.sleep(0.2)
        os.killpg(os.getpid(), signal.SIGKILL)

    os.setpgid(0, 0)  # Ctrl-C reaches only the parent, which then stops this process.
    threading.Thread(target=exit_with_parent, daemon=True).start()
    sys.addaudithook(_record_open)
    # loky replaces a worker that grows by 300 MB, as by importing torch. Its successor would lack
    # this set-up and the contenders' imports. There is no public setting.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = sys.maxsize
    return os.getpid()


def _record_open(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and isinstance(arguments[0], str | os.PathLike):
        is_write = arguments[2] & (os.O_WRONLY | os.O_RDWR)
        (_WRITTEN_PATHS if is_write else _READ_PATHS).add(os.fspath(arguments[0]))


def _call[T](function: Callable[[], T]) -> tuple[T, set[Path]]:
    with attribute_errors():
        result = function()
    read, written = (
        set(map(_resolve_user_file, names.copy())) for names in (_READ_PATHS, _WRITTEN_PATHS)
    )
    return result, set(filter(None, read - written))


@cache
def _resolve_user_file(name: str) -> Path | None:
    """The absolute path of an opened file, or None if it is not one of the user's."""
    with suppress(ValueError):
        # A module that is imported by a computed name is in no code digest.
        name = source_from_cache(name) if name.endswith(".pyc") else name
    path, current = Path(os.path.abspath(name)), Path.cwd()  # noqa: PTH100
    excluded = [*map(Path, SYSTEM_DIRECTORIES), Workspace.current().root]
    excluded += [ROOT / package for package in PROJECT]
    if path.is_relative_to(current):
        # The user's directory may be inside an excluded one, as /usr/src/app is.
        excluded = [each for each in excluded if not current.is_relative_to(each)]
    return None if is_installed(path) or any(map(path.is_relative_to, excluded)) else path
