"""The archive of a worker that shares a bucket with others. Its own folder is then only a cache."""

import time
from collections.abc import Collection, Iterable
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.internal.v1.worker_pb2 import ListStoreResponse
from sandmesh_common.settings.store import StoreSettings
from sandmesh_common.stored_names import folder_of
from sandmesh_worker import limits
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.drivers.interface import Vm
from sandmesh_worker.snapshots.archive import Archive
from sandmesh_worker.snapshots.memory_images import MemoryImages
from sandmesh_worker.storage import remote_snapshot, sparse
from sandmesh_worker.storage.artifacts import Artifacts
from sandmesh_worker.storage.bucket import Bucket
from sandmesh_worker.storage.built_templates import BuiltTemplates
from sandmesh_worker.storage.eviction import Cached, surplus
from sandmesh_worker.storage.folder_store import FolderStore
from sandmesh_worker.storage.records import SnapshotInfo, VmInfo
from sandmesh_worker.storage.remote_snapshot import SNAPSHOTS, RemoteSnapshot
from sandmesh_worker.storage.shared_objects import HOLDS, SharedObjects, parse_hold
from sandmesh_worker.storage.snapshots import Manifest, SnapshotReader, Snapshots
from sandmesh_worker.vm.machine import Launcher


class SharedArchive(Archive):
    """An `Archive` that uploads each snapshot to the bucket, and downloads on demand."""

    shared = True

    def __init__(
        self,
        snapshots: Snapshots,
        built: BuiltTemplates,
        images: MemoryImages,
        launcher: Launcher,
        settings: StoreSettings,
        bucket: Bucket,
        scratch: Path,
    ) -> None:
        super().__init__(snapshots, built, images, launcher.driver, settings.store_url)
        self._assets = launcher.assets
        self._root = bucket
        self._secret = b""
        self._max_bytes = settings.store_cache_mib << 20
        self._artifacts = Artifacts(
            scratch, launcher.assets, images.boot_snapshots, launcher.driver.vmms
        )
        # When this process last used each template, and each snapshot that it knows to be whole.
        self._used: dict[str, float] = {}
        self._whole: set[str] = set()

    @property
    def _bucket(self) -> Bucket:
        if not self._secret:
            raise ServiceError(Reason.UNAVAILABLE, "the worker has yet to hear from a controller")
        return self._root.below(folder_of(self._secret))

    @property
    def _objects(self) -> SharedObjects:
        return SharedObjects(self._bucket, self._secret)

    @property
    def _cache(self) -> FolderStore:
        return self.snapshots.store

    @property
    def fetching(self) -> bool:
        return bool(self._artifacts.downloads)

    @property
    def recent(self) -> list[str]:
        return sorted(super().recent, key=lambda each: self._used.get(each, 0), reverse=True)

    def join(self, store_secret: bytes) -> None:
        self._secret = store_secret

    def reader(self, snapshot_id: str, key: bytes) -> SnapshotReader:
        return SnapshotReader(self._remote(snapshot_id, key))

    async def find(self, snapshot_id: str, key: bytes) -> SnapshotInfo | None:
        if await in_thread(remote_snapshot.is_committed, self._bucket, snapshot_id):
            reader = self.reader(snapshot_id, key)
            return self.describe(await in_thread(reader.manifest, snapshot_id))
        # A worker may have died between its own copy and the bucket's.
        await self._evict(snapshot_id)
        return None

    async def prepare(self, snapshot_id: str, vm_info: VmInfo, vm: Vm) -> None:
        needs = self._artifacts.needs_of_snapshot(vm_info.boot_spec, vm_info.boot_snapshot_id)
        needs |= await self._artifacts.needs_of_vmm(vm.compatibility)
        await self._artifacts.publish(self._objects, snapshot_id, needs)

    async def fetch(self, snapshot_id: str, key: bytes) -> Manifest:
        await self._artifacts.downloads.run(snapshot_id, lambda: self._fetch(snapshot_id, key))
        return await super().fetch(snapshot_id, key)

    async def fetch_template(self, digest: str) -> None:
        self._used[digest] = time.time()
        if digest not in self._assets.templates or not await self._assets.is_intact(digest):
            await self._artifacts.fetch_template(self._objects, digest)

    async def publish_template(self, build_id: str, digest: str) -> None:
        self._used[digest] = time.time()
        await self._artifacts.publish(
            self._objects, build_id, self._artifacts.needs_of_template(digest)
        )

    async def delete(self, snapshot_id: str) -> None:
        # In this order, so that whatever is left shows in a report or a listing.
        await in_thread(remote_snapshot.delete, self._bucket, snapshot_id)
        await in_thread(self._objects.release, snapshot_id)
        await self._evict(snapshot_id)

    async def list_store(self, page_token: str) -> ListStoreResponse:
        """Lists one page of the bucket's snapshots and templates, for garbage collection.

        It lists the holds and then the folders, since an upload that was given up may have no hold.
        """
        section, _, token = (page_token or HOLDS).partition("/")
        holds = f"{section}/" == HOLDS
        prefix = HOLDS if holds else SNAPSHOTS
        page = await in_thread(self._bucket.page, prefix, token, by_folder=not holds)
        last = SNAPSHOTS if holds else ""
        listed = ListStoreResponse(
            next_page_token=prefix + page.next_token if page.next_token else last
        )
        found = [parse_hold(key) for key in page.keys if holds]
        for holder, names in found + [(folder.split("/")[1], []) for folder in page.folders]:
            # A snapshot may have several holds, which are listed together.
            if is_id(holder, "snp") and [holder] != listed.snapshot_ids[-1:]:
                listed.snapshot_ids.append(holder)
            elif is_id(holder, "bld") and names:
                listed.templates.add(build_id=holder, name=names[0])
        return listed

    async def release_template(self, build_id: str, name: str) -> None:
        await in_thread(self._objects.release, build_id, name)

    async def sweep(self) -> None:
        await in_thread(self._objects.sweep)

    def trim(
        self,
        in_use: Collection[str],
        vm_infos: Iterable[VmInfo],
        needed: Collection[str],
        wanted: Collection[str],
        *,
        disk_is_short: bool,
    ) -> tuple[set[str], list[Path]]:
        """Evicts from the cache. Returns the templates to keep, and the folders to remove."""
        templates, sizes = self._assets.templates, _Sizes()
        oldest = time.time() - limits.SPARE_TEMPLATE_SECONDS
        for name in [name for name, used in self._used.items() if used < oldest]:
            if name not in templates and name not in self.manifests:
                del self._used[name]

        def disk_of(digest: str) -> dict[str, int]:
            disk = templates[digest].disk if digest in templates else ""
            return {disk: sizes[self._assets.file(disk)]} if self._assets.has_file(disk) else {}

        spare = {
            digest: Cached(digest, self._used.get(digest, 0), disk_of(digest))
            for digest in templates.keys() - needed
            if digest in wanted or self._used.get(digest, 0) >= oldest
        }
        entries, unreadable = list(spare.values()), set()
        for snapshot_id, manifest in self.manifests.items():
            if snapshot_id in in_use or snapshot_id in self._artifacts.downloads:
                continue
            if manifest is None:
                unreadable.add(snapshot_id)
                continue
            image = sizes[self._images.unpacked(snapshot_id).folder]
            pieces = {snapshot_id: manifest.size_bytes + image} | disk_of(
                manifest.boot_spec.template
            )
            if boot_snapshot := self._images.boot_snapshots.by_id.get(
                manifest.boot_snapshot_id or ""
            ):
                pieces[boot_snapshot.manifest.id] = sizes[boot_snapshot.folder]
            used = self._used.get(snapshot_id, manifest.create_time)
            entries.append(Cached(snapshot_id, used, pieces))
        free = [disk for digest in needed for disk in disk_of(digest)]
        free += [vm_info.boot_snapshot_id for vm_info in vm_infos if vm_info.boot_snapshot_id]
        max_bytes = 0 if disk_is_short else self._max_bytes
        unwanted = unreadable | surplus(entries, free, max_bytes, limits.MAX_CACHED)
        folders = []
        for snapshot_id in unwanted - spare.keys():
            self._forget(snapshot_id)
            folders.append(self._cache.retire(snapshot_id))
        # A built-in template may not be in the bucket.
        built_in = {each for each in wanted if each in templates and not templates[each].built}
        return {*needed, *built_in, *(spare.keys() - unwanted)}, list(filter(None, folders))

    async def _make_durable(self, manifest: Manifest, key: bytes) -> None:
        try:
            await in_thread(self._remote(manifest.id, key).upload, manifest, self._cache)
        except BaseException:
            await self._evict(manifest.id)
            raise
        self._whole.add(manifest.id)

    async def _fetch(self, snapshot_id: str, key: bytes) -> None:
        self._used[snapshot_id] = time.time()
        manifest = self.manifests.get(snapshot_id)
        if manifest and snapshot_id not in self._whole:
            whole = await in_thread(remote_snapshot.is_whole, manifest, self._cache)
            manifest = manifest if whole else None
        if manifest is None:
            manifest = await in_thread(self.reader(snapshot_id, key).manifest, snapshot_id)
            self._images.check_compatible(manifest)
            await in_thread(self._remote(snapshot_id, key).download, manifest, self._cache)
            self.manifests[snapshot_id] = manifest
        self._whole.add(snapshot_id)
        await self._artifacts.fetch_boot_files(self._objects, manifest.boot_spec)
        await self._artifacts.fetch_vmm(self._objects, manifest.origin.compatibility)
        if manifest.boot_snapshot_id:
            await self._artifacts.fetch_boot_snapshot(
                self._objects, manifest.boot_snapshot_id, manifest.boot_snapshot_digest
            )

    def _remote(self, snapshot_id: str, key: bytes) -> RemoteSnapshot:
        if not key:
            raise ServiceError(Reason.INTERNAL, f"no key came with snapshot {snapshot_id}")
        return RemoteSnapshot(self._bucket, key)

    def _forget(self, snapshot_id: str) -> None:
        self.manifests.pop(snapshot_id, None)
        self._whole.discard(snapshot_id)

    async def _evict(self, snapshot_id: str) -> None:
        self._forget(snapshot_id)
        await in_thread(self._cache.delete, snapshot_id)


class _Sizes(dict[Path, int]):
    """A cache of the disk space that each path takes."""

    def __missing__(self, path: Path) -> int:
        return self.setdefault(path, sparse.allocated_bytes(path))
