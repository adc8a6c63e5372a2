"""Writes to one connection to an agent, and lets requests overtake the data of byte streams."""

import asyncio
from collections import deque
from contextlib import suppress

from sandmesh_worker.guest import limits

# What Python needs for a `bytes` object in a queue, besides its content.
_FRAME_OVERHEAD_BYTES = 64


class Outbox:
    """Writes urgent frames at once, and holds bulk ones back while the socket is full."""

    def __init__(self, writer: asyncio.StreamWriter) -> None:
        self._writer = writer
        self._held: deque[bytes] = deque()
        self._held_bytes = 0
        self._draining: asyncio.Task[None] | None = None

    @property
    def unsent_bytes(self) -> int:
        """The memory that unsent frames take, however small a guest's credit makes each."""
        held = self._held_bytes + len(self._held) * _FRAME_OVERHEAD_BYTES
        return self._writer.transport.get_write_buffer_size() + held

    def write(self, data: bytes, *, bulk: bool = False) -> None:
        if self._writer.is_closing():
            return
        if bulk and (self._held or self.unsent_bytes > limits.MAX_BULK_AHEAD_BYTES):
            self._held.append(data)
            self._held_bytes += len(data)
            if self._draining is None or self._draining.done():
                self._draining = asyncio.create_task(self._drain())
        else:
            self._writer.write(data)

    def drop_bulk(self) -> None:
        self._held.clear()
        self._held_bytes = 0

    def abort(self) -> None:
        self.drop_bulk()
        self._writer.transport.abort()

    async def closed(self) -> None:
        """Waits for the task that writes held frames, which `abort` ends."""
        if self._draining:
            await self._draining

    async def _drain(self) -> None:
        with suppress(OSError):
            while self._held:
                await self._writer.drain()
                if self._writer.is_closing():
                    return
                if self._held:
                    self._held_bytes -= len(self._held[0])
                    self._writer.write(self._held.popleft())
