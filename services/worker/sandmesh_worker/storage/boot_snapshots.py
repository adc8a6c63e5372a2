"""Boot snapshots: a template, booted once in one shape. Every create restores one.

A snapshot is a difference over one of these, so they are durable data and not a cache.
"""

import shutil
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import structlog

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import sync_path
from sandmesh_common.ids import is_id, new_id
from sandmesh_worker.documents import DamagedError, Document
from sandmesh_worker.drivers.interface import MemoryImage
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import Build

log = structlog.get_logger()

DEVICES, MEMORY, DISK = "devices", "memory", "disk"
_MANIFEST = "manifest.json"
BASE_FILES = (_MANIFEST, DEVICES, MEMORY, DISK)
_FETCHED = "fetched"


class BaseManifest(Document):
    id: str
    build: Build
    # The driver's `boot_key`.
    compatibility: str
    checksums: dict[str, str]


@dataclass
class Base:
    manifest: BaseManifest
    folder: Path
    # Unknown until it is first needed.
    intact: bool | None = None
    # Another worker made it. It serves the snapshots that name it, and is trusted for no create.
    fetched: bool = False
    # It failed to restore, so creates use another. The snapshots over it need only its memory.
    spoiled: bool = False
    last_used: float = field(default_factory=time.monotonic)

    @property
    def image(self) -> MemoryImage:
        return MemoryImage(self.folder / DEVICES, self.folder / MEMORY)

    @property
    def disk(self) -> Path:
        return self.folder / DISK

    def serves_creates(self, boot_key: str) -> bool:
        usable = self.intact is not False and not (self.fetched or self.spoiled)
        return usable and self.manifest.compatibility == boot_key

    def verify(self) -> bool:
        if self.intact is None:
            try:
                self.intact = _checksums(self.folder) == self.manifest.checksums
            except FileNotFoundError:
                self.intact = False
        return self.intact


class BaseLibrary:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        folder.mkdir(mode=0o700, exist_ok=True)
        self.bases: dict[str, Base] = {}
        for path in folder.iterdir():
            if path.name.startswith("."):
                shutil.rmtree(path)
                continue
            try:
                self.bases[path.name] = Base(
                    BaseManifest.read(path / _MANIFEST), path, fetched=(path / _FETCHED).exists()
                )
            except (DamagedError, FileNotFoundError) as error:
                log.error("a boot snapshot is damaged", path=str(path), cause=str(error))

    def find(self, build: Build, boot_key: str) -> Base | None:
        """The one that a create uses, which then counts as used."""
        if base := self.peek(build, boot_key):
            base.last_used = time.monotonic()
        return base

    def peek(self, build: Build, boot_key: str) -> Base | None:
        for base in self.bases.values():
            if base.manifest.build == build and base.serves_creates(boot_key):
                return base
        return None

    def get(self, base_id: str) -> Base:
        if base_id not in self.bases:
            raise ServiceError(
                Reason.SNAPSHOT_INCOMPATIBLE, f"this worker lacks the boot snapshot {base_id}"
            )
        return self.bases[base_id]

    @contextmanager
    def drafting(self) -> Iterator[Path]:
        draft = Path(tempfile.mkdtemp(prefix=".draft-", dir=self._folder))
        try:
            yield draft
        finally:
            shutil.rmtree(draft, ignore_errors=True)

    def seal(self, draft: Path, build: Build, boot_key: str) -> Base:
        """Makes a draft durable and read-only. The caller then adds it to `bases`."""
        for name in (DEVICES, MEMORY, DISK):
            (draft / name).chmod(0o444)
            sync_path(draft / name)
        manifest = BaseManifest(
            id=new_id("bas"), build=build, compatibility=boot_key, checksums=_checksums(draft)
        )
        manifest.write(draft / _MANIFEST)
        folder = draft.rename(self._folder / manifest.id)
        sync_path(self._folder)
        return Base(manifest, folder, intact=True)

    def take_in(self, base_id: str, digest: str, download: Path) -> Base:
        """Checks a download and moves it here. The caller then adds it to `bases`."""
        manifest = BaseManifest.read(download / _MANIFEST)
        if (manifest.id, manifest.digest) != (base_id, digest) or not is_id(base_id, "bas"):
            raise DamagedError("it is another boot snapshot")
        if _checksums(download) != manifest.checksums:
            raise DamagedError("its checksums do not match")
        (download / _FETCHED).touch()
        for name in BASE_FILES:
            (download / name).chmod(0o444)
            sync_path(download / name)
        sync_path(download)
        # One whose manifest is damaged is not in `bases`.
        shutil.rmtree(self._folder / base_id, ignore_errors=True)
        return Base(manifest, download.rename(self._folder / base_id), intact=True, fetched=True)

    def retire(self, base_ids: Collection[str]) -> list[Path]:
        """Takes bases out of use at once, and returns their folders for the caller to remove."""
        return [
            self.bases.pop(base_id).folder.rename(self._folder / f".retired-{base_id}")
            for base_id in base_ids
        ]


def _checksums(folder: Path) -> dict[str, str]:
    return {name: sparse.content_digest(folder / name) for name in (DEVICES, MEMORY, DISK)}
