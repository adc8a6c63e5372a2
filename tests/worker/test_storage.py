"""The stored formats, without a VM."""

import hashlib
import io
import json
import os
import random
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh_worker.documents import DamagedError, NewerFormatError
from sandmesh_worker.drivers.interface import Extent
from sandmesh_worker.gc import unwanted_boot_snapshots
from sandmesh_worker.limits import MAX_SPARE_BOOT_SNAPSHOTS, RECENT_SECONDS
from sandmesh_worker.storage import parts, sparse
from sandmesh_worker.storage.assets import BootSpec, Platform, Shape
from sandmesh_worker.storage.boot_snapshots import (
    BootSnapshot,
    BootSnapshotLibrary,
    BootSnapshotManifest,
)
from sandmesh_worker.storage.records import WorkerRecord

PAGE = 4096
PAGES = 256


def boot_spec(disk_mib=1):
    platform = Platform(kernel="k", initramfs="i", agent="a")
    shape = Shape(vcpus=1, memory_mib=1, disk_mib=disk_mib)
    return BootSpec(platform=platform, template="t", shape=shape)


def write_pages(path, pages):
    with path.open("wb") as file:
        file.truncate(PAGES * PAGE)
        for number, content in pages.items():
            os.pwrite(file.fileno(), content, number * PAGE)
    return path


def extents(numbers):
    """Pages as the fewest extents."""
    runs = []
    for number in sorted(numbers):
        if runs and sum(runs[-1]) == number:
            runs[-1][1] += 1
        else:
            runs.append([number, 1])
    return [Extent(start * PAGE, count * PAGE) for start, count in runs]


def pages_of(some):
    return sorted(n for e in some for n in range(e.offset // PAGE, (e.offset + e.length) // PAGE))


@pytest.fixture
def boot_snapshot(tmp_path):
    library = BootSnapshotLibrary(tmp_path / "bases")
    with library.drafting() as draft:
        for name in ("devices", "memory", "disk"):
            write_pages(draft / name, dict.fromkeys(range(0, PAGES, 2), b"b" * PAGE))
        return library.commit(draft, boot_spec(), "c")


@given(st.sets(st.integers(0, 40)), st.sets(st.integers(0, 40)))
def test_subtracting_extents_is_the_difference_of_their_pages(kept, holes):
    assert pages_of(sparse.subtract(extents(kept), extents(holes))) == sorted(kept - holes)


def test_a_base_copied_without_its_holes_is_still_intact(tmp_path, boot_snapshot):
    boot_snapshot.image.memory.write_bytes(boot_snapshot.image.memory.read_bytes())
    assert BootSnapshotLibrary(tmp_path / "bases").get(boot_snapshot.manifest.id).verify()


@pytest.mark.parametrize("checksum_known", [True, False])
def test_no_cut_or_flipped_bit_of_a_part_gives_other_bytes(checksum_known):
    records = [
        parts.Record("a", 0, random.Random(1).randbytes(200)),
        parts.Record("", 9, b"x" * 99),
    ]
    whole = b"".join(parts.packed(records))
    part = parts.Part(size=len(whole), sha256=hashlib.sha256(whole).hexdigest())
    assert list(parts.read_part(io.BytesIO(whole), part)) == records
    cut = [whole[:size] for size in range(len(whole))]
    flipped = [whole[:n] + bytes([whole[n] ^ 4]) + whole[n + 1 :] for n in range(len(whole))]
    for damaged in (*cut, *flipped):
        try:
            seen = list(parts.read_part(io.BytesIO(damaged), part if checksum_known else None))
        except DamagedError:
            continue
        assert not checksum_known
        assert seen == records


@pytest.mark.parametrize("name", ["../outside", "/outside", "a/../../outside", ""])
def test_a_part_cannot_write_outside_its_folder(tmp_path, name):
    with pytest.raises(DamagedError):
        parts.write_folder(tmp_path / "output", [parts.Record(name, 0, b"x")])
    assert [path.name for path in tmp_path.rglob("*")] == ["output"]


def test_a_document_of_a_later_release_is_refused_and_left_alone(tmp_path):
    path = tmp_path / "worker.json"
    first = WorkerRecord.advance(path)
    assert WorkerRecord.advance(path) == WorkerRecord(id=first.id, epoch=2)
    later = json.dumps(json.loads(path.read_text()) | {"format": 2})
    path.write_text(later)
    with pytest.raises(NewerFormatError, match="format 2"):
        WorkerRecord.advance(path)
    assert path.read_text() == later


def test_spare_bases_are_bounded_and_the_default_is_always_kept():
    def boot_snapshot(number):
        manifest = BootSnapshotManifest(
            id=str(number), boot_spec=boot_spec(number), compatibility="", checksums={}
        )
        return BootSnapshot(manifest, Path(), last_used=number)

    boot_snapshots = [boot_snapshot(number) for number in range(MAX_SPARE_BOOT_SNAPSHOTS + 4)]
    useful = {each.manifest.id for each in boot_snapshots[:-1]}
    obsolete = boot_snapshots[-1].manifest.id
    assert unwanted_boot_snapshots(boot_snapshots, useful, boot_spec(0), now=20) == {obsolete}
    assert unwanted_boot_snapshots(
        boot_snapshots, useful, boot_spec(0), now=RECENT_SECONDS + 20
    ) == {obsolete, "1", "2"}
