"""Collects the worker's garbage, drops its caches when disk is short, and measures that disk."""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from typing import NoReturn

import structlog

from sandmesh_common.settings.services import WorkerServiceSettings
from sandmesh_guest.assets import prune_cache
from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.disk_use import describe, measure_disk
from sandmesh_worker.gc import collect
from sandmesh_worker.sandbox.registry import Registry
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage.assets import BootSpec
from sandmesh_worker.storage.usage import Usage
from sandmesh_worker.templates.builder import Builder

log = structlog.get_logger()

# An imported image in the build cache is kept as a template.
_PRUNABLE = ("build_cache", "store_cache", "boot_snapshots", "templates")


class Housekeeping:
    """The worker's garbage collection and disk accounting, by timer and on demand."""

    def __init__(
        self,
        settings: WorkerServiceSettings,
        worker: Worker,
        registry: Registry,
        builder: Builder,
        default: BootSpec,
    ) -> None:
        # What the controller may yet ask for. Until it has said, nothing can be collected.
        self.wanted_templates: Collection[str] | None = None
        self._settings = settings
        self._worker = worker
        self._registry = registry
        self._builder = builder
        self._default = default
        self._disk = worker.capacity.disk
        self._collecting, self._measuring = asyncio.Lock(), asyncio.Lock()
        # What was free at the last measurement, and when the next may begin unasked.
        self._measured_free: int | None = None
        self._measure_time = 0.0
        self._disk.make_room = self._make_room

    async def keep_collecting(self) -> NoReturn:
        while True:
            await self._collect(drop_caches=self._is_short())
            await asyncio.sleep(limits.COLLECT_EVERY_SECONDS)

    async def keep_measuring(self) -> NoReturn:
        """Keeps `DiskSpace.use` current, while so little is spare that something may be refused."""
        while True:
            capacity = self._worker.capacity
            if capacity.disk.room().admissible >> 20 < capacity.total.memory_mib:
                await self._measure_if_changed()
            await asyncio.sleep(limits.DISK_LOOK_SECONDS[1])

    async def measure(self) -> Usage:
        async with self._measuring:
            began, free = time.monotonic(), self._disk.room().free
            owners = self._snapshot_owners()
            usage = await in_thread(measure_disk, self._settings, self._disk.volume, owners)
            self._measure_time = began + (time.monotonic() - began) / limits.MEASURING_SHARE
            self._measured_free, self._disk.use = free, describe(usage.by_kind)
            return usage

    async def prune(self) -> Counter[str]:
        """Drops every cache, and returns the bytes that this freed of each kind."""
        before = (await self.measure()).by_kind
        await self._collect(drop_caches=True)
        after = (await self.measure()).by_kind
        self._worker.report_now.set()
        freed = Counter({kind: before[kind] - after[kind] for kind in _PRUNABLE})
        freed["asset_cache"] = await in_thread(
            prune_cache, self._settings.cache, unused_seconds=limits.PRUNE_ASSETS_AFTER_SECONDS
        )
        return +freed

    def _is_short(self) -> bool:
        return self._worker.capacity.disk.room().admissible >> 20 < limits.DROP_CACHES_BELOW_MIB

    async def _make_room(self) -> None:
        await self._collect(drop_caches=True)
        await self._measure_if_changed()

    async def _measure_if_changed(self) -> None:
        last, free = self._measured_free, self._disk.room().free
        changed = last is None or abs(free - last) >= limits.REMEASURE_BYTES
        if changed and time.monotonic() >= self._measure_time and not self._measuring.locked():
            try:
                await self.measure()
            except OSError as error:
                log.error("cannot measure the disk", exc_info=error)
            if self._is_short():
                self._worker.report_now.set()

    async def _collect(self, *, drop_caches: bool) -> None:
        async with self._collecting:
            if self.wanted_templates is None:
                return
            try:
                await self._builder.collect(drop_cache=drop_caches)
                await collect(
                    self._worker,
                    self._registry,
                    self._default,
                    self.wanted_templates,
                    self._builder.needed_templates,
                    drop_caches=drop_caches,
                    building=bool(self._builder.known),
                )
            except OSError as error:
                log.error("cannot collect unused files", exc_info=error)

    def _snapshot_owners(self) -> dict[str, str]:
        """By snapshot, the sandbox that was suspended in it and still needs it."""
        owners, manifests = {}, self._worker.archive.manifests
        for sandbox in self._registry:
            stored, vm_info = sandbox.record.suspended_in, sandbox.record.vm_info
            snapshot_id = stored.id if stored else vm_info and vm_info.snapshot_id
            manifest = manifests.get(snapshot_id or "")
            if manifest and manifest.sandbox_id == sandbox.id:
                owners[manifest.id] = sandbox.id
        return owners
