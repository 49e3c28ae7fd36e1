"""Keeps the failure of one of Dask's TLS connections from closing the others.

After a write to a closed peer, CPython leaves the error in OpenSSL's queue for the thread. Each
later read of any connection that has no data yet then raises that `BrokenPipeError`.
"""

import ssl
from contextlib import suppress
from typing import Any

from tornado.iostream import IOStream, SSLIOStream

_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def isolate_tls_errors() -> None:
    """Clear the queue whenever a stream closes, as Tornado makes it do after each error."""
    SSLIOStream.close = _close_stream  # type: ignore[method-assign,assignment]


def _close_stream(stream: SSLIOStream, exc_info: Any = False) -> None:
    # `ssl` has no function for this, but it clears the queue when it refuses a cipher list.
    with suppress(ssl.SSLError):
        _CONTEXT.set_ciphers("none")
    IOStream.close(stream, exc_info)
