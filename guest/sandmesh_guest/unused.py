"""Lists the parts of a frozen ext4 disk that no file uses, where deleted data may remain.

A build runs this in its guest, with the disk as standard input, and the worker erases those parts
of its copy. So the host never parses a guest's filesystem. A trim would not do: it misses the
journal, deleted inodes, and blocks that are set aside for a file but not yet written.
"""

import os
import struct
import sys
from collections.abc import Iterator

# The output: an offset and a length in bytes, for each range in rising order.
RANGE = struct.Struct("<QQ")

_BLOCK = 4096
_DISK = 0
# From the superblock, the fields in the order that `_Filesystem` names them.
_SUPERBLOCK = struct.Struct("<4xI16xI4xI4xI12xH30xH6xII120xI26xH80xI")
# A group's descriptor has the low halves of four numbers, its flags, and then the high halves.
_GROUP_LOW, _GROUP_HIGH = struct.Struct("<IIIH4xH"), struct.Struct("<32xIIIH")
_GROUP_BYTES = 64
_MAGIC = 0xEF53
# Needs recovery, meta_bg and inline_data; and bigalloc.
_UNKNOWN_INCOMPATIBLE, _UNKNOWN_READ_ONLY = 0x4 | 0x10 | 0x8000, 0x200
_INODES_UNINITIALIZED, _BLOCKS_UNINITIALIZED = 1, 2
_HAS_EXTENTS = 0x80000
# An extent that is longer than this is allocated but not written, and this much shorter.
_UNWRITTEN = 1 << 15

_Span = tuple[int, int]


class _Filesystem:
    """Reads ext4's layout. Each span is a start and an end in bytes."""

    def __init__(self) -> None:
        (
            blocks,
            log_block_kib,
            self._group_blocks,
            self._group_inodes,
            magic,
            self._inode_bytes,
            incompatible,
            read_only,
            self._journal,
            descriptor_bytes,
            blocks_high,
        ) = _SUPERBLOCK.unpack_from(_read(0), 1024)
        unknown = incompatible & _UNKNOWN_INCOMPATIBLE or read_only & _UNKNOWN_READ_ONLY
        found = (magic, 1024 << log_block_kib, descriptor_bytes)
        if unknown or found != (_MAGIC, _BLOCK, _GROUP_BYTES):
            sys.exit("the disk is not frozen, or its filesystem's features were changed")
        self._blocks = blocks | blocks_high << 32
        self._descriptors = _read(1, -(-self._blocks // self._group_blocks) * _GROUP_BYTES)

    def unused(self) -> Iterator[_Span]:
        for group, first in enumerate(range(0, self._blocks, self._group_blocks)):
            *low, flags = _GROUP_LOW.unpack_from(self._descriptors, group * _GROUP_BYTES)
            high = _GROUP_HIGH.unpack_from(self._descriptors, group * _GROUP_BYTES)
            block_bitmap, inode_bitmap, table = (low[n] | high[n] << 32 for n in range(3))
            free_blocks = low[3] | high[3] << 16
            count = min(self._group_blocks, self._blocks - first)
            if free_blocks == count:
                yield first * _BLOCK, (first + count) * _BLOCK
            elif not flags & _BLOCKS_UNINITIALIZED:
                for start, end in _free_runs(_bits(block_bitmap, count)):
                    yield (first + start) * _BLOCK, (first + end) * _BLOCK
            initialized = not flags & _INODES_UNINITIALIZED
            bits = _bits(inode_bitmap, self._group_inodes) if initialized else ""
            for start, end in _free_runs(bits.ljust(self._group_inodes, "0")):
                offset = table * _BLOCK
                yield offset + start * self._inode_bytes, offset + end * self._inode_bytes
            yield from self._in_files(table, bits, group * self._group_inodes + 1)

    def _in_files(self, table: int, in_use: str, first_number: int) -> Iterator[_Span]:
        inodes = _read(table, (in_use.rfind("1") + 1) * self._inode_bytes)
        layout = f"<26xH4xI4x60s{self._inode_bytes - 100}x"
        for index, (links, flags, root) in enumerate(struct.iter_unpack(layout, inodes)):
            if in_use[index] == "0" or not flags & _HAS_EXTENTS:
                continue
            # A freeze empties the journal, so only its first block, the header, still counts.
            is_journal = first_number + index == self._journal
            for position, start, length in _extents(root):
                if length > _UNWRITTEN:
                    yield start * _BLOCK, (start + length - _UNWRITTEN) * _BLOCK
                elif is_journal:
                    yield (start + (position == 0)) * _BLOCK, (start + length) * _BLOCK
                elif not links:
                    # Deleted, but a process still has it open.
                    yield start * _BLOCK, (start + length) * _BLOCK


def _extents(node: bytes) -> Iterator[tuple[int, int, int]]:
    """Each extent below a node of a file's tree: its block in the file, on disk, and its length."""
    count, depth = struct.unpack_from("<2xH2xH", node)
    entries = node[12 : 12 + 12 * count]
    if depth:
        for low, high in struct.iter_unpack("<4xIH2x", entries):
            yield from _extents(_read(low | high << 32))
    else:
        for position, length, high, low in struct.iter_unpack("<IHHI", entries):
            yield position, low | high << 32, length


def _read(block: int, length: int = _BLOCK) -> bytes:
    data = os.pread(_DISK, length, block * _BLOCK)
    if len(data) != length:
        sys.exit("the filesystem is larger than its disk")
    return data


def _bits(block: int, count: int) -> str:
    return f"{int.from_bytes(_read(block), 'little'):0{8 * _BLOCK}b}"[::-1][:count]


def _free_runs(bits: str) -> Iterator[tuple[int, int]]:
    bits, end = bits + "1", 0
    while (start := bits.find("0", end)) >= 0:
        end = bits.find("1", start)
        yield start, end


def main() -> None:
    os.posix_fadvise(_DISK, 0, 0, os.POSIX_FADV_RANDOM)
    joined: list[_Span] = []
    for start, end in sorted(_Filesystem().unused()):
        if joined and start <= joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    sys.stdout.buffer.write(b"".join(RANGE.pack(start, end - start) for start, end in joined))


if __name__ == "__main__":
    main()
