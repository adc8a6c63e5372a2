"""What a snapshot consists of, and how any stored form of one is read."""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Protocol

from pydantic import Field

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.documents import DamagedError, Document, NewerFormatError, Value
from sandmesh_worker.storage.assets import BootSpec
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY, BootSnapshot
from sandmesh_worker.storage.encryption import Reader, read_up_to
from sandmesh_worker.storage.parts import Part

MANIFEST = "manifest.json"
OUTPUT = "output"
NETWORK = "network"
PARTS = (DEVICES, MEMORY, DISK, OUTPUT, NETWORK)
# Another worker may have written a snapshot. Each is far more than an honest one takes.
MAX_MANIFEST_BYTES = 1 << 16
MAX_DEVICE_BYTES = 1 << 30
MAX_OUTPUT_BYTES = 4 << 30
MAX_NETWORK_BYTES = 64 << 20
_CAUSES: dict[int | None, str] = {errno.ENOENT: "it is missing", errno.EIO: "it cannot be read"}


class Origin(Value):
    """What saved a snapshot, so that a worker that cannot restore it can say why."""

    driver: str
    driver_version: str
    compatibility: str
    host: str


class Manifest(Document):
    """Describes one snapshot: its origin, and what it refers to."""

    FORMAT = 2

    id: str
    sandbox_id: str
    create_time: float
    origin: Origin
    boot_spec: Annotated[BootSpec, Field(alias="build")]
    # The boot snapshot that the memory began as. None after a cold boot.
    boot_snapshot_id: Annotated[str | None, Field(alias="base_id")]
    # Finds and opens that boot snapshot in a shared store.
    boot_snapshot_digest: Annotated[str, Field(alias="base_digest")] = ""
    device_bytes: int
    # Its files' data, less the size of the boot snapshot's memory. Others may share any of it.
    data_bytes: int = 0
    # Only in a bucket: the digest of each part's index. An order that is repeated has the same id
    # and key, so without these a late write could mix the parts of two attempts.
    indexes: dict[str, str] = Field(default_factory=dict)
    # Only in format 1, whose parts are packed.
    parts: dict[str, Part] = Field(default_factory=dict)

    @property
    def size_bytes(self) -> int:
        return self.data_bytes + sum(part.size for part in self.parts.values())


class SnapshotReader(Protocol):
    """One stored snapshot. Every method blocks, and checks what it reads.

    Only `restore_memory` needs the manifest, so a disk can be had when all else is damaged.
    """

    def manifest(self) -> Manifest: ...

    def room_for(self, part: str) -> int:
        """About how much of this worker's disk it takes to restore a part."""

    def restore_memory(
        self, manifest: Manifest, boot_snapshot: BootSnapshot | None, folder: Path
    ) -> None:
        """Makes the files of a memory image in `folder`."""

    def restore_disk(self, target: Path, size_mib: int) -> None: ...

    def restore_output(self, target: Path) -> None: ...

    def network_state(self) -> bytes: ...


def read_manifest(file: Reader, snapshot_id: str) -> Manifest:
    manifest = Manifest.decode(read_up_to(file, MAX_MANIFEST_BYTES))
    if manifest.id != snapshot_id or manifest.parts.keys() not in (set(), set(PARTS)):
        raise DamagedError("it describes something else")
    if not 0 <= manifest.device_bytes <= MAX_DEVICE_BYTES:
        raise DamagedError("its devices are too large")
    return manifest


def require_intact(boot_snapshot: BootSnapshot, snapshot_id: str) -> None:
    if not boot_snapshot.verify():
        message = f"the boot snapshot {boot_snapshot.manifest.id} under {snapshot_id} is damaged"
        raise ServiceError(Reason.SNAPSHOT_CORRUPT, message)


@contextmanager
def explained(snapshot_id: str, name: str) -> Iterator[None]:
    """Turns a missing, damaged or too new object into a `ServiceError` about its snapshot."""
    try:
        yield
    except (DamagedError, OSError) as error:
        cause = _CAUSES.get(error.errno) if isinstance(error, OSError) else error
        if cause is None:
            raise
        what = f"{name} part" if name in PARTS else "manifest"
        raise ServiceError(
            Reason.SNAPSHOT_CORRUPT, f"the {what} of snapshot {snapshot_id} is damaged: {cause}"
        ) from error
    except NewerFormatError as error:
        raise ServiceError(
            Reason.SNAPSHOT_INCOMPATIBLE, f"a later release wrote snapshot {snapshot_id}: {error}"
        ) from error
