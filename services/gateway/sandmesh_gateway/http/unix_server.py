"""A Unix socket whose conversations end when it closes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path

Converse = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Coroutine[None, None, None]]


@contextlib.asynccontextmanager
async def serve(path: Path, converse: Converse) -> AsyncIterator[None]:
    async with asyncio.TaskGroup() as owner:
        conversations: set[asyncio.Task[None]] = set()

        def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            task = owner.create_task(converse(reader, writer))
            conversations.add(task)
            task.add_done_callback(conversations.discard)

        path.unlink(missing_ok=True)
        server = await asyncio.start_unix_server(accept, path, backlog=4096)
        try:
            yield
        finally:
            server.close()
            for task in conversations:
                task.cancel()
