"""One snapshot's own objects in a bucket, encrypted with its key. Everything blocks."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from sandmesh_worker.storage.bucket import Bucket, in_parallel
from sandmesh_worker.storage.chunk_index import INDEX
from sandmesh_worker.storage.encryption import Decryptor, Reader, encrypted
from sandmesh_worker.storage.manifest import MANIFEST

SNAPSHOTS = "snapshots/"


@dataclass(frozen=True)
class RemoteFolder:
    """The manifest and indexes of one snapshot, or its packed parts."""

    bucket: Bucket
    snapshot_id: str
    key: bytes = field(repr=False)

    @contextmanager
    def open(self, name: str) -> Iterator[Reader]:
        label = f"{SNAPSHOTS}{self.snapshot_id}/{name}"
        with self.bucket.open(label) as body:
            yield Decryptor(body, self.key, label)

    def write(self, name: str, data: bytes) -> None:
        label = f"{SNAPSHOTS}{self.snapshot_id}/{name}"
        self.bucket.upload(label, encrypted([data], self.key, label), len(data))

    def has_indexes(self) -> bool:
        return any(k.endswith(INDEX) for k in self.bucket.keys(f"{SNAPSHOTS}{self.snapshot_id}/"))


def is_committed(bucket: Bucket, snapshot_id: str) -> bool:
    return bool(bucket.keys(f"{SNAPSHOTS}{snapshot_id}/{MANIFEST}"))


def delete(bucket: Bucket, snapshot_id: str) -> None:
    keys = bucket.keys(f"{SNAPSHOTS}{snapshot_id}/")
    # The manifest first, so that half a snapshot is never taken for one.
    in_parallel(bucket.delete, [key for key in keys if key.endswith(MANIFEST)])
    in_parallel(bucket.delete, [key for key in keys if not key.endswith(MANIFEST)])
