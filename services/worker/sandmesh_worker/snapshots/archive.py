"""The snapshots in this worker's store, and the taking of new ones."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.drivers.interface import Driver, MemoryImage, Vm
from sandmesh_worker.guest import Processes
from sandmesh_worker.snapshots.memory_images import MemoryImages
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY
from sandmesh_worker.storage.built_templates import BuiltTemplates
from sandmesh_worker.storage.records import SnapshotInfo, VmInfo
from sandmesh_worker.storage.snapshots import (
    OUTPUT,
    Capture,
    Manifest,
    Origin,
    SnapshotReader,
    Snapshots,
)
from sandmesh_worker.threads import to_completion
from sandmesh_worker.vm.machine import Machine


class Archive:
    """Takes, finds and deletes snapshots in the worker's own folder.

    `SharedArchive` extends it for a bucket. With only a folder, there is nothing to fetch or
    publish, and keys are not used.
    """

    shared = False

    def __init__(
        self,
        snapshots: Snapshots,
        built: BuiltTemplates,
        images: MemoryImages,
        driver: Driver,
        store_id: str,
    ) -> None:
        self.store_id = store_id
        self.built = built
        self.snapshots = snapshots
        self._images = images
        self._driver = driver
        # None for a snapshot whose manifest cannot be read, and which so may need anything.
        self.manifests: dict[str, Manifest | None] = {}
        for snapshot_id in snapshots.store.list():
            try:
                self.manifests[snapshot_id] = snapshots.manifest(snapshot_id)
            except ServiceError:
                self.manifests[snapshot_id] = None

    def join(self, store_secret: bytes) -> None:
        """Learns which part of a shared store this worker uses, and how to open its objects."""

    def reader(self, snapshot_id: str, key: bytes) -> SnapshotReader:
        """A reader of single parts of a snapshot, which fetches nothing else."""
        return self.snapshots

    async def fetch(self, snapshot_id: str, key: bytes) -> Manifest:
        """Returns when `snapshots` can read it, and all that it refers to is on this worker."""
        return await in_thread(self.snapshots.manifest, snapshot_id)

    async def fetch_template(self, digest: str) -> None:
        """Brings a template to this worker, if the store has it."""

    async def publish_template(self, build_id: str, digest: str) -> None:
        """Returns when every worker of the store can fetch the template."""
        self.built.add(digest, build_id)

    async def prepare(self, snapshot_id: str, vm_info: VmInfo, vm: Vm) -> None:
        """Stores what a snapshot will refer to. It comes before `commit`, while the guest runs."""

    async def find(self, snapshot_id: str, key: bytes) -> SnapshotInfo | None:
        """Describes the snapshot, if it has been committed."""
        manifest = self.manifests.get(snapshot_id)
        return self.describe(manifest) if manifest else None

    @property
    def recent(self) -> list[str]:
        """The ids of the snapshots on this worker, the latest first."""
        return sorted(self.manifests, reverse=True)

    def describe(self, manifest: Manifest) -> SnapshotInfo:
        return SnapshotInfo(
            id=manifest.id,
            size_bytes=manifest.size_bytes,
            store_id=self.store_id,
            compatibility=manifest.origin.compatibility,
        )

    @asynccontextmanager
    async def staging(self, sandbox_folder: Path) -> AsyncIterator[Path]:
        """Yields an empty folder for a capture, and removes it afterwards."""
        folder = sandbox_folder / "staging"
        await remove_folder(folder)
        folder.mkdir(mode=0o700)
        try:
            yield folder
        finally:
            await remove_folder(folder)

    async def capture(
        self,
        staging: Path,
        machine: Machine,
        vm_info: VmInfo,
        processes: Processes,
        disk: Path,
        network: bytes,
        *,
        runs_on: bool,
    ) -> Capture:
        """Saves a paused machine. Its disk is copied only if it may run before the commit."""
        saved = MemoryImage(staging / DEVICES, staging / MEMORY)
        changed = await machine.vm.save(saved.device_state, saved.memory)
        # The agent keeps whatever the logs have not acknowledged, so together they lose nothing.
        await processes.export(staging / OUTPUT)
        if runs_on:
            await in_thread(sparse.clone, disk, staging / DISK)
        return Capture(
            saved=saved,
            changed=changed,
            ancestor=self._images.unpacked(vm_info.snapshot_id) if vm_info.snapshot_id else None,
            disk=staging / DISK if runs_on else disk,
            output=staging / OUTPUT,
            network=network,
        )

    async def commit(
        self,
        snapshot_id: str,
        key: bytes,
        sandbox_id: str,
        vm_info: VmInfo,
        vm: Vm,
        capture: Capture,
    ) -> SnapshotInfo:
        """Writes a capture to the store as a snapshot, and returns when it is durable."""
        boot_snapshot = self._images.boot_snapshots.by_id.get(vm_info.boot_snapshot_id or "")
        draft = Manifest(
            id=snapshot_id,
            sandbox_id=sandbox_id,
            create_time=time.time(),
            origin=Origin(
                driver=self._driver.name,
                driver_version=vm.version,
                compatibility=vm.compatibility,
                host=os.uname().nodename,
            ),
            boot_spec=vm_info.boot_spec,
            boot_snapshot_id=vm_info.boot_snapshot_id,
            boot_snapshot_digest=boot_snapshot.manifest.digest if boot_snapshot else "",
            device_bytes=capture.saved.device_state.stat().st_size,
            parts={},
        )

        async def write() -> SnapshotInfo:
            try:
                manifest = await in_thread(self.snapshots.commit, draft, capture)
            except FileNotFoundError as error:
                raise ServiceError(
                    Reason.INTERNAL, f"the snapshot store is unavailable: {error.strerror}"
                ) from error
            await self._make_durable(manifest, key)
            self.manifests[snapshot_id] = manifest
            return self.describe(manifest)

        # Whatever reaches the store must be reported, or nothing would ever collect it.
        return await to_completion(write())

    async def delete(self, snapshot_id: str) -> None:
        await in_thread(self.snapshots.store.delete, snapshot_id)
        self.manifests.pop(snapshot_id, None)

    async def _make_durable(self, manifest: Manifest, key: bytes) -> None:
        """Copies a snapshot from this worker's folder to the store, if that is elsewhere."""
