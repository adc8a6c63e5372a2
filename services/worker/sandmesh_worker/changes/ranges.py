"""Finds where two parts of a file differ, and reads nothing that they share by reflink."""

import heapq
import math
import os
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError
from pathlib import Path

from sandmesh_guest.changes.limits import BLOCK_BYTES
from sandmesh_guest.v1.comparison_pb2 import Job
from sandmesh_worker import reflinks
from sandmesh_worker.changes import limits
from sandmesh_worker.storage.extents import physical_map
from sandmesh_worker.storage.sparse import CHUNK_BYTES

_Span = tuple[int, int]


def differing(path: Path, one: Job.Place, other: Job.Place, stop: threading.Event) -> list[int]:
    """The start and end of each run of blocks that differs, from the start of the parts. Blocks."""
    edges: list[int] = []
    gap = 0
    with path.open("rb", buffering=0) as file:
        # Until it is written back, a changed page still has the address of the block it shared.
        os.fdatasync(file.fileno())
        for start, end in _differing(file.fileno(), one, other, stop):
            if edges and start - edges[-1] <= gap:
                edges[-1] = end
            else:
                edges += start, end
            while len(edges) > 2 * limits.MAX_RANGES:
                gap = 2 * gap + BLOCK_BYTES
                edges = _joined(edges, gap)
    return edges


def _differing(
    descriptor: int, one: Job.Place, other: Job.Place, stop: threading.Event
) -> Iterator[_Span]:
    size, offsets = min(one.size, other.size), (one.offset, other.offset)
    for window in range(0, size, limits.WINDOW_BYTES):
        window_end = min(window + limits.WINDOW_BYTES, size)
        for first, last in _unshared(descriptor, offsets, window, window_end):
            for start in range(first, last, CHUNK_BYTES):
                if stop.is_set():
                    raise CancelledError
                length = min(CHUNK_BYTES, last - start)
                was, now = (os.pread(descriptor, length, offset + start) for offset in offsets)
                for at in range(0, length, BLOCK_BYTES) if was != now else ():
                    if was[at : at + BLOCK_BYTES] != now[at : at + BLOCK_BYTES]:
                        yield start + at, start + min(at + BLOCK_BYTES, length)
    if one.size != other.size:
        yield size, max(one.size, other.size)


def _unshared(descriptor: int, offsets: _Span, start: int, end: int) -> Iterator[_Span]:
    """The ranges that are neither zeros in both parts, nor in the very same blocks."""
    turns = (
        [(at, side, shift) for at, shift in _shifts(descriptor, offset, start, end)]
        for side, offset in enumerate(offsets)
    )
    shifts: list[float | None] = [None, None]
    for at, side, shift in heapq.merge(*turns, key=lambda turn: turn[0]):
        if at > start and shifts[0] != shifts[1]:
            yield start, at
        start, shifts[side] = at, shift


def _shifts(
    descriptor: int, offset: int, start: int, end: int
) -> Iterator[tuple[int, float | None]]:
    """Where a part's mapping changes, and to what: the distance from its bytes to their address.

    None stands for zeros, and NaN, which equals nothing, for data with no usable address.
    """
    if not (extents := physical_map(descriptor, offset + start, offset + end)):
        for first, last in reflinks.data_ranges(descriptor, offset + start, offset + end):
            yield from ((first - offset, math.nan), (last - offset, None))
    for first, length, address, written in extents:
        at = first - offset
        # Blocks that are only set aside are read, since some filesystems mark them late.
        shift = address - at if address is not None and written else math.nan
        yield from ((max(at, start), shift), (min(at + length, end), None))


def _joined(edges: list[int], gap: int) -> list[int]:
    between = zip(edges[1::2], edges[2::2], strict=False)
    kept = (edge for end, start in between if start - end > gap for edge in (end, start))
    return [edges[0], *kept, edges[-1]]
