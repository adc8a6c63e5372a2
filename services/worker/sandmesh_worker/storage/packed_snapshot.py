"""Reads a snapshot of format 1, in a folder or a bucket. Releases before 0.4.0 wrote those.

Each part is packed as `parts.py` says, and the memory is a difference over its boot snapshot's.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import cached_property
from pathlib import Path

from sandmesh_common.errors import ServiceError
from sandmesh_worker.storage import parts, sparse
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY, BootSnapshot
from sandmesh_worker.storage.encryption import Reader
from sandmesh_worker.storage.manifest import (
    MANIFEST,
    MAX_NETWORK_BYTES,
    MAX_OUTPUT_BYTES,
    NETWORK,
    OUTPUT,
    Manifest,
    explained,
    read_manifest,
    require_intact,
)


class PackedSnapshot:
    """Implements `SnapshotReader`."""

    def __init__(
        self, snapshot_id: str, open_object: Callable[[str], AbstractContextManager[Reader]]
    ) -> None:
        self._id = snapshot_id
        self._open = open_object

    def manifest(self) -> Manifest:
        with explained(self._id, MANIFEST), self._open(MANIFEST) as file:
            return read_manifest(file, self._id)

    def room_for(self, part: str) -> int:
        if self._known is None or part not in self._known.parts:
            return 0
        shape = self._known.boot_spec.shape
        if part == MEMORY:
            return shape.memory_mib << 20
        return min(self._known.parts[part].size * parts.USUAL_COMPRESSION, shape.disk_mib << 20)

    def restore_memory(
        self, manifest: Manifest, boot_snapshot: BootSnapshot | None, folder: Path
    ) -> None:
        if boot_snapshot is not None:
            require_intact(boot_snapshot, self._id)
            sparse.clone(boot_snapshot.image.memory, folder / MEMORY)
        sizes = {MEMORY: manifest.boot_spec.shape.memory_mib << 20, DEVICES: manifest.device_bytes}
        for part, size in sizes.items():
            with explained(self._id, part):
                parts.lay_over(folder / part, self._records(part), size)

    def restore_disk(self, target: Path, size_mib: int) -> None:
        with explained(self._id, DISK):
            parts.lay_over(target, self._records(DISK), size_mib << 20)

    def restore_output(self, target: Path) -> None:
        with explained(self._id, OUTPUT):
            parts.write_folder(target, parts.at_most(self._records(OUTPUT), MAX_OUTPUT_BYTES))

    def network_state(self) -> bytes:
        with explained(self._id, NETWORK):
            records = parts.at_most(self._records(NETWORK), MAX_NETWORK_BYTES)
            return b"".join(record.data for record in records)

    @cached_property
    def _known(self) -> Manifest | None:
        """The manifest, if it can be read. Without it a part still has its frame's checksum."""
        with suppress(ServiceError):
            return self.manifest()
        return None

    def _records(self, part: str) -> Iterator[parts.Record]:
        with self._open(part) as file:
            yield from parts.read_part(file, self._known.parts.get(part) if self._known else None)
