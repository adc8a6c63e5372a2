"""A build's log: a file that only grows, and is read by offset."""

import asyncio
from contextlib import suppress
from pathlib import Path

from sandmesh_worker.guest.faults import printable
from sandmesh_worker.templates import limits


class BuildLog:
    """Appends a build's own lines and its steps' output, and wakes those who wait to read."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._grown = asyncio.Event()
        self._size = path.stat().st_size if path.exists() else 0
        self._line_is_open = False

    def say(self, line: str) -> None:
        """Adds a line of the build's own."""
        self._append(b"\n" * self._line_is_open + printable(line).encode() + b"\n")

    def output(self, data: bytes) -> None:
        """Adds a step's output, until the log is full."""
        if data and self._size < limits.MAX_LOG_BYTES:
            self._append(data)
            if self._size >= limits.MAX_LOG_BYTES:
                self.say(f"The log is past {limits.MAX_LOG_BYTES >> 20} MiB; output is dropped")

    async def read(self, offset: int, *, wait: bool) -> bytes:
        if wait and offset >= self._size:
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.LOG_WAIT_SECONDS):
                    await self._grown.wait()
        if offset >= self._size:
            return b""
        with self._path.open("rb") as file:
            file.seek(offset)
            return file.read(limits.LOG_PIECE_BYTES)

    def wake_readers(self) -> None:
        self._grown.set()
        self._grown = asyncio.Event()

    def _append(self, data: bytes) -> None:
        # A full disk fails the build elsewhere, with a better message.
        with suppress(OSError), self._path.open("ab") as file:
            file.write(data)
            self._size = file.tell()
        self._line_is_open = not data.endswith(b"\n")
        self.wake_readers()
