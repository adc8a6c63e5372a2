"""Sparse files, handled at the cost of their data and not of their size."""

import errno
import hashlib
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from sandmesh_common.files import sync_path
from sandmesh_worker import reflinks
from sandmesh_worker.drivers.interface import Extent

CHUNK_BYTES = 1 << 20
_FLUSHES_AT_ONCE = 16


def data_extents(descriptor: int) -> list[Extent]:
    ranges = reflinks.data_ranges(descriptor, 0, os.fstat(descriptor).st_size)
    return [Extent(start, end - start) for start, end in ranges]


def subtract(extents: Iterable[Extent], holes: Iterable[Extent]) -> list[Extent]:
    """The parts of `extents` outside `holes`. Neither may overlap itself."""
    remaining = sorted(holes, key=lambda hole: hole.offset, reverse=True)
    result = []
    for extent in sorted(extents, key=lambda extent: extent.offset):
        start, end = extent.offset, extent.offset + extent.length
        while remaining and remaining[-1].offset < end:
            hole = remaining[-1]
            if hole.offset > start:
                result.append(Extent(start, hole.offset - start))
            start = max(start, hole.offset + hole.length)
            if start > end:
                break
            remaining.pop()
        if start < end:
            result.append(Extent(start, end - start))
    return result


def read_chunks(path: Path, extents: Iterable[Extent] | None = None) -> Iterator[tuple[int, bytes]]:
    """Offsets and bytes of the given extents, or else of all of the file's data."""
    with path.open("rb", buffering=0) as file:
        for extent in data_extents(file.fileno()) if extents is None else extents:
            end = extent.offset + extent.length
            for offset in range(extent.offset, end, CHUNK_BYTES):
                length = min(CHUNK_BYTES, end - offset)
                data = os.pread(file.fileno(), length, offset)
                if len(data) != length:
                    raise OSError(errno.EIO, "the file is shorter than its extents", str(path))
                yield offset, data


def write_at(descriptor: int, offset: int, data: bytes) -> None:
    view = memoryview(data)
    while view:
        written = os.pwrite(descriptor, view, offset)
        view, offset = view[written:], offset + written


def clone(source: Path, target: Path) -> None:
    """Makes a new file: a reflink where the filesystem has them, and a sparse copy elsewhere."""
    with source.open("rb", buffering=0) as reader, target.open("xb", buffering=0) as writer:
        reflinks.clone_file(reader.fileno(), writer.fileno())


def flush(paths: Sequence[Path]) -> None:
    """Makes files and folders durable. Several at once share the disk's flushes."""
    with ThreadPoolExecutor(_FLUSHES_AT_ONCE) as pool:
        list(pool.map(sync_path, paths))


def content_digest(path: Path) -> str:
    """A checksum that skips zeros, and so is the same however a copy lays out its holes."""
    checksum = hashlib.sha256(path.stat().st_size.to_bytes(8, "big"))
    with path.open("rb", buffering=0) as file:
        blocks = {
            block
            for extent in data_extents(file.fileno())
            for block in range(
                extent.offset // CHUNK_BYTES, (extent.offset + extent.length - 1) // CHUNK_BYTES + 1
            )
        }
        for block in sorted(blocks):
            data = os.pread(file.fileno(), CHUNK_BYTES, block * CHUNK_BYTES)
            if data != bytes(len(data)):
                checksum.update(block.to_bytes(8, "big"))
                checksum.update(data)
    return checksum.hexdigest()


def allocated_bytes(path: Path | os.DirEntry[str]) -> int:
    """The disk that a file, or everything in a folder, takes. Zero for what is gone."""
    try:
        if path.is_dir():
            with os.scandir(path) as children:
                return sum(map(allocated_bytes, children))
        return path.stat().st_blocks * 512
    except FileNotFoundError:
        return 0
