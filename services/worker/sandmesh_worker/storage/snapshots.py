"""A sandbox's memory, devices, disk and output logs, to and from the store. Everything blocks."""

import itertools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from pydantic import Field

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.documents import DamagedError, Document, NewerFormatError, Value
from sandmesh_worker.drivers.interface import Extent, MemoryImage
from sandmesh_worker.storage import parts, sparse
from sandmesh_worker.storage.assets import BootSpec
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY, BootSnapshot
from sandmesh_worker.storage.encryption import read_up_to
from sandmesh_worker.storage.folder_store import FolderStore, Objects

MANIFEST = "manifest.json"
OUTPUT = "output"
NETWORK = "network"
PARTS = (DEVICES, MEMORY, DISK, OUTPUT, NETWORK)
# Another worker may have written a snapshot. Each is far more than an honest one takes.
MAX_MANIFEST_BYTES = 1 << 16
MAX_DEVICE_BYTES = 1 << 30
MAX_OUTPUT_BYTES = 4 << 30
MAX_NETWORK_BYTES = 64 << 20
_CHANGES = "changes.json"


class Origin(Value):
    """What saved a snapshot, so that a worker that cannot restore it can say why."""

    driver: str
    driver_version: str
    compatibility: str
    host: str


class Manifest(Document):
    """Describes one snapshot: its origin, what it refers to, and its parts."""

    id: str
    sandbox_id: str
    create_time: float
    origin: Origin
    boot_spec: Annotated[BootSpec, Field(alias="build")]
    # The boot snapshot that the memory is a difference over. None after a cold boot.
    boot_snapshot_id: Annotated[str | None, Field(alias="base_id")]
    # Finds and opens that boot snapshot in a shared store.
    boot_snapshot_digest: Annotated[str, Field(alias="base_digest")] = ""
    device_bytes: int
    parts: dict[str, parts.Part]

    @property
    def size_bytes(self) -> int:
        return sum(part.size for part in self.parts.values())


class _Changes(Document):
    """The extents of an unpacked memory image that differ from its boot snapshot's."""

    extents: list[tuple[int, int]]


@dataclass(frozen=True)
class Unpacked:
    """A snapshot's memory laid over its boot snapshot's, for any number of VMs to map."""

    folder: Path

    @property
    def image(self) -> MemoryImage:
        return MemoryImage(self.folder / DEVICES, self.folder / MEMORY)

    def changes(self) -> list[Extent]:
        """Where it differs from the boot snapshot."""
        return [Extent(*pair) for pair in _Changes.read(self.folder / _CHANGES).extents]


@dataclass(frozen=True)
class Capture:
    """A paused machine's state, in files that nothing else writes."""

    saved: MemoryImage
    changed: list[Extent]
    # What the VM was restored from, if that was a snapshot. Its changes carry over.
    ancestor: Unpacked | None
    disk: Path
    output: Path
    network: bytes


def _memory_records(capture: Capture) -> Iterable[parts.Record]:
    own = parts.file_records(capture.saved.memory, capture.changed)
    if capture.ancestor is None:
        return own
    inherited = sparse.subtract(capture.ancestor.changes(), capture.changed)
    return itertools.chain(own, parts.file_records(capture.ancestor.image.memory, inherited))


def _byte_records(data: bytes) -> Iterator[parts.Record]:
    for offset in range(0, len(data), sparse.CHUNK_BYTES):
        yield parts.Record("", offset, data[offset : offset + sparse.CHUNK_BYTES])


@contextmanager
def explained(snapshot_id: str, name: str) -> Iterator[None]:
    """Turns a missing, damaged or too new object into a `ServiceError` about its snapshot."""
    try:
        yield
    except (DamagedError, FileNotFoundError) as error:
        cause = "it is missing" if isinstance(error, FileNotFoundError) else error
        raise ServiceError(
            Reason.SNAPSHOT_CORRUPT, f"the {name} of snapshot {snapshot_id} is damaged: {cause}"
        ) from error
    except NewerFormatError as error:
        raise ServiceError(
            Reason.SNAPSHOT_INCOMPATIBLE, f"a later release wrote snapshot {snapshot_id}: {error}"
        ) from error


