"""Proves that a file is the same on two ext4 disks, without reading its content.

The host says which ranges of the disks differ. An inode with the same bytes on both, and no block
in those ranges, is the same file whatever its times say. This only saves work: whatever is not
understood here is not proven, and is then read through the kernel.
"""

import os
import stat
import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import lru_cache

from sandmesh_guest.changes.limits import BLOCK_BYTES

# A start and an end, in bytes.
Span = tuple[int, int]

# The superblock's fields that decide how a file reads: the sizes of a block and a group, that of an
# inode, the features, the UUID, the hash of names, and the seed of checksums.
_FORMAT = struct.Struct("<20xII12xI44xH2xIII16s116x17sxH96xI268xI")
_INODE = struct.Struct("<H2xI20xII4x60s4xII6xH136x")
# Its mode, flags, tree's header, first extent, and the two halves of its block of attributes.
_SMALL_FILE = struct.Struct("<H30xI4xHH2xH8xHHI40xI10xH136x")
_TABLE = struct.Struct("<8xI28xI20x")
_NEEDS_RECOVERY, _ORPHANS_PRESENT = 0x4, 0x10000
# filetype, extents, 64bit, flex_bg and metadata_csum_seed.
_KNOWN_INCOMPATIBLE = 0x2 | 0x40 | 0x80 | 0x200 | 0x2000
_HAS_EXTENTS, _INLINE_DATA = 0x80000, 0x10000000
_EXTENT_MAGIC, _MAX_TREE_DEPTH, _UNWRITTEN = 0xF30A, 5, 1 << 15
_WITHOUT_BLOCKS = (stat.S_IFCHR, stat.S_IFBLK, stat.S_IFIFO, stat.S_IFSOCK)
_INODES_IN_PIECE = 128
# The disk's owner decides how large a file's tree of extents is.
_MAX_TREE_BLOCKS = 4096


class _UnprovenError(Exception):
    """The structure is unusual, or differs between the disks."""


