"""Downloads a snapshot's parts, less the chunks that this worker already has. Everything blocks."""

import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker import reflinks
from sandmesh_worker.documents import DamagedError
from sandmesh_worker.drivers.interface import Extent
from sandmesh_worker.drivers.pages import join
from sandmesh_worker.storage import log_files, sparse
from sandmesh_worker.storage.boot_snapshots import DEVICES, DISK, MEMORY, BootSnapshot
from sandmesh_worker.storage.bucket import RANGE_BYTES, in_parallel
from sandmesh_worker.storage.checksums import Digests, Sums, chunk_bytes
from sandmesh_worker.storage.chunk_index import (
    INDEX,
    Chunk,
    Index,
    Place,
    decompress,
    decrypt_chunk,
)
from sandmesh_worker.storage.encryption import read_up_to
from sandmesh_worker.storage.manifest import (
    MANIFEST,
    MAX_DEVICE_BYTES,
    MAX_NETWORK_BYTES,
    MAX_OUTPUT_BYTES,
    NETWORK,
    OUTPUT,
    PARTS,
    Manifest,
    explained,
    read_manifest,
    require_intact,
)
from sandmesh_worker.storage.remote_snapshot import RemoteFolder
from sandmesh_worker.storage.shared_objects import SharedObjects
from sandmesh_worker.storage.snapshots import SUMS

# Another worker may have written an index. This is enough for a full disk of 1 TiB.
_MAX_INDEX_BYTES = 320 << 20
_MAX_BYTES = {DEVICES: MAX_DEVICE_BYTES, OUTPUT: MAX_OUTPUT_BYTES, NETWORK: MAX_NETWORK_BYTES}
_MAX_LOG_FILES = 1 << 16
_LOG_NAME = re.compile(rf"{OUTPUT}/\w[\w.]{{0,127}}", re.ASCII)
# Reading this much that is not wanted costs less than another request.
_GAP_BYTES = 256 << 10


@dataclass(frozen=True)
class Seed:
    """A whole file on this worker, whose chunks are cloned where they are the ones wanted."""

    path: Path
    digests: Digests


class ChunkedSnapshot:
    """A snapshot in a bucket. It implements `SnapshotReader`."""

    def __init__(self, remote: RemoteFolder, objects: SharedObjects) -> None:
        self._id = remote.snapshot_id
        self._remote = remote
        self._objects = objects
        self._manifest: Manifest | None = None
        self._indexes: dict[str, tuple[Index, list[Chunk]]] = {}

    def manifest(self) -> Manifest:
        if self._manifest is None:
            with explained(self._id, MANIFEST), self._remote.open(MANIFEST) as file:
                self._manifest = read_manifest(file, self._id)
        return self._manifest

    def room_for(self, part: str, seeds: Sequence[Seed] = ()) -> int:
        (index, chunks), size = self._index(part), chunk_bytes(part)
        missing = (chunk for chunk in chunks if not _seed_of(chunk, seeds))
        return sum(min(size, index.files[chunk.file].size) for chunk in missing)

    def room_for_all(self, seeds: dict[str, list[Seed]]) -> int:
        return sum(in_parallel(lambda part: self.room_for(part, seeds.get(part, ())), PARTS))

    def download(self, manifest: Manifest, draft: Path, seeds: dict[str, list[Seed]]) -> None:
        """Fills `draft` with all that a sealed snapshot has, except its manifest."""
        shape = manifest.boot_spec.shape
        sizes = {MEMORY: shape.memory_mib << 20, DISK: shape.disk_mib << 20}
        for part in PARTS:
            self._write(part, draft / part, sizes.get(part), seeds.get(part, ()))
            index, _ = self._index(part)
            (draft / f"{part}{INDEX}").write_bytes(index.encode())
            (draft / f"{part}{SUMS}").write_bytes(Sums(files=index.files).encode())

    def restore_memory(
        self, manifest: Manifest, boot_snapshot: BootSnapshot | None, folder: Path
    ) -> None:
        size = manifest.boot_spec.shape.memory_mib << 20
        self._write(MEMORY, folder / MEMORY, size, boot_seeds(boot_snapshot, self._id))
        self._write(DEVICES, folder / DEVICES)

    def restore_disk(self, target: Path, size_mib: int) -> None:
        self._write(DISK, target, size_mib << 20)

    def restore_output(self, target: Path) -> None:
        self._write(OUTPUT, target)
        for path in target.glob(f"*{log_files.OPEN}"):
            path.rename(path.with_suffix(""))

    def network_state(self) -> bytes:
        with tempfile.TemporaryDirectory() as scratch:
            self._write(NETWORK, path := Path(scratch, NETWORK))
            return path.read_bytes()

    def _index(self, part: str) -> tuple[Index, list[Chunk]]:
        if part not in self._indexes:
            with explained(self._id, part), self._remote.open(part + INDEX) as file:
                stored = read_up_to(file, _MAX_INDEX_BYTES)
                index = Index.decode(decompress(stored, _MAX_INDEX_BYTES))
                if self._expected_digest(part) not in (None, index.digest):
                    raise DamagedError("it is not the one that its manifest names")
                _check(part, index, chunks := index.chunks())
            self._indexes[part] = index, chunks
        return self._indexes[part]

    def _expected_digest(self, part: str) -> str | None:
        """None if the manifest is damaged, which must not cost the disk."""
        try:
            return self.manifest().indexes.get(part, "")
        except ServiceError as error:
            if error.reason is not Reason.SNAPSHOT_CORRUPT:
                raise
            return None

    def _write(
        self, part: str, target: Path, size: int | None = None, seeds: Sequence[Seed] = ()
    ) -> None:
        """Makes the file or folder of one part."""
        index, chunks = self._index(part)
        with explained(self._id, part):
            if size is not None and index.files[part].size != size:
                raise DamagedError("it does not have the sandbox's size")
            if part == OUTPUT:
                target.mkdir(mode=0o700)
            paths = {name: target / name.partition("/")[2] for name in index.files}
            for name, path in paths.items():
                path.touch(mode=0o600, exist_ok=False)
                os.truncate(path, index.files[name].size)
            missing = []
            for chunk in _after_cloning(chunks, seeds, target, chunk_bytes(part)):
                if chunk.place is None:
                    raise DamagedError("it was not made over this boot snapshot")
                missing.append((chunk.place, chunk))
            in_parallel(partial(self._fetch, index, paths, chunk_bytes(part)), _batches(missing))

    def _fetch(
        self, index: Index, paths: dict[str, Path], size: int, batch: list[tuple[Place, Chunk]]
    ) -> None:
        pack, start, _ = batch[0][0]
        end = max(place.offset + place.length for place, _ in batch)
        stored = self._objects.read_raw(pack.id, pack.copy_name, start, end)
        key = self._objects.key_of(pack.id)
        for place, chunk in batch:
            piece = stored[place.offset - start :][: place.length]
            try:
                data = decrypt_chunk(key, chunk.digest, bytes(piece), size)
            except DamagedError:
                # So that no new snapshot relies on it.
                self._objects.condemn(pack.id, pack.copy_name)
                raise
            if len(data) != min(size, index.files[chunk.file].size - chunk.number * size):
                raise DamagedError("a chunk of it has the wrong length")
            with paths[chunk.file].open("r+b", buffering=0) as file:
                sparse.write_at(file.fileno(), chunk.number * size, data)


