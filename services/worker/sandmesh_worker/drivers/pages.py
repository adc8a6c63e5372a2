"""Finds and copies the pages that a VM has written, by asking the host's kernel.

Guest RAM is a private mapping, so a write turns a page of the image into an anonymous page for
good. The set of anonymous pages is therefore the cumulative difference, whoever wrote them (a vCPU,
a device, KVM), and reading it resets nothing. The one exception is memory that the guest gave
back: the VMM maps fresh anonymous memory over it, which is zero wherever it is not written.
"""

import ctypes
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from sandmesh_worker import reflinks
from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.interface import Extent
from sandmesh_worker.threads import call_libc

PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")

# The top byte of each 8-byte entry in /proc/PID/pagemap.
_ENTRY_BYTES = 8
_PRESENT, _SWAPPED, _FILE = 0x80, 0x40, 0x20
_IS_WRITTEN = bytes(bool(top & (_PRESENT | _SWAPPED)) and not top & _FILE for top in range(256))
_IS_PRESENT = bytes(bool(top & _PRESENT) for top in range(256))
_WHOLE_FILE, _START_WRITING = (ctypes.c_int64(0), ctypes.c_int64(0)), 2
_ZEROS = bytes(limits.MEMORY_CHUNK_BYTES)
_ANONYMOUS = re.compile(rb"(\w+)-(\w+) \S+ 0+ 00:00 0\b")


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


def written_extents(pid: int, regions: Sequence[Region]) -> list[Extent]:
    """The chunks of a memory file that have a written page."""
    return _find(pid, regions, _IS_WRITTEN)


def used_extents(pid: int, regions: Sequence[Region]) -> list[Extent]:
    """The chunks of a memory file that have a page that was read or written."""
    return _find(pid, regions, _IS_PRESENT)


def _find(pid: int, regions: Sequence[Region], wanted: bytes) -> list[Extent]:
    with open(f"/proc/{pid}/pagemap", "rb", buffering=0) as pagemap:
        return [each for region in regions for each in _chunks(pagemap.fileno(), region, wanted)]


def copy_written(pid: int, regions: Sequence[Region], target: int) -> list[Extent]:
    """Makes `target`, a copy of the image or else one hole, equal to the guest's RAM.

    Returns what it wrote. Zeros become holes.
    """
    size = sum(region.length for region in regions)
    # Not by `st_blocks`, which some filesystems bring up to date only later.
    copied, unflushed, has_data = [], 0, any(reflinks.data_ranges(target, 0, size))
    if has_data:
        for extent in _anonymous(pid, regions):
            reflinks.punch_hole(target, extent.offset, extent.length)
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:
        for region in regions:
            for offset, length in _pieces(written_extents(pid, [region])):
                data = _read(memory.fileno(), length, region.address + offset - region.offset)
                for start, end, is_zero in _zero_runs(data):
                    if not is_zero:
                        _write(target, memoryview(data)[start:end], offset + start)
                        copied.append(Extent(offset + start, end - start))
                    elif has_data:
                        reflinks.punch_hole(target, offset + start, end - start)
                if (unflushed := unflushed + length) >= limits.WRITE_BEHIND_BYTES:
                    call_libc("sync_file_range", target, *_WHOLE_FILE, _START_WRITING)
                    unflushed = 0
    return join(copied)


def _anonymous(pid: int, regions: Sequence[Region]) -> Iterator[Extent]:
    """The whole chunks of RAM that no file is mapped at.

    A hostile guest can give back every other page, so the list of mappings is never held whole,
    and a part of a chunk keeps the image's bytes. A guest expects nothing of what it gave back.
    """
    size = limits.MEMORY_CHUNK_BYTES
    with open(f"/proc/{pid}/maps", "rb") as maps:
        for mapping in filter(None, map(_ANONYMOUS.match, maps)):
            for region in regions:
                start = max(int(mapping[1], 16) - region.address, 0)
                end = min(int(mapping[2], 16) - region.address, region.length)
                start, end = start + -start % size, end - end % size
                if start < end:
                    yield Extent(region.offset + start, end - start)


def _chunks(pagemap: int, region: Region, wanted: bytes) -> list[Extent]:
    size, found = limits.MEMORY_CHUNK_BYTES, []
    pages_in_chunk = size // PAGE_BYTES
    for skipped in range(0, region.length, limits.SCAN_BYTES):
        count = min(limits.SCAN_BYTES, region.length - skipped) // PAGE_BYTES
        first = (region.address + skipped) // PAGE_BYTES
        entries = _read(pagemap, count * _ENTRY_BYTES, first * _ENTRY_BYTES)
        flags = entries[_ENTRY_BYTES - 1 :: _ENTRY_BYTES].translate(wanted)
        page = 0
        while (page := flags.find(1, page)) >= 0:
            chunk = page // pages_in_chunk
            start = skipped + chunk * size
            found.append(Extent(region.offset + start, min(size, region.length - start)))
            page = (chunk + 1) * pages_in_chunk
    return join(found)


def _pieces(extents: Iterable[Extent]) -> Iterator[tuple[int, int]]:
    """The offset and length of pieces that are cheap to hold."""
    for extent in extents:
        end = extent.offset + extent.length
        for offset in range(extent.offset, end, limits.COPY_BYTES):
            yield offset, min(limits.COPY_BYTES, end - offset)


def _zero_runs(data: bytes) -> Iterator[tuple[int, int, bool]]:
    """The byte range of each run of chunks that are all zero, or all not."""
    size = limits.MEMORY_CHUNK_BYTES
    flags = bytes(data.startswith(_ZEROS, start) for start in range(0, len(data), size))
    for run in re.finditer(b"\x00+|\x01+", flags):
        yield run.start() * size, min(run.end() * size, len(data)), bool(flags[run.start()])


def _read(descriptor: int, length: int, offset: int) -> bytes:
    data = os.pread(descriptor, length, offset)
    if len(data) != length:
        raise OSError("the VMM's memory is gone")
    return data


def _write(descriptor: int, data: memoryview, offset: int) -> None:
    while data:
        written = os.pwrite(descriptor, data, offset)
        data, offset = data[written:], offset + written