class SnapshotReader:
    """Checks and unpacks the parts of stored snapshots."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects

    def manifest(self, snapshot_id: str) -> Manifest:
        with explained(snapshot_id, "manifest"), self._objects.open(snapshot_id, MANIFEST) as file:
            manifest = Manifest.decode(read_up_to(file, MAX_MANIFEST_BYTES))
            if manifest.id != snapshot_id or manifest.parts.keys() != set(PARTS):
                raise DamagedError("it describes something else")
            if not 0 <= manifest.device_bytes <= MAX_DEVICE_BYTES:
                raise DamagedError("its devices are too large")
            return manifest

    def _records(
        self, snapshot_id: str, name: str, expected: parts.Part | None
    ) -> Iterator[parts.Record]:
        with self._objects.open(snapshot_id, name) as file:
            yield from parts.read_part(file, expected)

    @contextmanager
    def _reading(self, manifest: Manifest, name: str) -> Iterator[Iterator[parts.Record]]:
        with explained(manifest.id, f"{name} part"):
            yield self._records(manifest.id, name, manifest.parts[name])

    def unpack_memory(
        self, manifest: Manifest, boot_snapshot: BootSnapshot | None, folder: Path
    ) -> Unpacked:
        unpacked = Unpacked(folder)
        if boot_snapshot is not None:
            if not boot_snapshot.verify():
                raise ServiceError(
                    Reason.SNAPSHOT_CORRUPT,
                    f"the boot snapshot {boot_snapshot.manifest.id} under {manifest.id} is damaged",
                )
            sparse.clone(boot_snapshot.image.memory, unpacked.image.memory)
        with self._reading(manifest, MEMORY) as records:
            size = manifest.boot_spec.shape.memory_mib << 20
            changes = parts.lay_over(unpacked.image.memory, records, size)
        with self._reading(manifest, DEVICES) as records:
            parts.lay_over(unpacked.image.device_state, records, manifest.device_bytes)
        pairs = [(extent.offset, extent.length) for extent in changes]
        _Changes(extents=pairs).write(folder / _CHANGES, durable=False)
        for path in (unpacked.image.memory, unpacked.image.device_state):
            path.chmod(0o444)
        return unpacked

    def unpack_disk(self, manifest: Manifest, target: Path) -> None:
        with self._reading(manifest, DISK) as records:
            parts.lay_over(target, records, manifest.boot_spec.shape.disk_mib << 20)

    def salvage_disk(self, snapshot_id: str, target: Path, size_mib: int) -> None:
        """Takes the disk alone, on its own checksum, whatever else of the snapshot is damaged."""
        with explained(snapshot_id, f"{DISK} part"):
            parts.lay_over(target, self._records(snapshot_id, DISK, None), size_mib << 20)

    def unpack_output(self, manifest: Manifest, target: Path) -> None:
        with self._reading(manifest, OUTPUT) as records:
            parts.write_folder(target, parts.at_most(records, MAX_OUTPUT_BYTES))

    def network_state(self, manifest: Manifest) -> bytes:
        with self._reading(manifest, NETWORK) as records:
            return b"".join(record.data for record in parts.at_most(records, MAX_NETWORK_BYTES))


class Snapshots(SnapshotReader):
    """Reads and writes the snapshots in a `FolderStore`."""

    def __init__(self, store: FolderStore) -> None:
        super().__init__(store)
        self.store = store

    def commit(self, manifest: Manifest, capture: Capture) -> Manifest:
        contents = {
            DEVICES: parts.file_records(capture.saved.device_state),
            MEMORY: _memory_records(capture),
            DISK: parts.file_records(capture.disk),
            OUTPUT: parts.folder_records(capture.output),
            NETWORK: _byte_records(capture.network),
        }
        with self.store.upload(manifest.id) as upload:
            written = {}
            for name, records in contents.items():
                with upload.create(name) as file:
                    written[name] = parts.write_part(file, records)
            manifest = manifest.model_copy(update={"parts": written})
            with upload.create(MANIFEST) as file:
                file.write(manifest.encode())
        return manifest
