"""Finds and copies the pages that a VM has written, by asking the host's kernel.

Guest RAM is a private mapping, so a write turns a page of the image into an anonymous page for
good. The set of anonymous pages is therefore the cumulative difference, whoever wrote them (a vCPU,
a device, KVM), and reading it resets nothing.
"""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.interface import Extent

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# The top byte of each 8-byte entry in /proc/PID/pagemap.
_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_IS_WRITTEN = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _FILE for top in range(256))
_ZERO_PAGE = bytes(PAGE_BYTES)


@dataclass(frozen=True)
class Region:
    """A part of guest RAM: where the VMM has it, and where it belongs in a memory file."""

    address: int
    offset: int
    length: int


def mapped_regions(pid: int, name: str) -> list[Region]:
    """The process's private mappings of the file with this name."""
    pattern = rf"^(\w+)-(\w+) rw-p (\w+) .*/{re.escape(name)}$"
    maps = Path(f"/proc/{pid}/maps").read_text(errors="replace")
    regions = [
        Region(int(start, 16), int(offset, 16), int(end, 16) - int(start, 16))
        for start, end, offset in re.findall(pattern, maps, re.MULTILINE)
    ]
    return sorted(regions, key=lambda region: region.offset)


def cover(regions: Sequence[Region], size: int) -> bool:
    """Whether the regions are, in order, exactly a memory file of this size."""
    whole = join(Extent(region.offset, region.length) for region in regions)
    return whole == [Extent(0, size)]


def join(extents: Iterable[Extent]) -> list[Extent]:
    """Merges neighbours in a rising sequence."""
    joined: list[Extent] = []
    for extent in extents:
        if joined and joined[-1].offset + joined[-1].length == extent.offset:
            joined[-1] = Extent(joined[-1].offset, joined[-1].length + extent.length)
        else:
            joined.append(extent)
    return joined


def copy_written(
    pid: int, regions: Sequence[Region], target: int, skip_zeros: bool
) -> list[Extent]:
    """Makes `target` a sparse file that holds only those pages, at their own offsets."""
    copied = []
    os.ftruncate(target, 0)
    os.ftruncate(target, sum(region.length for region in regions))
    with (
        open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap,
        open(f"/proc/{pid}/mem", "rb", buffering=0) as memory,
    ):
        for region in regions:
            for address, length in _written(pagemap.fileno(), region):
                data = _read(memory.fileno(), length, address)
                offset = region.offset + address - region.address
                for start, end in _nonzero(data) if skip_zeros else [(0, length)]:
                    _write(target, memoryview(data)[start:end], offset + start)
                    copied.append(Extent(offset + start, end - start))
    return join(copied)


def _written(pagemap: int, region: Region) -> Iterator[tuple[int, int]]:
    """The address and length of each run of written pages, in pieces that are cheap to hold."""
    end = region.address + region.length
    for address in range(region.address, end, limits.SCAN_BYTES):
        count = min(limits.SCAN_BYTES, end - address) // PAGE_BYTES
        entries = _read(pagemap, count * _ENTRY_BYTES, address // PAGE_BYTES * _ENTRY_BYTES)
        flags = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(_IS_WRITTEN)
        for start, stop in _runs(flags):
            for piece in range(start, stop, limits.COPY_BYTES):
                yield address + piece, min(limits.COPY_BYTES, stop - piece)


def _nonzero(data: bytes) -> Iterator[tuple[int, int]]:
    starts = range(0, len(data), PAGE_BYTES)
    return _runs(bytes(not data.startswith(_ZERO_PAGE, start) for start in starts))


def _runs(flags: bytes) -> Iterator[tuple[int, int]]:
    """The byte range of each run of pages whose flag is 1."""
    for run in re.finditer(b"\x01\x01*", flags):
        yield run.start() * PAGE_BYTES, run.end() * PAGE_BYTES


def _read(descriptor: int, length: int, offset: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    if len(data) != length:
        raise OSError("the VMM's memory is gone")
    return data


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
