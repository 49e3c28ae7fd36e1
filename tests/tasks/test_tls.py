import asyncio
import socket

import pytest
from distributed import Security
from tornado.iostream import IOStream, SSLIOStream, StreamClosedError

from tasks.engine.tls import isolate_tls_errors


async def connect_streams(security):
    client, server = map(IOStream, socket.socketpair())
    return await asyncio.gather(
        client.start_tls(False, security.get_connection_args("client")["ssl_context"]),
        server.start_tls(True, security.get_listen_args("scheduler")["ssl_context"]),
    )


async def read_after_another_stream_breaks():
    security = Security.temporary()
    (broken, peer), (reader, writer) = [await connect_streams(security) for _ in range(2)]
    try:
        peer.close()
        with pytest.raises(StreamClosedError):
            await broken.write(b"lost")
        pending = reader.read_bytes(4)
        await writer.write(b"kept")
        return await pending
    finally:
        for stream in (broken, reader, writer):
            stream.close()


def test_a_broken_connection_leaves_the_others_open(monkeypatch):
    monkeypatch.setattr(SSLIOStream, "close", IOStream.close)
    isolate_tls_errors()
    assert asyncio.run(read_after_another_stream_breaks()) == b"kept"
