"""Runs or pauses a VM as its owner wants, unless the host's disk needs it held.

A hold must not wait for the event loop, so it begins with a signal that freezes the VMM. The loop
then makes that an ordinary pause, in which the guest's clocks stand still and it can be saved.
"""

import asyncio
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import structlog

from sandmesh_worker.drivers.interface import DriverError, Vm
from sandmesh_worker.guest import AgentClient

log = structlog.get_logger()

# While the loop needs an answer from a VMM, it thaws it this often. If it misses a few turns, the
# VMM is frozen again.
_THAW_SECONDS = 0.02
_STALL_SECONDS = 0.06


class RunState:
    """Whether one VM runs. Only `hold` and `release` may be called from other threads."""

    def __init__(
        self, vm: Vm, agent: AgentClient, memory_bytes: int, on_change: Callable[[], None]
    ) -> None:
        self.held = False
        # Its vCPUs are known to be paused, so it writes nothing.
        self.stopped = False
        # Told whether the vCPUs run, after each resume and pause.
        self.on_switch: Callable[[bool], None] = lambda running: None
        self._vm = vm
        self._agent = agent
        self._memory_bytes = memory_bytes
        self._on_change = on_change
        self._wanted = self._closed = False
        self._thaw_time = 0.0
        self._signalling = threading.Lock()
        self._switching = asyncio.Lock()
        self._loop = asyncio.get_running_loop()
        self._tasks: set[asyncio.Task[None]] = set()

    async def pause(self) -> None:
        self._wanted = False
        self._agent.paused()
        async with self._switching:
            await self._stop()

    async def resume(self) -> None:
        """Runs the vCPUs: now, or once it is no longer held."""
        self._wanted = True
        await self._match()

    def hold(self) -> None:
        """Stops the VM at once. Repeat it for as long as the hold lasts."""
        with self._signalling:
            if self._closed:
                return
            if not self.stopped and time.monotonic() - self._thaw_time > _STALL_SECONDS:
                self._vm.freeze()
            if not self.held:
                self.held = True
                self._loop.call_soon_threadsafe(self._changed)

    def release(self) -> None:
        with self._signalling:
            if self.held and not self._closed:
                self.held = False
                self._loop.call_soon_threadsafe(self._changed)

    async def close(self) -> None:
        """Leaves the VM as it is. Whoever next pauses or resumes it also thaws it."""
        with self._signalling:
            self._closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _changed(self) -> None:
        async def follow() -> None:
            try:
                await self._match()
            except DriverError as error:
                log.warning("cannot pause or resume a held VM", vm=self._vm.id, cause=str(error))

        if not self._closed:
            log.warning(
                "a VM is held for lack of disk" if self.held else "a hold ended", vm=self._vm.id
            )
            self._tasks.add(task := asyncio.create_task(follow()))
            task.add_done_callback(self._tasks.discard)
            self._on_change()

    async def _match(self) -> None:
        async with self._switching:
            if self._wanted and not self.held:
                self.stopped = False
                with self._thawing():
                    await self._vm.resume()
                self.on_switch(True)
                if self._wanted:
                    self._agent.resumed()
            else:
                self._agent.paused(calls_wait=self._wanted)
                if not self.stopped:
                    await self._stop()

    async def _stop(self) -> None:
        with self._thawing():
            await self._vm.pause()
        with self._signalling:
            self.stopped = True
            self._vm.thaw()
        self.on_switch(False)

    @contextmanager
    def _thawing(self) -> Iterator[None]:
        """Lets the VMM run for the block, unless it goes on writing under a hold.

        A VMM finishes the requests that it has taken before it pauses. A sound guest's are no
        larger than its memory.
        """
        most: int | None = None
        timer: asyncio.TimerHandle

        def thaw() -> None:
            nonlocal timer, most
            if self.held:
                written = self._vm.written_bytes()
                most = most or written + self._memory_bytes
                if written > most:
                    return
            with self._signalling:
                self._thaw_time = time.monotonic()
                self._vm.thaw()
            timer = self._loop.call_later(_THAW_SECONDS, thaw)

        thaw()
        try:
            yield
        finally:
            timer.cancel()
            self._thaw_time = 0.0
