"""Finding a booted guest's RAM among Firecracker's mappings, without a VM."""

import ctypes
import mmap
import os

import pytest

from sandmesh_worker.drivers.firecracker import memory
from sandmesh_worker.drivers.pages import PAGE_BYTES, Region

MIB, GIB = 1 << 20, 1 << 30
BASE = 1 << 40
LOW, MIDDLE, HIGH = PARTS = [3 * GIB, 252 * GIB, GIB]


def layouts(mappings, parts, start):
    others = [range(BASE // 2, BASE // 2 + 8 * MIB)]
    return memory.possible_layouts([*others, *mappings], parts, lambda address: address == start)


@pytest.mark.parametrize(
    ("size", "version", "parts"),
    [
        (GIB // 2, (1, 17, 0), [GIB // 2]),
        (4 * GIB, (1, 12, 1), [3328 * MIB, 768 * MIB]),
        (255 * GIB, (1, 17, 0), [LOW, MIDDLE]),
        (256 * GIB, (1, 17, 0), PARTS),
        (256 * GIB, (1, 12, 1), [3328 * MIB, 256 * GIB - 3328 * MIB]),
    ],
)
def test_ram_is_split_where_that_version_puts_its_devices(size, version, parts):
    assert memory.part_sizes(size, version) == parts


@pytest.mark.parametrize("count", [2, 3])
@pytest.mark.parametrize("downwards", [True, False])
@pytest.mark.parametrize("gaps", [(0, 0), (2, 0), (0, 2), (2, 2)])
def test_each_part_is_found_however_the_kernel_joined_them(count, downwards, gaps):
    parts, starts = PARTS[:count], [BASE]
    for before, part, gap in zip(parts, parts[1:], gaps, strict=False):
        step = -(part + gap * MIB) if downwards else before + gap * MIB
        starts.append(starts[-1] + step)
    mappings = []
    for start, part in sorted(zip(starts, parts, strict=True)):
        if mappings and mappings[-1].stop == start:
            mappings[-1] = range(mappings[-1].start, start + part)
        else:
            mappings.append(range(start, start + part))
    expected = [Region(starts[n], sum(parts[:n]), parts[n]) for n in range(count)]
    assert layouts(mappings, parts, BASE) == [expected]


def test_a_part_with_no_landmark_is_not_guessed_when_a_neighbour_has_joined_it():
    joined = range(BASE - GIB - PAGE_BYTES, BASE + LOW)
    assert layouts([joined], [LOW, GIB], BASE) == []


def test_ram_is_found_inside_a_larger_mapping_that_has_swap_reserved(monkeypatch):
    """As under `vm.overcommit_memory=2`, where no mapping is marked `nr`."""
    read_text = memory.Path.read_text
    monkeypatch.setattr(
        memory.Path, "read_text", lambda *a, **k: read_text(*a, **k).replace(" nr ", " ")
    )
    before = 5 * PAGE_BYTES
    with mmap.mmap(-1, before + 129 * MIB, flags=mmap.MAP_PRIVATE) as mapping:
        # Keeps this process's own heap from joining it, which may be larger than a VMM's.
        mapping.madvise(mmap.MADV_DONTFORK)
        mapping.seek(before + memory.SIGNATURE_OFFSET)
        mapping.write(memory.SIGNATURE)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping)) + before
        assert memory.find_regions(os.getpid(), [128 * MIB]) == [Region(address, 0, 128 * MIB)]
        with pytest.raises(memory.VmmError, match="overcommit_memory=2"):
            memory.find_regions(os.getpid(), [128 * MIB, 77 * GIB])
