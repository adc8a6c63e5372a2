"""Admits the platform's own writes to the worker's disk, and keeps its volume large enough."""

import asyncio
import math
import os
import threading
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.failures import disk_full
from sandmesh_worker.vm.pressure import Demand, Room, wanted_slack
from sandmesh_worker.volume import Volume


async def _nothing() -> None:
    """Stands in until the worker has caches to drop."""


class DiskSpace:
    """The worker's free disk, less what is promised. Any thread may call the plain methods."""

    def __init__(self, volume: Volume, reserve_bytes: int) -> None:
        self.volume = volume
        self.demand = Demand()
        self.memory_in_use = 0
        # What uses the disk, in words, as last measured.
        self.use = ""
        # Drops what caches it can, and brings `use` up to date.
        self.make_room: Callable[[], Awaitable[None]] = _nothing
        self._reserve_bytes = reserve_bytes
        # For the databases and logs, which are outside a volume.
        self._keep_host_bytes = reserve_bytes // 2
        self._ballast = volume.folder / "ballast"
        self._promised = 0
        self._promises: Counter[object] = Counter()
        self._promise_ended = asyncio.Event()
        self._resizing = threading.Lock()
        self._free_before_resize = 0
        self._shrinking_to = math.inf

    def room(self) -> Room:
        # Room that is on its way between the host and the volume is free in neither.
        steady, writable = self._free_before_resize, self.volume.free_bytes()
        obtainable = self.volume.host_free_bytes() - self._keep_host_bytes
        obtainable = max(0, obtainable, max(steady, self._free_before_resize) - writable)
        return Room(
            writable,
            obtainable,
            self._promised,
            self._reserve_bytes,
            self.demand,
            self.memory_in_use,
        )

    @asynccontextmanager
    async def reserving(self, size_bytes: int, action: str) -> AsyncIterator[None]:
        """Sets room aside for what the block will write, or raises `DISK_FULL`.

        It may use the room that is kept for suspends, and never `worker_disk_reserve_mib`.
        """
        if not self._fits(size_bytes + self._promised):
            await self.make_room()
            await self._wait_for_others(size_bytes)
            if not self._fits(size_bytes + self._promised):
                raise disk_full(action, self.use)
        task = asyncio.current_task()
        self._promised += size_bytes
        self._promises[task] += 1
        try:
            if not self._is_writable(self._promised):
                await in_thread(self.provide)
                if size_bytes > self.volume.free_bytes() - self._reserve_bytes:
                    raise disk_full(action, self.use)
            yield
        finally:
            self._promised -= size_bytes
            self._promises -= {task: 1}
            self._promise_ended.set()

    def provide(self, *, unwatched: bool = False) -> None:
        """Grows the volume to its slack, as far as the host allows."""
        with self._resize() as room:
            self.volume.provide(wanted_slack(room, unwatched=unwatched), self._keep_host_bytes)

    def give_back(self) -> None:
        """Returns one step of the volume's surplus, so that `provide` can cut in."""
        # First, so that a promise is either in the slack, or waits for this and provides.
        self._shrinking_to = 0
        try:
            with self._resize() as room:
                slack = max(wanted_slack(room), room.writable - limits.GIVE_BACK_BYTES)
                self._shrinking_to = slack
                self.volume.give_back(slack)
        finally:
            self._shrinking_to = math.inf

    def balance_ballast(self) -> None:
        """Keeps a ballast file while the disk has space, and deletes it when the disk fills.

        Another program can take all of a disk that the worker shares, and records need a little.
        """
        free = self.volume.free_bytes()
        with suppress(OSError):
            if free < limits.BALLAST_BYTES // 4:
                self._ballast.unlink()
            elif free > 2 * limits.BALLAST_BYTES and not self._ballast.exists():
                with self._ballast.open("wb") as file:
                    os.posix_fallocate(file.fileno(), 0, limits.BALLAST_BYTES)

    @contextmanager
    def _resize(self) -> Iterator[Room]:
        with self._resizing:
            room = self.room()
            self._free_before_resize = room.free
            try:
                yield room
            finally:
                self._free_before_resize = 0

    def _fits(self, size_bytes: int) -> bool:
        return size_bytes <= self.room().free - self._reserve_bytes

    def _is_writable(self, size_bytes: int) -> bool:
        return size_bytes <= min(self._shrinking_to, self.volume.free_bytes()) - self._reserve_bytes

    async def _wait_for_others(self, size_bytes: int) -> None:
        """Waits for other writes to end, if that could help.

        A promise is an estimate, and what has been written of it counts twice. A task that has one
        does not wait, since two such tasks would wait for each other.
        """
        if asyncio.current_task() in self._promises:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(limits.PROMISE_WAIT_SECONDS):
                while self._fits(size_bytes) and not self._fits(size_bytes + self._promised):
                    self._promise_ended.clear()
                    await self._promise_ended.wait()
