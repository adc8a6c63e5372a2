"""Copies of VMMs, kept by digest for as long as a VM or a snapshot needs them.

Saved device state loads only into the VMM and the machine that saved it. So every VM runs from a
copy here, and an upgrade of the host's VMM, or of the machine's definition, only adds another.

A copy can come from another worker through the bucket, so none of its files ever runs as root:
this worker's own jailer, or `setpriv`, confines it first.
"""

import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, StringConstraints

from sandmesh_common.compatibility import Compatibility
from sandmesh_common.files import sync_path
from sandmesh_common.ids import new_id
from sandmesh_worker.documents import DamagedError, Document, NewerFormatError, Value
from sandmesh_worker.drivers import limits

# No program or library has a name that starts with an underscore.
MANIFEST = "_manifest.json"
# Marks a copy that also serves the snapshots of 0.1.0, which name only a version.
_INHERITED = "_inherited"

_FileName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w.+-]{0,127}$")]


class MachineDefinition(Value):
    """The processor features and devices that a guest sees."""

    # Raise it with any change. It is for people: the digest is what tells machines apart.
    revision: int = Field(ge=1, le=999_999)
    # QEMU must be told them again at a restore. Firecracker's device state has them.
    options: tuple[tuple[Literal["-machine", "-cpu", "-global", "-device"], str], ...] = ()


class VmmManifest(Document):
    """Describes a VMM's files and machine. Its digest names the copy."""

    driver: Literal["firecracker", "qemu"]
    version: str = Field(pattern=r"^\d{1,4}\.\d{1,4}\.\d{1,4}(-[\w.-]{1,40})?$")
    machine: MachineDefinition
    # The SHA-256 of each.
    files: dict[_FileName, str]


@dataclass(frozen=True)
class VmmFiles:
    """A VMM as it is found on the host."""

    driver: Literal["firecracker", "qemu"]
    version: str
    paths: Mapping[str, Path]


@dataclass(frozen=True)
class KeptVmm:
    """One copy of a VMM in the library."""

    manifest: VmmManifest
    folder: Path

    @property
    def number(self) -> tuple[int, ...]:
        return tuple(map(int, self.manifest.version.partition("-")[0].split(".")))

    @property
    def paths(self) -> dict[str, Path]:
        return {name: self.folder / name for name in self.manifest.files}

    @property
    def inherited(self) -> bool:
        """Whether it also restores the snapshots of 0.1.0, which name only a version."""
        return (self.folder / _INHERITED).exists()

    def compatibility(self, processor: str) -> Compatibility:
        manifest = self.manifest
        # QEMU's format holds through a minor version. Firecracker's has changed in patch releases.
        series = ".".join(map(str, self.number[: 2 if manifest.driver == "qemu" else 3]))
        revision = manifest.machine.revision
        return Compatibility(manifest.driver, series, revision, processor, manifest.digest)


class VmmLibrary:
    """A folder of VMM copies, by digest.

    Methods that read or write a VMM's files block, and are safe in any thread.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._checksums: dict[tuple[int, ...], str] = {}
        self._kept: dict[str, KeptVmm] = {}
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        for path in folder.iterdir():
            if path.name.startswith("."):
                shutil.rmtree(path)
                continue
            try:
                manifest = VmmManifest.read(path / MANIFEST)
            except (DamagedError, NewerFormatError, FileNotFoundError):
                # It stays: a later release may read it, and `add` repairs it.
                continue
            self._kept[manifest.digest] = KeptVmm(manifest, path)

    def listed(self) -> list[KeptVmm]:
        return list(self._kept.values())

    def find(self, digest: str) -> KeptVmm | None:
        """Returns the copy, unless it is missing or damaged."""
        kept = self._kept.get(digest)
        return kept if kept and self._is_intact(kept) else None

    def add(self, files: VmmFiles, machine: MachineDefinition, *, inherit: bool = False) -> KeptVmm:
        """Keeps a copy of a VMM, or repairs the one that is here."""
        checksums = {name: self._checksum(path) for name, path in files.paths.items()}
        manifest = VmmManifest(
            driver=files.driver, version=files.version, machine=machine, files=checksums
        )
        with self._lock:
            kept = self.find(manifest.digest) or self._copy(manifest, files.paths)
        if inherit:
            (kept.folder / _INHERITED).touch()
            sync_path(kept.folder)
        return kept

    def take_in(self, digest: str, download: Path) -> None:
        """Checks a downloaded VMM against its digest, and adds it to the library."""
        if not 0 < _size(download / MANIFEST) <= limits.MAX_REPLY_BYTES:
            raise DamagedError("it has no manifest")
        fetched = KeptVmm(VmmManifest.read(download / MANIFEST), download)
        if fetched.manifest.digest != digest or not self._is_intact(fetched):
            raise DamagedError("it does not have its digest")
        with self._lock:
            self._copy(fetched.manifest, fetched.paths)

    def retire_all_but(self, digests: Collection[str]) -> list[Path]:
        """Takes the others out of use, and returns their folders for the caller to remove."""
        return [
            self._kept.pop(digest).folder.rename(self._folder / new_id(".retired"))
            for digest in self._kept.keys() - digests
        ]

    def _copy(self, manifest: VmmManifest, sources: Mapping[str, Path]) -> KeptVmm:
        kept = KeptVmm(manifest, self._folder / manifest.digest.replace(":", "-"))
        kept.folder.mkdir(mode=0o700, exist_ok=True)
        by_checksum = {
            checksum: other.folder / name
            for other in self.listed()
            for name, checksum in other.manifest.files.items()
        }
        with tempfile.TemporaryDirectory(prefix=".draft-", dir=self._folder) as draft:
            for name, checksum in manifest.files.items():
                copy, duplicate = Path(draft, name), by_checksum.get(checksum)
                if duplicate and self._has_checksum(duplicate, checksum):
                    os.link(duplicate, copy)
                else:
                    shutil.copyfile(sources[name], copy)
                    copy.chmod(0o555)
                    sync_path(copy)
                if not self._has_checksum(copy, checksum):
                    raise OSError(f"{sources[name]} changed while it was being copied")
                copy.rename(kept.folder / name)
        manifest.write(kept.folder / MANIFEST)
        sync_path(self._folder)
        self._kept[manifest.digest] = kept
        return kept

    def _is_intact(self, kept: KeptVmm) -> bool:
        files = kept.manifest.files.items()
        return all(self._has_checksum(kept.folder / name, checksum) for name, checksum in files)

    def _has_checksum(self, path: Path, checksum: str) -> bool:
        return 0 < _size(path) <= limits.MAX_VMM_FILE_BYTES and self._checksum(path) == checksum

    def _checksum(self, path: Path) -> str:
        """Reads a file once for as long as it is unchanged, since every start checks its VMM."""
        status = path.stat()
        stamp = (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if stamp not in self._checksums:
            with path.open("rb") as file:
                self._checksums[stamp] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._checksums[stamp]


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
