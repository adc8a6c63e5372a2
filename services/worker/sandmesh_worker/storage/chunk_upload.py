"""Uploads a sealed snapshot, less the chunks that the bucket already has. Everything blocks."""

import itertools
import secrets
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from sandmesh_worker.documents import DamagedError, NewerFormatError
from sandmesh_worker.storage.boot_snapshots import MEMORY
from sandmesh_worker.storage.bucket import in_parallel
from sandmesh_worker.storage.checksums import Digests, chunk_bytes, read_chunk
from sandmesh_worker.storage.chunk_index import (
    INDEX,
    Chunk,
    Index,
    Pack,
    Place,
    chunks_of,
    compress,
    encrypt_chunk,
    packs_worth_keeping,
)
from sandmesh_worker.storage.manifest import MANIFEST, PARTS, Manifest, explained
from sandmesh_worker.storage.remote_snapshot import RemoteFolder
from sandmesh_worker.storage.shared_objects import SharedObjects
from sandmesh_worker.storage.snapshots import LocalSnapshot


def known_places(relatives: Iterable[Path]) -> dict[bytes, Place]:
    """By digest, where the chunks of these snapshots' folders were stored. The last wins."""
    known: dict[bytes, Place] = {}
    for folder, part in itertools.product(relatives, PARTS):
        with suppress(DamagedError, NewerFormatError, FileNotFoundError):
            chunks = Index.read(folder / f"{part}{INDEX}").chunks()
            known |= {chunk.digest: chunk.place for chunk in chunks if chunk.place}
    return known


def upload(
    snapshot: LocalSnapshot,
    manifest: Manifest,
    remote: RemoteFolder,
    objects: SharedObjects,
    known: Mapping[bytes, Place],
    boot_memory: Digests,
) -> None:
    """Returns when any worker of the bucket can restore it."""
    sums = {part: snapshot.sums(part) for part in PARTS}
    chunks = {part: list(chunks_of(sums[part].files)) for part in PARTS}

    def is_stored(chunk: Chunk) -> bool:
        return chunk.file != MEMORY or boot_memory.get(chunk.number) != chunk.digest

    wanted = {chunk.digest: chunk for part in PARTS for chunk in chunks[part] if is_stored(chunk)}
    packs = packs_worth_keeping(known[digest] for digest in wanted if digest in known)
    pack_id = secrets.token_hex(32)
    objects.hold(snapshot.id, [pack_id, *(pack.id for pack in packs)])
    # Only after the hold does this show that a pack will stay.
    usable = set(itertools.compress(packs, in_parallel(lambda pack: objects.has(pack.id), packs)))
    places = {d: known[d] for d in wanted if d in known and known[d].pack in usable}
    if new := [chunk for digest, chunk in wanted.items() if digest not in places]:
        places |= _upload_pack(snapshot, objects, pack_id, new)

    def upload_index(part: str) -> str:
        placed = (c._replace(place=places[c.digest]) if is_stored(c) else c for c in chunks[part])
        index = Index.of(sums[part], placed)
        remote.write(part + INDEX, compress(index.encode()))
        index.write(snapshot.folder / f"{part}{INDEX}", durable=False)
        return index.digest

    indexes = dict(zip(PARTS, in_parallel(upload_index, PARTS), strict=True))
    # Last, since it is what makes the snapshot exist.
    remote.write(MANIFEST, manifest.model_copy(update={"indexes": indexes}).encode())


def _upload_pack(
    snapshot: LocalSnapshot, objects: SharedObjects, pack_id: str, chunks: list[Chunk]
) -> dict[bytes, Place]:
    key, lengths = objects.key_of(pack_id), []

    def encrypted() -> Iterator[bytes]:
        for name, of_file in itertools.groupby(chunks, lambda chunk: chunk.file):
            size = chunk_bytes(part := name.partition("/")[0])
            with explained(snapshot.id, part), (snapshot.folder / name).open("rb") as file:
                for chunk in of_file:
                    data = read_chunk(file.fileno(), chunk.number, size)
                    lengths.append(len(stored := encrypt_chunk(key, chunk.digest, data)))
                    yield stored

    most_bytes = sum(chunk_bytes(chunk.file) for chunk in chunks)
    copy_name = objects.upload_raw(pack_id, encrypted(), most_bytes)
    pack = Pack(id=pack_id, copy_name=copy_name, size=sum(lengths))
    offsets = itertools.accumulate(lengths, initial=0)
    return {
        chunk.digest: Place(pack, offset, length)
        for chunk, offset, length in zip(chunks, offsets, lengths, strict=False)
    }
