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
from sandmesh_worker.snapshots.memory_images import Images
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY
from sandmesh_worker.storage.built_templates import BuiltTemplates
from sandmesh_worker.storage.records import Housing, Stored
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
    """With only a folder, there is nothing to fetch or publish, and keys are not used."""

    shared = False

    def __init__(
        self,
        snapshots: Snapshots,
        built: BuiltTemplates,
        images: Images,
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
        """For single parts of a snapshot, without the rest or what it refers to."""
        return self.snapshots

    async def fetch(self, snapshot_id: str, key: bytes) -> Manifest:
        """Returns when `snapshots` can read it, and all that it refers to is on this worker."""
        return await in_thread(self.snapshots.manifest, snapshot_id)

    async def fetch_template(self, digest: str) -> None:
        """Brings a template to this worker, if the store has it."""

    async def publish_template(self, build_id: str, digest: str) -> None:
        """Returns when every worker of the store can fetch the template."""
        self.built.add(digest, build_id)

    async def prepare(self, snapshot_id: str, housing: Housing, vm: Vm) -> None:
        """Stores what a snapshot will refer to. It comes before `commit`, while the guest runs."""

    async def find(self, snapshot_id: str, key: bytes) -> Stored | None:
        manifest = self.manifests.get(snapshot_id)
        return self.describe(manifest) if manifest else None

    @property
    def recent(self) -> list[str]:
        return sorted(self.manifests, reverse=True)

    def describe(self, manifest: Manifest) -> Stored:
        return Stored(
            id=manifest.id,
            size_bytes=manifest.size_bytes,
            store_id=self.store_id,
            compatibility=manifest.origin.compatibility,
        )

    @asynccontextmanager
    async def staging(self, sandbox_folder: Path) -> AsyncIterator[Path]:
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
        housing: Housing,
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
            ancestor=self._images.unpacked(housing.snapshot_id) if housing.snapshot_id else None,
            disk=staging / DISK if runs_on else disk,
            output=staging / OUTPUT,
            network=network,
        )

    async def commit(
        self,
        snapshot_id: str,
        key: bytes,
        sandbox_id: str,
        housing: Housing,
        vm: Vm,
        capture: Capture,
    ) -> Stored:
        base = self._images.bases.bases.get(housing.base_id or "")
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
            build=housing.build,
            base_id=housing.base_id,
            base_digest=base.manifest.digest if base else "",
            device_bytes=capture.saved.device_state.stat().st_size,
            parts={},
        )

        async def store() -> Stored:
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
        return await to_completion(store())

    async def delete(self, snapshot_id: str) -> None:
        await in_thread(self.snapshots.store.delete, snapshot_id)
        self.manifests.pop(snapshot_id, None)

    async def _make_durable(self, manifest: Manifest, key: bytes) -> None:
        """Follows the commit to this worker's folder."""
