"""Boot snapshots: a template, booted once in one shape. Every create restores one.

A snapshot in a bucket, or of format 1, is a difference over one of these, so they are durable data
and not a cache.
"""

import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Annotated

import structlog
from pydantic import Field

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import sync_path
from sandmesh_common.ids import is_id, new_id
from sandmesh_worker.documents import DamagedError, Document
from sandmesh_worker.drivers.interface import MemoryImage
from sandmesh_worker.storage import checksums, sparse
from sandmesh_worker.storage.assets import BootSpec

log = structlog.get_logger()

DEVICES, MEMORY, DISK = "devices", "memory", "disk"
_MANIFEST = "manifest.json"
BOOT_SNAPSHOT_FILES = (_MANIFEST, DEVICES, MEMORY, DISK)
_FETCHED = "fetched"


class BootSnapshotManifest(Document):
    """What a boot snapshot was booted from, and the checksums of its files."""

    id: str
    boot_spec: Annotated[BootSpec, Field(alias="build")]
    # The driver's `boot_key`.
    compatibility: str
    checksums: dict[str, str]


@dataclass
class BootSnapshot:
    """One boot snapshot's folder, and what this process has learnt about it."""

    manifest: BootSnapshotManifest
    folder: Path
    # Unknown until it is first needed.
    intact: bool | None = None
    # Another worker made it. It serves the snapshots that name it, and is trusted for no create.
    fetched: bool = False
    # It failed to restore, so creates use another. The snapshots over it need only its memory.
    broken: bool = False
    last_used: float = field(default_factory=time.monotonic)

    @property
    def image(self) -> MemoryImage:
        return MemoryImage(self.folder / DEVICES, self.folder / MEMORY)

    @property
    def disk(self) -> Path:
        return self.folder / DISK

    @cached_property
    def memory_digests(self) -> checksums.Digests:
        """Those of its memory's chunks. It blocks the first time."""
        return checksums.sum_file(self.image.memory, checksums.chunk_bytes(MEMORY)).digests()

    def serves_creates(self, boot_key: str) -> bool:
        usable = self.intact is not False and not (self.fetched or self.broken)
        return usable and self.manifest.compatibility == boot_key

    def verify(self) -> bool:
        if self.intact is None:
            try:
                self.intact = _checksums(self.folder) == self.manifest.checksums
            except FileNotFoundError:
                self.intact = False
        return self.intact


class BootSnapshotLibrary:
    """The worker's folder of boot snapshots."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        self.by_id: dict[str, BootSnapshot] = {}
        for path in folder.iterdir():
            if path.name.startswith("."):
                shutil.rmtree(path)
                continue
            try:
                self.by_id[path.name] = BootSnapshot(
                    BootSnapshotManifest.read(path / _MANIFEST),
                    path,
                    fetched=(path / _FETCHED).exists(),
                )
            except (DamagedError, FileNotFoundError) as error:
                log.error("a boot snapshot is damaged", path=str(path), cause=str(error))

    def find(self, boot_spec: BootSpec, boot_key: str) -> BootSnapshot | None:
        """Returns the boot snapshot that a create uses, and marks it as used."""
        if boot_snapshot := self.peek(boot_spec, boot_key):
            boot_snapshot.last_used = time.monotonic()
        return boot_snapshot

    def peek(self, boot_spec: BootSpec, boot_key: str) -> BootSnapshot | None:
        """Like `find`, without marking it as used."""
        for boot_snapshot in self.by_id.values():
            if boot_snapshot.manifest.boot_spec == boot_spec and boot_snapshot.serves_creates(
                boot_key
            ):
                return boot_snapshot
        return None

    def get(self, boot_snapshot_id: str) -> BootSnapshot:
        if boot_snapshot_id not in self.by_id:
            raise ServiceError(
                Reason.SNAPSHOT_INCOMPATIBLE,
                f"this worker lacks the boot snapshot {boot_snapshot_id}",
            )
        return self.by_id[boot_snapshot_id]

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        """Yields a temporary folder for `commit`, and removes it unless it was committed."""
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=self._folder))
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def commit(self, draft: Path, boot_spec: BootSpec, boot_key: str) -> BootSnapshot:
        """Makes a draft durable and read-only. The caller then adds it to `by_id`."""
        for name in (DEVICES, MEMORY, DISK):
            (draft / name).chmod(0o444)
            sync_path(draft / name)
        manifest = BootSnapshotManifest(
            id=new_id("bas"),
            boot_spec=boot_spec,
            compatibility=boot_key,
            checksums=_checksums(draft),
        )
        manifest.write(draft / _MANIFEST)
        folder = draft.rename(self._folder / manifest.id)
        sync_path(self._folder)
        return BootSnapshot(manifest, folder, intact=True)

    def add_download(self, boot_snapshot_id: str, digest: str, download: Path) -> BootSnapshot:
        """Checks a download and moves it here. The caller then adds it to `by_id`."""
        manifest = BootSnapshotManifest.read(download / _MANIFEST)
        if (manifest.id, manifest.digest) != (boot_snapshot_id, digest) or not is_id(
            boot_snapshot_id, "bas"
        ):
            raise DamagedError("it is another boot snapshot")
        if _checksums(download) != manifest.checksums:
            raise DamagedError("its checksums do not match")
        (download / _FETCHED).touch()
        for name in BOOT_SNAPSHOT_FILES:
            (download / name).chmod(0o444)
            sync_path(download / name)
        sync_path(download)
        # One whose manifest is damaged is not in `by_id`.
        shutil.rmtree(self._folder / boot_snapshot_id, ignore_errors=True)
        return BootSnapshot(
            manifest, download.rename(self._folder / boot_snapshot_id), intact=True, fetched=True
        )

    def retire(self, boot_snapshot_ids: Collection[str]) -> list[Path]:
        """Takes these out of use at once, and returns their folders for the caller to remove."""
        return [
            self.by_id.pop(boot_snapshot_id).folder.rename(
                self._folder / f".retired-{boot_snapshot_id}"
            )
            for boot_snapshot_id in boot_snapshot_ids
        ]


def _checksums(folder: Path) -> dict[str, str]:
    return {name: sparse.content_digest(folder / name) for name in (DEVICES, MEMORY, DISK)}
