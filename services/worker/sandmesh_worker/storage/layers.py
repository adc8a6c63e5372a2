"""Makes one disk of a template's and what a guest wrote over it, sharing the blocks of both.

Each filesystem becomes a partition, and the guest lays them over one another when it boots.
"""

import struct
import uuid
import zlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path

from sandmesh_worker import reflinks
from sandmesh_worker.storage import sparse

_MIB = 1 << 20
_SECTOR = 512
_SECTORS_PER_MIB = _MIB // _SECTOR
_ENTRY = struct.Struct("<16s16sQQ80x")
_ENTRIES = 128
_TABLE_SECTORS = _ENTRIES * _ENTRY.size // _SECTOR
_HEADER = struct.Struct("<8sIII4xQQQQ16sQIII")
_LINUX_FILESYSTEM = uuid.UUID("0fc63daf-8483-4772-8e79-3d69d8477de4").bytes_le


def sizes_with(below: Path, layers_mib: Sequence[int], top: Path) -> tuple[int, ...]:
    """The layers of the disk that `stack` makes."""
    return (*(layers_mib or [_size_mib(below)]), _size_mib(top))


def stack(below: Path, layers_mib: Sequence[int], top: Path, target: Path) -> None:
    """Writes a disk of the layers of `below`, and then `top`. It blocks, and is repeatable.

    `layers_mib` is empty if `below` is a single filesystem.
    """
    sizes = sizes_with(below, layers_mib, top)
    # The first and last MiB are for the two copies of the partition table.
    skipped = _MIB if layers_mib else 0
    top_start = (1 + sum(sizes[:-1])) * _MIB
    with target.open("xb", buffering=0) as file:
        file.truncate((sum(sizes) + 2) * _MIB)
        for source, margin, start in ((below, skipped, _MIB), (top, 0, top_start)):
            with source.open("rb", buffering=0) as reader:
                end = source.stat().st_size - margin
                reflinks.clone_range(reader.fileno(), file.fileno(), margin, end, start)
        for sector, data in _partition_table(sizes):
            sparse.write_at(file.fileno(), sector * _SECTOR, data)


def stack_all(files: Sequence[Path], target: Path) -> None:
    """Writes the disk that `stack` makes of these, one after another."""
    below, sizes = files[0], tuple[int, ...]()
    for top in files[1:]:
        stack(below, sizes, top, stacked := target.with_suffix(".next"))
        sizes, below = sizes_with(below, sizes, top), stacked.replace(target)


def places(layers_mib: Sequence[int]) -> list[tuple[int, int]]:
    """The offset and size in bytes of each layer, on the disk that `stack` makes."""
    starts = accumulate(layers_mib, initial=1)
    return [(start * _MIB, size * _MIB) for start, size in zip(starts, layers_mib, strict=False)]


def _size_mib(path: Path) -> int:
    return -(-path.stat().st_size // _MIB)


def _partition_table(sizes_mib: Sequence[int]) -> list[tuple[int, bytes]]:
    """A GPT, as the sectors at which its pieces go."""
    table, start = b"", _SECTORS_PER_MIB
    for number, size in enumerate(sizes_mib, start=1):
        end = start + size * _SECTORS_PER_MIB
        table += _ENTRY.pack(_LINUX_FILESYSTEM, uuid.UUID(int=number).bytes_le, start, end - 1)
        start = end
    table = table.ljust(_TABLE_SECTORS * _SECTOR, b"\0")
    last = start + _SECTORS_PER_MIB - 1
    protective = struct.pack("<446x4xB3xII48xH", 0xEE, 1, min(last, 0xFFFFFFFF), 0xAA55)
    pieces = [(0, protective)]
    for own, other, table_sector in ((1, last, 2), (last, 1, last - _TABLE_SECTORS)):
        usable = (_SECTORS_PER_MIB, start - 1)
        rest = (own, other, *usable, b"sandmesh layers", table_sector, _ENTRIES, _ENTRY.size)
        header = _HEADER.pack(b"EFI PART", 0x10000, _HEADER.size, 0, *rest, zlib.crc32(table))
        checked = header[:16] + struct.pack("<I", zlib.crc32(header)) + header[20:]
        pieces += [(own, checked), (table_sector, table)]
    return pieces
