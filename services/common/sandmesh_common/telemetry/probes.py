"""`/metrics`, `/livez` and `/readyz`, on the service's own loop, so that a stuck one is seen."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator, Iterator

import h11

from sandmesh_common.errors import StartupError
from sandmesh_common.settings.gateway import split_listen
from sandmesh_common.telemetry import metrics

# The port has no authentication.
MAX_CONNECTIONS = 32
MAX_REQUEST_BYTES = 16 << 10
CONNECTION_SECONDS = 15.0

_ready = False


@contextlib.contextmanager
def ready() -> Iterator[None]:
    """While this is entered, `/readyz` answers 200."""
    global _ready
    _ready = True
    try:
        yield
    finally:
        _ready = False


def bind(listen: str) -> socket.socket | None:
    """Opens the probes' listening socket, if an address is set."""
    if not listen:
        return None
    host, port = split_listen(listen)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise StartupError(
            f"SANDMESH_METRICS_LISTEN: cannot listen on {listen}: {os.strerror(error.errno or 0)}"
        ) from None


@contextlib.asynccontextmanager
async def serve(listener: socket.socket | None) -> AsyncIterator[None]:
    if listener is None:
        yield
        return
    connections: dict[asyncio.Task[None], None] = {}
    # A scrape may read the database, so a flood of them must not crowd out real work.
    scraping = asyncio.Lock()

    def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(connections) >= MAX_CONNECTIONS:
            # The oldest goes, or idle connections could fail the liveness probe.
            oldest = next(iter(connections))
            del connections[oldest]
            oldest.cancel()
        task = asyncio.create_task(_handle_connection(reader, writer, scraping))
        connections[task] = None
        task.add_done_callback(lambda _: connections.pop(task, None))
        task.add_done_callback(lambda _: writer.close())

    server = await asyncio.start_server(accept, sock=listener, limit=MAX_REQUEST_BYTES)
    try:
        yield
    finally:
        server.close()
        for task in connections:
            task.cancel()
        await asyncio.gather(*connections, return_exceptions=True)


async def _handle_connection(
    reader: asyncio.StreamReader, writer: asyncio.StreamWriter, scraping: asyncio.Lock
) -> None:
    http = h11.Connection(h11.SERVER)
    with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError, h11.ProtocolError):
        async with asyncio.timeout(CONNECTION_SECONDS):
            http.receive_data(await reader.readuntil(b"\r\n\r\n"))
            if not isinstance(request := http.next_event(), h11.Request):
                return
            status, body = await _answer(request, scraping)
            headers = [
                ("content-type", "text/plain; version=0.0.4; charset=utf-8"),
                ("content-length", str(len(body))),
                ("connection", "close"),
            ]
            writer.write(http.send(h11.Response(status_code=status, headers=headers)))
            if request.method != b"HEAD":
                writer.write(body)
            await writer.drain()


async def _answer(request: h11.Request, scraping: asyncio.Lock) -> tuple[int, bytes]:
    match request.method, request.target.partition(b"?")[0]:
        case b"GET" | b"HEAD", b"/metrics":
            async with scraping:
                return 200, await metrics.scrape()
        case b"GET" | b"HEAD", b"/livez":
            return 200, b"alive\n"
        case b"GET" | b"HEAD", b"/readyz":
            return (200, b"ready\n") if _ready else (503, b"starting or stopping\n")
        case _:
            return 404, b"GET /metrics, /livez or /readyz\n"
