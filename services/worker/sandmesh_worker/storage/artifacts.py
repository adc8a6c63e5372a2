"""Moves boot snapshots, VMMs, kernels and templates between a worker's libraries and a bucket."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Collection, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from sandmesh_common.compatibility import Compatibility
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import sync_path
from sandmesh_common.host.volume import has_reflinks
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.documents import DamagedError, NewerFormatError
from sandmesh_worker.drivers.library import MANIFEST, VmmLibrary
from sandmesh_worker.storage import layers, sparse
from sandmesh_worker.storage.assets import AssetLibrary, BootSpec, Template, has_digest
from sandmesh_worker.storage.boot_snapshots import BOOT_SNAPSHOT_FILES, BootSnapshotLibrary
from sandmesh_worker.storage.parts import USUAL_COMPRESSION
from sandmesh_worker.storage.shared_objects import SharedObjects
from sandmesh_worker.storage.single_flight import SingleFlight

Checked = TypeVar("Checked")
# By digest, the files of each object.
Needs = dict[str, Mapping[str, Path]]

_FILE = "file"


class Artifacts:
    """Uploads and downloads what snapshots refer to, each object once at a time."""

    def __init__(
        self,
        scratch: Path,
        assets: AssetLibrary,
        boot_snapshots: BootSnapshotLibrary,
        vmms: VmmLibrary,
        reserving: Callable[[int, str], AbstractAsyncContextManager[None]],
    ) -> None:
        self.downloads = SingleFlight()
        self._uploads = SingleFlight()
        self._scratch = scratch
        self._assets = assets
        self._boot_snapshots = boot_snapshots
        self._vmms = vmms
        self._reserving = reserving
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(mode=0o700, parents=True)

    def needs_of_template(self, digest: str) -> Needs:
        """The objects that a template consists of. Its own digest comes first."""
        template = self._assets.template(digest)
        files = {each: self._assets.file(each) for each in template.layers or [template.disk]}
        paths = {digest: self._assets.template_file(digest)} | files
        return {each: {_FILE: path} for each, path in paths.items()}

    def needs_of_snapshot(self, boot_spec: BootSpec, boot_snapshot_id: str | None) -> Needs:
        """The objects that a snapshot refers to, except its VMM."""
        needs = self.needs_of_template(boot_spec.template)
        needs |= {digest: {_FILE: self._assets.file(digest)} for digest in boot_spec.platform.files}
        if boot_snapshot_id:
            boot_snapshot = self._boot_snapshots.get(boot_snapshot_id)
            needs[boot_snapshot.manifest.digest] = {
                name: boot_snapshot.folder / name for name in BOOT_SNAPSHOT_FILES
            }
        return needs

    async def needs_of_vmm(self, compatibility: str) -> Needs:
        if not (digest := _vmm_digest(compatibility)):
            return {}
        if kept := await in_thread(self._vmms.find, digest):
            return {digest: {MANIFEST: kept.folder / MANIFEST, **kept.paths}}
        message = "this worker's copy of the sandbox's VMM is damaged; restart the worker"
        raise ServiceError(Reason.SNAPSHOT_CORRUPT, message)

    async def publish(self, objects: SharedObjects, holder: str, needs: Needs) -> None:
        """Uploads the objects that the bucket lacks. All stay until `holder` is released."""

        async def ensure(digest: str) -> None:
            async def upload() -> None:
                if not await in_thread(objects.has, digest):
                    await self._verify(digest)
                    await in_thread(objects.upload, digest, needs[digest])

            # Each caller looks for itself: a look that began before its hold proves nothing.
            while not await in_thread(objects.has, digest):
                await self._uploads.run(digest, upload)

        await in_thread(objects.hold, holder, needs)
        await _all(map(ensure, needs))

    async def fetch_boot_files(self, objects: SharedObjects, boot_spec: BootSpec) -> None:
        """Downloads whichever of the template, kernel, initramfs and agent this worker lacks."""
        files = (self._fetch_file(objects, digest) for digest in boot_spec.platform.files)
        await _all([self.fetch_template(objects, boot_spec.template), *files])

    async def fetch_template(self, objects: SharedObjects, digest: str) -> None:
        def check(folder: Path) -> Template:
            template = Template.read(folder / _FILE)
            if template.digest != digest:
                raise DamagedError("it does not have its digest")
            return template

        async def fetch() -> None:
            template = self._assets.templates.get(digest) or await self._download(
                objects, digest, [_FILE], check, f"template {digest}", Reason.TEMPLATE_CORRUPT
            )
            if template.layers and not self._assets.has_file(template.disk):
                await _all(self._fetch_layer(objects, each) for each in template.layers)
                await self.downloads.run(template.disk, partial(self._stack, template))
            else:
                await _all(self._fetch_file(objects, e) for e in template.layers or [template.disk])
            self._assets.add_template(template)

        if digest not in self._assets.templates or not await self._assets.is_intact(digest):
            await self.downloads.run(digest, fetch)

    async def fetch_boot_snapshot(
        self, objects: SharedObjects, boot_snapshot_id: str, digest: str
    ) -> None:
        async def fetch() -> None:
            if boot_snapshot := self._boot_snapshots.by_id.get(boot_snapshot_id):
                if await in_thread(boot_snapshot.verify):
                    return
                for folder in self._boot_snapshots.retire([boot_snapshot_id]):
                    await remove_folder(folder)
            take = partial(self._boot_snapshots.add_download, boot_snapshot_id, digest)
            self._boot_snapshots.by_id[boot_snapshot_id] = await self._download(
                objects, digest, BOOT_SNAPSHOT_FILES, take, f"boot snapshot {boot_snapshot_id}"
            )

        if (
            boot_snapshot_id not in self._boot_snapshots.by_id
            or not self._boot_snapshots.by_id[boot_snapshot_id].intact
        ):
            await self.downloads.run(digest, fetch)
        if self._boot_snapshots.get(boot_snapshot_id).manifest.digest != digest:
            message = (
                f"the boot snapshot {boot_snapshot_id} is not the one "
                "that the snapshot was made over"
            )
            raise ServiceError(Reason.SNAPSHOT_CORRUPT, message)

    async def fetch_vmm(self, objects: SharedObjects, compatibility: str) -> None:
        digest = _vmm_digest(compatibility)

        async def fetch() -> None:
            take = partial(self._vmms.take_in, digest)
            await self._download(objects, digest, None, take, f"VMM {digest}")

        if digest and not await in_thread(self._vmms.find, digest):
            await self.downloads.run(digest, fetch)

    async def _verify(self, digest: str) -> None:
        """Checks a file before its upload.

        A damaged copy would make a snapshot look durable that no worker could restore.
        """
        disks = {file for e in self._assets.templates.values() for file in (e.disk, *e.layers)}
        if digest in disks and not await self._assets.is_file_intact(digest):
            message = f"the template's disk {digest} no longer has its digest; build it again"
            raise ServiceError(Reason.TEMPLATE_CORRUPT, message)
        for boot_snapshot in list(self._boot_snapshots.by_id.values()):
            if boot_snapshot.manifest.digest == digest and not await in_thread(
                boot_snapshot.verify
            ):
                message = (
                    f"the boot snapshot {boot_snapshot.manifest.id} is damaged; restart the sandbox"
                )
                raise ServiceError(Reason.SNAPSHOT_CORRUPT, message)

    async def _fetch_layer(self, objects: SharedObjects, digest: str) -> None:
        if self._assets.has_file(digest):
            # One that is damaged then counts as missing.
            await self._assets.is_file_intact(digest)
        await self._fetch_file(objects, digest)

    async def _stack(self, template: Template) -> None:
        """Makes a template's disk of its layers, which it then shares with other templates."""
        files = [self._assets.file(digest) for digest in template.layers]

        def stack() -> None:
            with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
                layers.stack_all(files, disk := Path(scratch, _FILE))
                if not has_digest(disk, template.disk):
                    message = f"the layers of template {template.digest} do not make its disk"
                    raise ServiceError(Reason.TEMPLATE_CORRUPT, message)
                self._assets.add_file(disk, template.disk)

        clones = has_reflinks(self._scratch)
        room = 0 if clones else 2 * sum(map(sparse.allocated_bytes, files))
        async with self._reserving(room, "fetch a template"):
            await in_thread(stack)

    async def _fetch_file(self, objects: SharedObjects, digest: str) -> None:
        def take(folder: Path) -> None:
            if not has_digest(folder / _FILE, digest):
                raise DamagedError("it does not have its digest")
            sync_path(folder / _FILE)
            self._assets.add_file(folder / _FILE, digest)

        async def fetch() -> None:
            what = f"file {digest}"
            await self._download(objects, digest, [_FILE], take, what, Reason.TEMPLATE_CORRUPT)

        if not self._assets.has_file(digest):
            await self.downloads.run(digest, fetch)

    async def _download(
        self,
        objects: SharedObjects,
        digest: str,
        names: Collection[str] | None,
        check: Callable[[Path], Checked],
        what: str,
        reason: Reason = Reason.SNAPSHOT_CORRUPT,
    ) -> Checked:
        def download() -> Checked:
            with tempfile.TemporaryDirectory(dir=self._scratch) as scratch:
                return objects.download(digest, names, Path(scratch), check)

        try:
            room = await in_thread(objects.stored_bytes, digest) * USUAL_COMPRESSION
            async with self._reserving(room, f"fetch the {what}"):
                return await in_thread(download)
        except FileNotFoundError:
            raise ServiceError(reason, f"the object store lacks the {what}") from None
        except DamagedError as error:
            raise ServiceError(reason, f"the stored {what} is damaged: {error}") from None
        except NewerFormatError:
            message = f"a later release stored the {what}"
            raise ServiceError(Reason.SNAPSHOT_INCOMPATIBLE, message) from None


def _vmm_digest(compatibility: str) -> str:
    parsed = Compatibility.parse(compatibility)
    return parsed.digest if parsed else ""


async def _all(work: Iterable[Coroutine[Any, Any, None]]) -> None:
    """Waits for every one, and then raises the first failure."""
    for outcome in await asyncio.gather(*work, return_exceptions=True):
        if isinstance(outcome, BaseException):
            raise outcome
