"""A snapshot's checksums: the SHA-256 of each chunk of its files that is not all zeros."""

import hashlib
import os
import struct
import threading
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import CancelledError
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sandmesh_worker import reflinks
from sandmesh_worker.documents import DamagedError, Document, Value
from sandmesh_worker.storage.extents import physical_map

# Part of the format. A guest scatters its writes to memory far more than those to its disk.
_DISK_CHUNK_BYTES = 256 << 10
_OTHER_CHUNK_BYTES = 64 << 10
# A guest can make every block an extent of its own, so only this much is mapped at a time.
_WINDOW_BYTES = 64 << 20
_ENTRY = struct.Struct(">I32s")
_ZEROS = bytes(_DISK_CHUNK_BYTES)

# By a chunk's number.
Digests = dict[int, bytes]


def chunk_bytes(part: str) -> int:
    return _DISK_CHUNK_BYTES if part == "disk" else _OTHER_CHUNK_BYTES


class FileSums(Value):
    """One file's size, and the number and digest of each of its chunks, in order."""

    size: int
    chunks: bytes

    @classmethod
    def of(cls, size: int, digests: Digests) -> Self:
        return cls(size=size, chunks=b"".join(_ENTRY.pack(*e) for e in sorted(digests.items())))

    def digests(self) -> Digests:
        if len(self.chunks) % _ENTRY.size:
            raise DamagedError("its checksums are cut short")
        return dict(_ENTRY.iter_unpack(self.chunks))


class Sums(Document):
    """The checksums of one part, by each file's path in the snapshot."""

    files: dict[str, FileSums]


@dataclass(frozen=True)
class Relative:
    """An open file that never changes, and may share blocks with the one that is being read."""

    descriptor: int
    digests: Digests


def files_of(folder: Path, part: str) -> dict[str, Path]:
    """The files of a part, which is one file or a folder of them."""
    path = folder / part
    return {f"{part}/{e.name}": e for e in path.iterdir()} if path.is_dir() else {part: path}


def read_chunk(descriptor: int, number: int, size: int) -> bytes:
    return os.pread(descriptor, size, number * size)


def sum_file(
    path: Path, size: int, relatives: Iterable[Relative] = (), stop: threading.Event | None = None
) -> FileSums:
    """Checksums a file in chunks of `size`. It reads none that it shares with a relative."""
    digests: Digests = {}
    with path.open("rb", buffering=0) as file:
        descriptor = file.fileno()
        length = os.fstat(descriptor).st_size
        for start in range(0, length, _WINDOW_BYTES):
            if stop and stop.is_set():
                raise CancelledError
            window = start, min(start + _WINDOW_BYTES, length)
            unread = set(_chunks_in(reflinks.data_ranges(descriptor, *window), size))
            for relative in relatives if unread else ():
                shared = unread & _shared_chunks(descriptor, relative.descriptor, size, window)
                digests |= {n: relative.digests[n] for n in shared if n in relative.digests}
                unread -= shared
            for number in sorted(unread):
                if not _ZEROS.startswith(data := read_chunk(descriptor, number, size)):
                    digests[number] = hashlib.sha256(data).digest()
            if unread and size == _DISK_CHUNK_BYTES:
                # No VM reads this file, so its pages would only push out those that one does.
                os.posix_fadvise(descriptor, start, _WINDOW_BYTES, os.POSIX_FADV_DONTNEED)
    return FileSums.of(length, digests)


def sum_part(
    folder: Path,
    part: str,
    relatives: Iterable[Relative] = (),
    stop: threading.Event | None = None,
) -> Sums:
    files, size = files_of(folder, part), chunk_bytes(part)
    return Sums(files={name: sum_file(files[name], size, relatives, stop) for name in files})


def _chunks_in(ranges: Iterable[tuple[int, int]], size: int) -> Iterator[int]:
    for start, end in ranges:
        yield from range(start // size, (end - 1) // size + 1)


def _shared_chunks(one: int, other: int, size: int, window: tuple[int, int]) -> set[int]:
    """The chunks whose data is in the very same blocks in two flushed files of one size."""
    first, second = os.fstat(one), os.fstat(other)
    if (first.st_dev, first.st_size) != (second.st_dev, second.st_size):
        return set()
    # Where each file's mapping changes, and to what: its distance from offset to address.
    edges = [_edges(one, *window), _edges(other, *window)]
    same, different = [], []
    shifts: list[float | None] = [None, None]
    start = 0
    for offset in sorted(edges[0].keys() | edges[1].keys()):
        if shifts[0] != shifts[1]:
            different.append((start, offset))
        elif shifts[0] is not None:
            same.append((start, offset))
        start, shifts = offset, [e.get(offset, s) for e, s in zip(edges, shifts, strict=True)]
    return set(_chunks_in(same, size)) - set(_chunks_in(different, size))


def _edges(descriptor: int, start: int, end: int) -> Mapping[int, float | None]:
    """None stands for zeros, and NaN, which equals nothing, for data with no usable address."""
    edges: dict[int, float | None] = {}
    for offset, length, address, written in physical_map(descriptor, start, end):
        shift = float("nan") if address is None else address - offset if written else None
        edges[max(offset, start)] = shift
        edges[min(offset + length, end)] = None
    return edges
