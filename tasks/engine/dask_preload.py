"""The set-up of a local Dask worker, which calls `dask_setup` as it starts."""

import signal

from tasks.engine.tls import isolate_tls_errors


def dask_setup(worker: object) -> None:
    # Ctrl-C reaches the workers too, which would each print a traceback.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    isolate_tls_errors()
