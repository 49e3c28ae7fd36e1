"""Process identities, liveness checks and the termination of child processes."""

import os
import signal
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache

import psutil

LOOPBACK = "127.0.0.1"
START_TIME_TOLERANCE_SECONDS = 1.5


@cache
def _get_initial_host_name() -> str:
    """Cached, so that a process keeps its identity when the host is renamed."""
    return socket.gethostname()


def _get_start_time(process: psutil.Process) -> float:
    """Return the seconds between boot and the start of `process`. Setting the clock shifts both."""
    return float(round(process.create_time() - psutil.boot_time(), 1))


def get_process_identity(pid: int | None = None) -> str:
    """Return `HOST_PID_START`. Process ids are reused, but not with the same start time."""
    process = psutil.Process(pid)
    return f"{_get_initial_host_name()}_{process.pid}_{_get_start_time(process)}"


def _has_local_host_name(identity: str) -> bool:
    return identity.rsplit("_", 2)[0] in (_get_initial_host_name(), socket.gethostname())


def find_process(identity: str) -> psutil.Process | None:
    """Return the running process with the id and start time of `identity`.

    The host name can change while a process runs, so with another host name a process still
    matches if it runs this Python interpreter.
    """
    _, pid, start_time = identity.rsplit("_", 2)
    with suppress(psutil.Error):
        process = psutil.Process(int(pid))
        if (
            abs(_get_start_time(process) - float(start_time)) < START_TIME_TOLERANCE_SECONDS
            and process.status() != psutil.STATUS_ZOMBIE
            and (_has_local_host_name(identity) or process.exe() == psutil.Process().exe())
        ):
            return process
    return None


def is_process_running(identity: str) -> bool | None:
    """Return whether the process is running, or None if it may be running on another host."""
    if find_process(identity):
        return True
    return False if _has_local_host_name(identity) else None


def kill_children() -> None:
    """Kill this process's descendants, except the shared server, which has its own session."""
    killed = []
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            # A resource tracker exits after its parent, once it has freed shared memory.
            is_tracker = "resource_tracker" in " ".join(child.cmdline())
            if os.getsid(child.pid) == os.getsid(0) and not is_tracker:
                child.kill()
                killed.append(child)
    psutil.wait_procs(killed, timeout=1)


@cache
def exit_after(identity: str) -> None:
    """Kill this process and its descendants once the process of `identity` has ended."""

    def monitor_process() -> None:
        while is_process_running(identity):
            time.sleep(0.2)
        kill_children()
        os.kill(os.getpid(), signal.SIGKILL)

    threading.Thread(target=monitor_process, daemon=True).start()


@contextmanager
def interrupt_on_termination() -> Iterator[None]:
    """Raise KeyboardInterrupt on SIGTERM and SIGHUP too, so that all three clean up alike."""
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    for number in numbers:
        # nohup sets SIGHUP to be ignored.
        if number != signal.SIGHUP or handlers[number] != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables, and restore their previous values after the block."""
    previous = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(previous)
