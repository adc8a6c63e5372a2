"""The parts of this worker that all of its sandboxes and builds share."""

import asyncio
from collections.abc import Coroutine, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import structlog

from sandmesh_worker.snapshots.archive import Archive
from sandmesh_worker.snapshots.memory_images import MemoryImages
from sandmesh_worker.storage.assets import Platform
from sandmesh_worker.storage.built_in_templates import BuiltInTemplates
from sandmesh_worker.vm.capacity import Capacity
from sandmesh_worker.vm.machine import Launcher
from sandmesh_worker.vm.pool import Pool

log = structlog.get_logger()

Result = TypeVar("Result")


@dataclass
class Worker:
    """Holds the shared parts, and owns the tasks that outlive a call."""

    launcher: Launcher
    images: MemoryImages
    archive: Archive
    built_in: BuiltInTemplates
    capacity: Capacity
    pool: Pool
    # What new boots use. A snapshot keeps the one that it was booted on.
    platform: Platform
    # The digest of this release's `base`.
    base_template: str
    versions: Iterator[int]
    # Set when the controller should hear from this worker without waiting for the next report.
    report_now: asyncio.Event = field(default_factory=asyncio.Event)
    # The template of each sandbox whose disk is being compared.
    comparing: list[str] = field(default_factory=list)
    _tasks: set[asyncio.Task[Any]] = field(default_factory=set)

    async def fetch_template(self, digest: str) -> None:
        """Brings a template into the library, from the asset cache or the store."""
        await self.built_in.fetch(digest)
        await self.archive.fetch_template(digest)

    def spawn(self, work: Coroutine[None, None, Result]) -> asyncio.Task[Result]:
        """Runs work that outlives the call that asked for it, but not the worker."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._reap)
        return task

    async def cancel_tasks(self) -> None:
        while self._tasks:
            for task in self._tasks:
                task.cancel()
            await asyncio.wait(self._tasks)

    def _reap(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and (error := task.exception()):
            log.info("an order failed", error=str(error))
