"""Asks a filesystem where a file's blocks are, which shows what two files share."""

import errno
import fcntl
import struct
from pathlib import Path
from typing import NamedTuple

_FIEMAP = 0xC020660B
_REQUEST = struct.Struct("=QQIII4x")
_EXTENT = struct.Struct("=QQQ16xI12x")
_EXTENTS_IN_CALL = 2048
_LAST, _UNWRITTEN, _MERGED, _SHARED = 0x1, 0x800, 0x1000, 0x2000
_END = 2**63 - 1


class Placed(NamedTuple):
    """A range of a file, and its address on the filesystem."""

    offset: int
    length: int
    # None if it has none that identifies its content: not yet allocated, inline or compressed.
    address: int | None
    # False for blocks that are set aside, and read as zeros.
    written: bool


def physical_map(file: Path | int, start: int = 0, end: int = _END) -> list[Placed]:
    """A file's extents that touch a range, in order. Empty on a filesystem that does not tell."""
    if isinstance(file, Path):
        with file.open("rb", buffering=0) as opened:
            return physical_map(opened.fileno(), start, end)
    found: list[Placed] = []
    answer = bytearray(_REQUEST.size + _EXTENT.size * _EXTENTS_IN_CALL)
    while True:
        _REQUEST.pack_into(answer, 0, start, end - start, 0, 0, _EXTENTS_IN_CALL)
        try:
            fcntl.ioctl(file, _FIEMAP, answer)
        except OSError as error:
            if error.errno in (errno.EOPNOTSUPP, errno.ENOTTY):
                return []
            raise
        count, flags = _REQUEST.unpack_from(answer)[3], _LAST
        listed = memoryview(answer)[_REQUEST.size : _REQUEST.size + count * _EXTENT.size]
        for offset, address, length, flags in _EXTENT.iter_unpack(listed):
            plain = not flags & ~(_LAST | _UNWRITTEN | _MERGED | _SHARED)
            found.append(Placed(offset, length, address if plain else None, not flags & _UNWRITTEN))
            start = offset + length
        if flags & _LAST or start >= end:
            return found
