"""A sandbox's side of being paused for lack of disk: who is told, and what its callers get."""

import asyncio
from contextlib import suppress
from pathlib import Path

import structlog

from sandmesh_common.disk_errors import held_for_disk
from sandmesh_worker import limits
from sandmesh_worker.sandbox.status import Status
from sandmesh_worker.sandbox.worker import Worker

log = structlog.get_logger()


class Hold:
    """Records a hold, for the controller and for the next worker.

    The sandbox's record still says that it runs, since that is what its owner wants.
    """

    def __init__(self, worker: Worker, folder: Path, status: Status) -> None:
        self._worker = worker
        self._status = status
        # Empty, so that it needs no block of a full disk.
        self._marker = folder / "held"
        self._ended = asyncio.Event()

    def is_recorded(self) -> bool:
        return self._marker.exists()

    def note(self, held: bool) -> None:
        # Without its marker, the next worker finds out for itself.
        with suppress(OSError):
            if held:
                self._marker.touch()
            else:
                self._marker.unlink()
        if held == self._status.held:
            return
        log.info("a sandbox's hold changed", sandbox=self._status.record.id, held=held)
        self._status.held, self._status.agent_ready = held, False
        self._status.touch()
        if held:
            self._ended.clear()
        else:
            self._ended.set()
        self._worker.report_now.set()

    async def wait_out(self) -> None:
        """Waits a moment for a hold to end, and raises `DISK_FULL` if it does not."""
        if self._status.held:
            try:
                await asyncio.wait_for(self._ended.wait(), limits.HOLD_WAIT_SECONDS)
            except TimeoutError:
                use = self._worker.capacity.disk.use
                raise held_for_disk(self._status.record.id, use) from None
