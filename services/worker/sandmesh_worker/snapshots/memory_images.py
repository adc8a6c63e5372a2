"""The memory images that VMs are restored from, made when first needed and collected after."""

import asyncio
import os
import shutil
import time
from collections.abc import Collection, Hashable
from contextlib import AsyncExitStack
from pathlib import Path
from weakref import WeakValueDictionary

import structlog

from sandmesh_common.compatibility import obstacle_to_restore
from sandmesh_guest.assets import make_writable_disk
from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.drivers.interface import MemoryImage
from sandmesh_worker.failures import unrestorable
from sandmesh_worker.guest import Processes
from sandmesh_worker.guest.commands import Commands
from sandmesh_worker.network.egress import DENY_ALL
from sandmesh_worker.storage import working_set
from sandmesh_worker.storage.assets import BootSpec
from sandmesh_worker.storage.boot_snapshots import (
    DEVICES,
    DISK,
    MEMORY,
    BootSnapshot,
    BootSnapshotLibrary,
)
from sandmesh_worker.storage.manifest import Manifest, SnapshotReader
from sandmesh_worker.storage.snapshots import LocalSnapshot
from sandmesh_worker.threads import to_completion
from sandmesh_worker.vm.capacity import Capacity
from sandmesh_worker.vm.machine import Launcher
from sandmesh_worker.vm.start_command import bring_up, warm_up_kernel

log = structlog.get_logger()

_TEMPLATE_HOSTNAME = "template"


class MemoryImages:
    """Makes boot snapshots and unpacks snapshots, each once for all the VMs that map it."""

    def __init__(
        self,
        folder: Path,
        launcher: Launcher,
        boot_snapshots: BootSnapshotLibrary,
        capacity: Capacity,
    ) -> None:
        self.boot_snapshots = boot_snapshots
        self._folder = folder
        self._launcher = launcher
        self._capacity = capacity
        # Whoever comes second waits for the first, and shares its pages.
        self._locks: WeakValueDictionary[Hashable, asyncio.Lock] = WeakValueDictionary()
        # When each unpacked snapshot was last asked for.
        self._unpacked: dict[str, float] = {}
        # These were never flushed. A live VM's jail has its own link to the one that it maps.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(mode=0o700)

    async def boot_snapshot(self, boot_spec: BootSpec, *, device_bytes: int = 0) -> BootSnapshot:
        """Returns an intact boot snapshot for `boot_spec`, and boots one if there is none.

        With `device_bytes`, its writable device goes on past the end of its filesystem.
        """
        boot_key = self._launcher.driver.boot_key
        async with self._locks.setdefault(boot_spec, asyncio.Lock()):
            while boot_snapshot := self.boot_snapshots.find(boot_spec, boot_key):
                if boot_snapshot.intact or await in_thread(boot_snapshot.verify):
                    return boot_snapshot
                log.error(
                    "a boot snapshot is damaged; making another", base=boot_snapshot.manifest.id
                )
            with self.boot_snapshots.drafting() as draft:
                await self._boot_and_save(boot_spec, draft, device_bytes)
                # Whatever is committed must be listed, or nothing would collect it.
                return await to_completion(self._commit(draft, boot_spec, boot_key))

    async def image_of(self, manifest: Manifest, snapshot: SnapshotReader) -> MemoryImage:
        """Returns a snapshot's checked memory image: its own files, if a jail can link them."""
        self.check_compatible(manifest)
        if isinstance(snapshot, LocalSnapshot) and snapshot.is_on_filesystem_of(self._folder):
            await in_thread(snapshot.check, MEMORY, DEVICES)
            folder = snapshot.folder
            # Not awaited: it runs while the VMM starts.
            asyncio.get_running_loop().run_in_executor(None, working_set.read_ahead, folder)
        else:
            folder = await self._unpack(manifest, snapshot)
        return MemoryImage(folder / DEVICES, folder / MEMORY, manifest.origin.compatibility)

    def boot_snapshot_of(self, manifest: Manifest) -> BootSnapshot | None:
        found = manifest.boot_snapshot_id
        return self.boot_snapshots.get(found) if found else None

    async def _unpack(self, manifest: Manifest, snapshot: SnapshotReader) -> Path:
        folder = self._folder / manifest.id
        async with self._locks.setdefault(manifest.id, asyncio.Lock()):
            if manifest.id not in self._unpacked:
                boot_snapshot = self.boot_snapshot_of(manifest)
                room = await in_thread(snapshot.room_for, MEMORY)
                async with self._capacity.reserving(room, "start the sandbox"):
                    folder.mkdir(mode=0o700)
                    try:
                        await in_thread(snapshot.restore_memory, manifest, boot_snapshot, folder)
                    except BaseException:
                        await remove_folder(folder)
                        raise
            self._unpacked[manifest.id] = time.monotonic()
        return folder

    def retire_unpacked(self, in_use: Collection[str], stored: Collection[str]) -> list[Path]:
        """Takes idle images out of use, and returns their folders for the caller to remove."""
        recent = time.monotonic() - limits.RECENT_SECONDS
        retired = []
        for snapshot_id, used in list(self._unpacked.items()):
            if snapshot_id not in in_use and (snapshot_id not in stored or used < recent):
                del self._unpacked[snapshot_id]
                folder = self._folder / snapshot_id
                retired.append(folder.rename(self._folder / f".retired-{snapshot_id}"))
        return retired

    async def _commit(self, draft: Path, boot_spec: BootSpec, boot_key: str) -> BootSnapshot:
        boot_snapshot = await in_thread(self.boot_snapshots.commit, draft, boot_spec, boot_key)
        self.boot_snapshots.by_id[boot_snapshot.manifest.id] = boot_snapshot
        return boot_snapshot

    def check_compatible(self, manifest: Manifest) -> None:
        driver, saved = self._launcher.driver, manifest.origin.compatibility
        if obstacle := obstacle_to_restore(saved, driver.compatibility, driver.kept_vmms()):
            raise unrestorable(obstacle)

    async def _boot_and_save(self, boot_spec: BootSpec, draft: Path, device_bytes: int) -> None:
        log.info(
            "booting a template", template=boot_spec.template, shape=boot_spec.shape.model_dump()
        )
        await in_thread(make_writable_disk, draft / DISK, boot_spec.shape.disk_mib)
        if device_bytes:
            os.truncate(draft / DISK, device_bytes)
        async with AsyncExitStack() as undo:
            undo.push_async_callback(remove_folder, draft / "output")
            processes = Processes(draft / "output", _TEMPLATE_HOSTNAME)
            slot = await self._launcher.claim_slot(undo, boot_spec.shape)
            await self._launcher.network.enforce(slot, "", DENY_ALL)
            machine = await self._launcher.launch(
                undo, boot_spec, slot, draft / DISK, None, processes
            )
            await machine.resume()
            async with machine.calling() as agent:
                await agent.prepare(self._launcher.identity(_TEMPLATE_HOSTNAME, boot_spec, {}))
                template = self._launcher.assets.template(boot_spec.template)
                await bring_up(Commands(agent, processes), template)
                await warm_up_kernel(Commands(agent, processes), template)
                await agent.warm()
            await machine.pause()
            room = await in_thread(machine.vm.unsaved_bytes)
            async with self._capacity.reserving(room, "save the booted template"):
                await machine.vm.save(draft / DEVICES, draft / MEMORY)
