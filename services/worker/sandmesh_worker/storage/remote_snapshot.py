"""One snapshot's objects in a bucket, under its key. Everything blocks."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

from sandmesh_worker.documents import DamagedError
from sandmesh_worker.storage.bucket import Bucket
from sandmesh_worker.storage.encryption import CHUNK_BYTES, Decryptor, Reader, Writer, encrypting
from sandmesh_worker.storage.folder_store import FolderStore
from sandmesh_worker.storage.parts import Part
from sandmesh_worker.storage.snapshots import MANIFEST, PARTS, Manifest, explained

SNAPSHOTS = "snapshots/"


class RemoteSnapshot:
    """Uploads, downloads and reads a snapshot, which is encrypted in the bucket."""

    def __init__(self, bucket: Bucket, key: bytes) -> None:
        self._bucket = bucket
        self._key = key

    @contextmanager
    def open(self, snapshot_id: str, name: str) -> Iterator[Reader]:
        label = f"{SNAPSHOTS}{snapshot_id}/{name}"
        with self._bucket.open(label) as body:
            yield Decryptor(body, self._key, label)

    def upload(self, manifest: Manifest, local: FolderStore) -> None:
        for name in PARTS:
            with (
                explained(manifest.id, f"{name} part"),
                local.open(manifest.id, name) as source,
                self._create(manifest.id, name) as target,
            ):
                _copy(source, target, manifest.parts[name])
        # Last, since it is what makes the snapshot exist.
        with self._create(manifest.id, MANIFEST) as target:
            target.write(manifest.encode())

    def download(self, manifest: Manifest, local: FolderStore) -> None:
        local.delete(manifest.id)
        with local.upload(manifest.id) as draft:
            for name in PARTS:
                with (
                    explained(manifest.id, f"{name} part"),
                    self.open(manifest.id, name) as source,
                    draft.create(name) as target,
                ):
                    _copy(source, target, manifest.parts[name])
            with draft.create(MANIFEST) as target:
                target.write(manifest.encode())

    @contextmanager
    def _create(self, snapshot_id: str, name: str) -> Iterator[Writer]:
        label = f"{SNAPSHOTS}{snapshot_id}/{name}"
        with self._bucket.create(label) as upload, encrypting(upload, self._key, label) as target:
            yield target


def is_committed(bucket: Bucket, snapshot_id: str) -> bool:
    return bool(bucket.keys(f"{SNAPSHOTS}{snapshot_id}/{MANIFEST}"))


def delete(bucket: Bucket, snapshot_id: str) -> None:
    keys = bucket.keys(f"{SNAPSHOTS}{snapshot_id}/")
    for key in sorted(keys, key=lambda key: not key.endswith(MANIFEST)):
        bucket.delete(key)


def is_whole(manifest: Manifest, local: FolderStore) -> bool:
    """Whether every part of the local copy has its checksum."""
    try:
        for name in PARTS:
            with local.open(manifest.id, name) as source:
                _copy(source, None, manifest.parts[name])
    except (DamagedError, FileNotFoundError):
        return False
    return True


def _copy(source: Reader, target: Writer | None, expected: Part) -> None:
    checksum, size = hashlib.sha256(), 0
    while data := source.read(CHUNK_BYTES):
        if (size := size + len(data)) > expected.size:
            raise DamagedError("it is longer than its manifest says")
        checksum.update(data)
        if target:
            target.write(data)
    if Part(size=size, sha256=checksum.hexdigest()) != expected:
        raise DamagedError("its checksum does not match")