class _Disk:
    """Reads the inodes of one filesystem."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        first, log_size, self._group_inodes, inode_size, _, needed, optional, *rest = (
            _FORMAT.unpack(os.pread(descriptor, _FORMAT.size, 1024))
        )
        needed, optional = needed & ~_NEEDS_RECOVERY, optional & ~_ORPHANS_PRESENT
        self.format = (self._group_inodes, needed, optional, *rest)
        self.is_usual = (
            (first, log_size, inode_size, rest[2]) == (0, 2, _INODE.size, _TABLE.size)
            and not needed & ~_KNOWN_INCOMPATIBLE
            and self._group_inodes > 0
        )
        self.piece = lru_cache(256)(self._read_piece)

    def place_of(self, number: int) -> tuple[int, int, int]:
        """An inode's group, its piece of that group's table, and its index in the piece."""
        group, index = divmod(number - 1, self._group_inodes)
        return group, index // _INODES_IN_PIECE, index % _INODES_IN_PIECE

    def inode(self, number: int) -> bytes:
        group, piece, index = self.place_of(number)
        return self.piece(group, piece)[index * _INODE.size : (index + 1) * _INODE.size]

    def _read_piece(self, group: int, piece: int) -> bytes:
        described = os.pread(self.descriptor, _TABLE.size, BLOCK_BYTES + group * _TABLE.size)
        low, high = _TABLE.unpack(described)
        first = piece * _INODES_IN_PIECE
        size = min(_INODES_IN_PIECE, self._group_inodes - first) * _INODE.size
        table = (low | high << 32) * BLOCK_BYTES
        return os.pread(self.descriptor, size, table + first * _INODE.size)


class Blocks:
    """Answers for the inode of one number on both disks. `edges` bound the ranges that differ."""

    def __init__(self, before: int, after: int, edges: Sequence[int]) -> None:
        self._before, self._after = _Disk(before), _Disk(after)
        self._edges = edges
        self._comparable = (
            self._before.is_usual
            and self._after.is_usual
            and self._before.format == self._after.format
        )
        # By number, the types of those that are proven in bulk.
        self._proven: dict[int, int] = {}
        self._scanned: set[tuple[int, int]] = set()

    def type_if_same(self, number: int) -> int:
        """Its `S_IFMT` if its attributes and its blocks are the same, and otherwise 0."""
        if proven := self._proven.get(number):
            return proven
        try:
            self._scan_around(number)
            old, new = self._inodes(number)
            if old != new:
                return 0
            mode, _, sectors, flags, root, xattrs, _, xattrs_high = _INODE.unpack(new)
            if xattrs or xattrs_high:
                self._require_same(xattrs | xattrs_high << 32)
            kind: int = mode & 0o170000
            if kind in _WITHOUT_BLOCKS or (kind == stat.S_IFLNK and not sectors):
                return kind
            for _, block, count in self._extents(flags, root):
                self._require_same(block, count)
        except (_UnprovenError, struct.error, OSError, OverflowError):
            return 0
        return kind

    def spans_that_may_differ(self, number: int) -> list[Span] | None:
        """The parts of a regular file that have to be read. None if all of it has."""
        try:
            old, new = ((each[3], each[4]) for each in map(_INODE.unpack, self._inodes(number)))
            if old != new:
                return None
            return [
                (start + (position - block) * BLOCK_BYTES, end + (position - block) * BLOCK_BYTES)
                for position, block, count in self._extents(*new)
                for start, end in self._differing(
                    block * BLOCK_BYTES, (block + count) * BLOCK_BYTES
                )
            ]
        except (_UnprovenError, struct.error, OSError, OverflowError):
            return None

    def _scan_around(self, number: int) -> None:
        """Proves an inode's neighbours that have one extent, which is most, at less cost each."""
        if not self._comparable:
            return
        group, piece, index = self._after.place_of(number)
        if (group, piece) in self._scanned:
            return
        self._scanned.add((group, piece))
        if (inodes := self._after.piece(group, piece)) != self._before.piece(group, piece):
            return
        for each, fields in enumerate(_SMALL_FILE.iter_unpack(inodes), number - index):
            mode, flags, magic, count, depth, length, high, low, xattrs, xattrs_high = fields
            plain = flags & (_HAS_EXTENTS | _INLINE_DATA) == _HAS_EXTENTS and magic == _EXTENT_MAGIC
            small = count == 1 and not (depth or high or xattrs or xattrs_high)
            if plain and small and self._is_same(low, length):
                self._proven[each] = mode & 0o170000

    def _inodes(self, number: int) -> tuple[bytes, bytes]:
        if not self._comparable:
            raise _UnprovenError
        return self._before.inode(number), self._after.inode(number)

    def _extents(self, flags: int, root: bytes) -> Iterator[tuple[int, int, int]]:
        """Each extent's block in the file, its block on the disk, and its length."""
        if flags & (_HAS_EXTENTS | _INLINE_DATA) != _HAS_EXTENTS:
            raise _UnprovenError
        nodes, read = [(root, root[6])], 0
        while nodes:
            node, expected_depth = nodes.pop()
            magic, count, depth = struct.unpack_from("<HH2xH", node)
            entries = node[12 : 12 + 12 * count]
            sound = depth == expected_depth <= _MAX_TREE_DEPTH and len(entries) == 12 * count
            if magic != _EXTENT_MAGIC or not sound:
                raise _UnprovenError
            if not depth:
                for position, length, high, low in struct.iter_unpack("<IHHI", entries):
                    yield position, low | high << 32, length - _UNWRITTEN * (length > _UNWRITTEN)
                continue
            if (read := read + count) > _MAX_TREE_BLOCKS:
                raise _UnprovenError
            for low, high in struct.iter_unpack("<4xIH2x", entries):
                self._require_same(block := low | high << 32)
                child = os.pread(self._after.descriptor, BLOCK_BYTES, block * BLOCK_BYTES)
                nodes.append((child, depth - 1))

    def _require_same(self, block: int, count: int = 1) -> None:
        if not self._is_same(block, count):
            raise _UnprovenError

    def _is_same(self, block: int, count: int) -> bool:
        edges, end = self._edges, (block + count) * BLOCK_BYTES
        index = bisect_right(edges, block * BLOCK_BYTES)
        return not index % 2 and (index == len(edges) or edges[index] >= end)

    def _differing(self, start: int, end: int) -> Iterator[Span]:
        edges = self._edges
        for index in range(bisect_right(edges, start) // 2 * 2, len(edges), 2):
            if edges[index] >= end:
                return
            yield max(start, edges[index]), min(end, edges[index + 1])
