"""Serves raw bytes on a Unix socket, and cancels its connections' handlers when it closes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path

from sandmesh_gateway.limits import SOCKET_BACKLOG

ConnectionHandler = Callable[
    [asyncio.StreamReader, asyncio.StreamWriter], Coroutine[None, None, None]
]


@contextlib.asynccontextmanager
async def serve(path: Path, handle_connection: ConnectionHandler) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as owner:
        connections: set[asyncio.Task[None]] = set()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = owner.create_task(handle_connection(reader, writer))
            connections.add(task)
            task.add_done_callback(connections.discard)

        path.unlink(missing_ok=True)
        server = await asyncio.start_unix_server(accept, path, backlog=SOCKET_BACKLOG)
        try:
            yield
        finally:
            server.close()
            for task in connections:
                task.cancel()
