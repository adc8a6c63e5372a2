"""Makes new snapshots' checksums in the background, so that no suspend or fork waits for them."""

import asyncio
import threading
from concurrent.futures import CancelledError
from contextlib import suppress

import structlog

from sandmesh._backoff import Backoff
from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.storage.snapshots import LocalSnapshot, Relatives

log = structlog.get_logger()


class Sealer:
    """Seals a few snapshots at a time. What it does not finish is left for the next worker."""

    def __init__(self) -> None:
        self._jobs: dict[asyncio.Task[None], tuple[str, threading.Event]] = {}
        self._hurry = asyncio.Event()
        self._turns = asyncio.Semaphore(limits.SEALS_AT_ONCE)

    def start(self, snapshot: LocalSnapshot, relatives: Relatives) -> None:
        if len(self._jobs) >= limits.MAX_SEALS_WITH_RELATIVES:
            relatives.opened.close()
            relatives = Relatives()
        stop = threading.Event()
        task = asyncio.create_task(self._seal(snapshot, relatives, stop))
        self._jobs[task] = snapshot.id, stop
        task.add_done_callback(self._jobs.pop)
        task.add_done_callback(lambda _: relatives.opened.close())

    def stop(self, snapshot_id: str) -> None:
        for task, (sealing, stop) in self._jobs.items():
            if sealing == snapshot_id:
                stop.set()
                task.cancel()

    async def wait(self, seconds: float | None = None) -> None:
        """Has those that are put off begin now, and waits for all."""
        if self._jobs:
            self._hurry.set()
            await asyncio.wait(self._jobs, timeout=seconds)
            self._hurry.clear()

    async def close(self) -> None:
        await self.wait(limits.LAST_SEALS_SECONDS)
        for snapshot_id, _ in self._jobs.values():
            self.stop(snapshot_id)
        await self.wait()

    async def _seal(
        self, snapshot: LocalSnapshot, relatives: Relatives, stop: threading.Event
    ) -> None:
        def seal() -> None:
            with suppress(CancelledError):
                snapshot.seal(relatives, stop)

        with suppress(TimeoutError):
            await asyncio.wait_for(self._hurry.wait(), limits.SEAL_DELAY_SECONDS)
        for delay in Backoff(*limits.SEAL_RETRY_SECONDS):
            try:
                async with self._turns:
                    await in_thread(seal)
                return
            except OSError as error:
                log.warning("cannot seal a snapshot yet", snapshot=snapshot.id, cause=str(error))
            await asyncio.sleep(delay)