def boot_seeds(boot_snapshot: BootSnapshot | None, snapshot_id: str) -> list[Seed]:
    """The memory of a snapshot's boot snapshot, which the bucket does not have a second time."""
    if boot_snapshot is None:
        return []
    require_intact(boot_snapshot, snapshot_id)
    return [Seed(boot_snapshot.image.memory, boot_snapshot.memory_digests)]


def _check(part: str, index: Index, chunks: list[Chunk]) -> None:
    """Bounds what an index can make this worker write, and where."""
    names, sizes = index.files.keys(), [file.size for file in index.files.values()]
    if part == OUTPUT:
        expected = len(names) <= _MAX_LOG_FILES and all(map(_LOG_NAME.fullmatch, names))
    else:
        expected = names == {part}
    if not expected:
        raise DamagedError("it has a file that does not belong")
    if min(sizes, default=0) < 0 or sum(sizes) > _MAX_BYTES.get(part, sum(sizes)):
        raise DamagedError("it unpacks to more than it can hold")
    size = chunk_bytes(part)
    for file, number, _, place in chunks:
        if number * size >= index.files[file].size or (place and not 0 < place.length < 2 * size):
            raise DamagedError("a chunk lies outside its file")


def _seed_of(chunk: Chunk, seeds: Sequence[Seed]) -> Seed | None:
    return next((seed for seed in seeds if seed.digests.get(chunk.number) == chunk.digest), None)


def _after_cloning(
    chunks: list[Chunk], seeds: Sequence[Seed], target: Path, size: int
) -> list[Chunk]:
    """Clones into `target` the chunks that a seed has, and returns the others."""
    found = [(chunk, _seed_of(chunk, seeds)) for chunk in chunks]
    for seed in seeds:
        runs = join(Extent(chunk.number * size, size) for chunk, its in found if its is seed)
        with seed.path.open("rb") as reader, target.open("r+b") as writer:
            for run in runs:
                end = run.offset + run.length
                reflinks.clone_range(reader.fileno(), writer.fileno(), run.offset, end, run.offset)
    return [chunk for chunk, its in found if its is None]


def _batches(wanted: Iterable[tuple[Place, Chunk]]) -> Iterator[list[tuple[Place, Chunk]]]:
    """Groups chunks that lie close together in a pack, each group for one request."""
    batch: list[tuple[Place, Chunk]] = []
    for place, chunk in sorted(wanted, key=lambda each: (each[0].pack.id, each[0].offset)):
        if batch:
            first, last = batch[0][0], batch[-1][0]
            near = place.offset - last.offset - last.length <= _GAP_BYTES
            if place.pack != first.pack or not near or place.offset - first.offset >= RANGE_BYTES:
                yield batch
                batch = []
        batch.append((place, chunk))
    if batch:
        yield batch
