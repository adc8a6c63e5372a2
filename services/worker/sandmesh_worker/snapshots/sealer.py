"""Makes new snapshots' checksums in the background, so that no suspend or fork waits for them."""

import asyncio
import threading
from concurrent.futures import CancelledError
from contextlib import suppress

import structlog

from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.storage.snapshots import LocalSnapshot, Relatives

log = structlog.get_logger()


class Sealer:
    """Seals a few snapshots at a time. What it does not finish is left for the next worker."""

    def __init__(self) -> None:
        self._jobs: dict[asyncio.Task[None], tuple[str, threading.Event]] = {}
        self._turns = asyncio.Semaphore(limits.SEALS_AT_ONCE)

    def start(self, snapshot: LocalSnapshot, relatives: Relatives) -> None:
        stop = threading.Event()
        task = asyncio.create_task(self._seal(snapshot, relatives, stop))
        self._jobs[task] = snapshot.id, stop
        task.add_done_callback(self._jobs.pop)

    def stop(self, snapshot_id: str) -> None:
        for sealing, stop in self._jobs.values():
            if sealing == snapshot_id:
                stop.set()

    async def wait(self, seconds: float | None = None) -> None:
        if self._jobs:
            await asyncio.wait(self._jobs, timeout=seconds)

    async def close(self) -> None:
        await self.wait(limits.LAST_SEALS_SECONDS)
        for _, stop in self._jobs.values():
            stop.set()
        await self.wait()

    async def _seal(
        self, snapshot: LocalSnapshot, relatives: Relatives, stop: threading.Event
    ) -> None:
        def seal() -> None:
            with relatives.opened, suppress(CancelledError):
                snapshot.seal(relatives, stop)

        async with self._turns:
            try:
                await in_thread(seal)
            except OSError as error:
                if not stop.is_set():
                    log.warning("cannot seal a snapshot", snapshot=snapshot.id, cause=str(error))
