"""Finds a booted guest's RAM in Firecracker's process. Firecracker has no call that says where.

RAM is up to three mappings, either side of the two ranges that devices use. The first has a
signature in it. The others are known by their sizes and their order.
"""

import itertools
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path

from sandmesh_worker.drivers import limits
from sandmesh_worker.drivers.pages import PAGE_BYTES, Region
from sandmesh_worker.drivers.vmm import VmmError

# Firecracker leaves ACPI's root pointer at a fixed guest address, which Linux never reuses.
SIGNATURE_OFFSET = 0xE0000
SIGNATURE = b"RSD PTR "
_ANONYMOUS = re.compile(
    r"^(\w+)-(\w+) rw-p 0+ 00:00 0 *\n(?:[A-Z]\w+:.*\n)*?VmFlags:(.*)$", re.MULTILINE
)
# How much of Firecracker's own memory the kernel may have joined to a mapping of the guest's.
_NEIGHBOUR_BYTES = 16 * limits.MIB
_GIB = 1024 * limits.MIB


def part_sizes(size: int, version: tuple[int, ...]) -> list[int]:
    """The size of each mapping, in the order of a memory file."""
    max_sizes = (3 * _GIB, 252 * _GIB, size) if version >= (1, 13) else (3328 * limits.MIB, size)
    parts: list[int] = []
    for max_size in max_sizes:
        if part := min(max_size, size - sum(parts)):
            parts.append(part)
    return parts


def find_regions(pid: int, parts: Sequence[int]) -> list[Region]:
    smaps = Path(f"/proc/{pid}/smaps").read_text(errors="replace")
    found = [(range(int(a, 16), int(b, 16)), flags) for a, b, flags in _ANONYMOUS.findall(smaps)]
    # Only RAM has no swap reserved (`nr`). Under strict overcommit no mapping has that mark.
    marked = [mapping for mapping, flags in found if "nr" in flags.split()]
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as memory:

        def is_start(address: int) -> bool:
            return (
                os.pread(memory.fileno(), len(SIGNATURE), address + SIGNATURE_OFFSET) == SIGNATURE
            )

        layouts = possible_layouts(marked or [mapping for mapping, _ in found], parts, is_start)
    if len(layouts) == 1:
        return layouts[0]
    if not marked and len(parts) > 1:
        raise VmmError(
            f"with vm.overcommit_memory=2, a guest of over {parts[0] // limits.MIB} MiB cannot be "
            "told from its VMM's own memory; set that to 0, or give the guest less"
        )
    raise VmmError("this Firecracker maps its guest's memory in an unknown way")


def possible_layouts(
    mappings: Sequence[range], parts: Sequence[int], is_start: Callable[[int], bool]
) -> list[list[Region]]:
    """Each way in which the parts fit the mappings. The kernel joins those that touch."""
    low, *others = parts
    offsets = [0, *itertools.accumulate(parts)]
    return [
        [Region(*each) for each in zip((start, *rest), offsets, parts, strict=False)]
        for mapping in mappings
        for start in _candidates(mapping, low, others)
        if is_start(start)
        for rest in _placements(_without(mappings, range(start, start + low)), start, others)
    ]


def _candidates(mapping: range, low: int, others: Sequence[int]) -> set[int]:
    """Where in a mapping the first part could start: after any others, and after a neighbour."""
    firsts = (mapping.start + skipped for skipped in (0, *itertools.accumulate(others)))
    return {
        start
        for first in firsts
        for start in range(first, min(first + _NEIGHBOUR_BYTES, mapping.stop - low + 1), PAGE_BYTES)
    }


def _without(mappings: Sequence[range], taken: range) -> list[range]:
    pieces = [mapping for mapping in mappings if taken.start not in mapping]
    for mapping in mappings:
        if taken.start in mapping:
            pieces += [range(mapping.start, taken.start), range(taken.stop, mapping.stop)]
    return pieces


def _placements(free: Sequence[range], first: int, parts: Sequence[int]) -> list[tuple[int, ...]]:
    """The addresses of the later parts. With no signature, they must fill their ranges exactly."""
    apart = itertools.product(*([r.start for r in free if len(r) == part] for part in parts))
    placements = [each for each in apart if len(set(each)) == len(each)]
    if len(parts) == 2:
        # The kernel hands out addresses in one direction, so the second part is nearer the first.
        placements += [
            (joined.start + parts[1], joined.start)
            if joined.start < first
            else (joined.start, joined.start + parts[0])
            for joined in free
            if len(joined) == sum(parts)
        ]
    return placements
