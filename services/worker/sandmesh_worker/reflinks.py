"""Copies parts of sparse files: by reflink where the filesystem has them, else by their data."""

import ctypes
import errno
import fcntl
import os
import struct
from collections.abc import Iterator

from sandmesh_worker.threads import call_libc

_FICLONERANGE = 0x4020940D
_RANGE = struct.Struct("=qQQQ")
# Another filesystem, none with reflinks, or a range that is not whole blocks.
_NO_REFLINK = (errno.EXDEV, errno.EOPNOTSUPP, errno.ENOTTY, errno.EINVAL)
_KEEP_SIZE, _PUNCH_HOLE = 0x1, 0x2


def data_ranges(descriptor: int, start: int, end: int) -> Iterator[tuple[int, int]]:
    """The start and end of each run of data between two offsets."""
    while start < end:
        try:
            start = os.lseek(descriptor, start, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        if start < end:
            stop = min(os.lseek(descriptor, start, os.SEEK_HOLE), end)
            yield start, stop
            start = stop


def clone_file(reader: int, writer: int) -> None:
    """Makes an empty file equal to another."""
    size = os.fstat(reader).st_size
    os.ftruncate(writer, size)
    clone_range(reader, writer, 0, size, 0)


def clone_range(reader: int, writer: int, start: int, end: int, to: int) -> None:
    """Puts a range of one file at the offset `to` of another, which must have a hole there."""
    if start < end and not _reflink(reader, writer, start, end - start, to):
        for offset, stop in data_ranges(reader, start, end):
            _copy(reader, writer, offset, stop, to + offset - start)


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    """Makes a range read as zeros, and frees its blocks."""
    bounds = ctypes.c_int64(offset), ctypes.c_int64(length)
    call_libc("fallocate", descriptor, _KEEP_SIZE | _PUNCH_HOLE, *bounds)


def _reflink(reader: int, writer: int, offset: int, length: int, to: int) -> bool:
    try:
        fcntl.ioctl(writer, _FICLONERANGE, _RANGE.pack(reader, offset, length, to))
    except OSError as error:
        if error.errno not in _NO_REFLINK:
            raise
        return False
    return True


def _copy(reader: int, writer: int, offset: int, end: int, to: int) -> None:
    os.lseek(writer, to, os.SEEK_SET)
    while offset < end:
        # Unlike copy_file_range, this also crosses filesystems.
        copied = os.sendfile(writer, reader, offset, end - offset)
        if not copied:
            raise OSError(errno.EIO, "the file shrank while it was copied")
        offset += copied
