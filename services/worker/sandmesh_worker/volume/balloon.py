"""A file in the volume that holds the blocks which have been given back to the host.

XFS cannot shrink, but it never writes to a block of this file, so the image may have a hole
there. Every other block is allocated in the image. The order of steps keeps that true at a crash.
"""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from sandmesh_worker.drivers.interface import Extent
from sandmesh_worker.reflinks import punch_hole
from sandmesh_worker.storage.extents import physical_map
from sandmesh_worker.storage.sparse import subtract
from sandmesh_worker.threads import call_libc
from sandmesh_worker.volume import xfs

NAME = ".balloon"


class Balloon:
    """Moves free blocks between XFS and the host. Its caller holds a lock."""

    def __init__(self, root: int, image: int) -> None:
        self._image = image
        self._file = os.open(NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=root)
        xfs.pin(self._file)

    def size_bytes(self) -> int:
        return os.fstat(self._file).st_blocks * 512

    def inflate(self, size: int) -> None:
        """Gives `size` free bytes to the host, or raises after giving those that XFS had."""
        end = os.fstat(self._file).st_size
        os.ftruncate(self._file, end + size)
        try:
            allocate(self._file, Extent(end, size))
        finally:
            self._punch_image(since=end)

    def deflate(self, size: int) -> bool:
        """Takes up to `size` bytes from the host for XFS. Returns whether it had any to release."""
        if not (extents := self._extents()):
            return False
        with unless_full():
            self._release_largest(extents, size)
            return True
        # Some kernels need free blocks to punch a hole. None needs them to truncate.
        self._punch_image(since=0)
        if extents := self._extents():
            offset, held = extents[-1]
            kept = max(held.length - size, 0)
            allocate(self._image, Extent(held.offset + kept, held.length - kept))
            os.ftruncate(self._file, offset + kept)
        return True

    def repair(self, volume_bytes: int) -> None:
        """Gives the image holes at the balloon's blocks, and nowhere else."""
        holes = self._punch_image(since=0)
        present = [Extent(each.offset, each.length) for each in physical_map(self._image)]
        for missing in subtract(subtract([Extent(0, volume_bytes)], holes), present):
            allocate(self._image, missing)

    def close(self) -> None:
        os.close(self._file)

    def _release_largest(self, extents: list[tuple[int, Extent]], size: int) -> None:
        for offset, held in sorted(extents, key=lambda each: -each[1].length):
            if not (length := min(held.length, size)):
                break
            allocate(self._image, Extent(held.offset, length))
            _punch(self._file, Extent(offset, length))
            size -= length

    def _punch_image(self, since: int) -> list[Extent]:
        # Until XFS has logged that the blocks are the balloon's, a crash could return them to a
        # deleted file, or free them.
        os.fsync(self._file)
        holes = []
        for offset, held in self._extents():
            # A new extent may have merged with the last of the old.
            if offset + held.length > since:
                _punch(self._image, held)
                holes.append(held)
        return holes

    def _extents(self) -> list[tuple[int, Extent]]:
        """Each extent's offset in the balloon, and its place in the image."""
        return [
            (each.offset, Extent(each.address, each.length))
            for each in physical_map(self._file)
            if each.address is not None and not each.written
        ]


@contextmanager
def unless_full() -> Iterator[None]:
    """Ends the block early if a filesystem has no room, or a file is as large as it can be."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise


def allocate(file: int, extent: Extent) -> None:
    # Not `posix_fallocate`, which falls back to writing, and would race with XFS's own writes.
    call_libc("fallocate", file, 0, ctypes.c_int64(extent.offset), ctypes.c_int64(extent.length))


def _punch(file: int, extent: Extent) -> None:
    punch_hole(file, extent.offset, extent.length)
