"""The volume takes room from the host and gives it back, and a full host never fails a write."""

import contextlib
import errno
import os
import random
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh_worker.storage import sparse
from sandmesh_worker.volume import VolumeError, balloon
from tests.volume.homes import MIB, read_from_disk, write

GIB = 1 << 30
# The log, XFS's reserves and the slack of a stopped volume.
EMPTY_WEIGHT = 200 * MIB


def fill_volume(folder) -> dict:
    """Writes every free block, and returns what was acknowledged. Only ENOSPC may stop it."""
    written, size = {}, 8 * MIB
    while size >= 4096:
        path, data = folder / f"fill-{len(written)}", os.urandom(size)
        try:
            write(path, data)
            written[path] = data
        except OSError as error:
            if error.errno != errno.ENOSPC:
                raise
            path.unlink(missing_ok=True)
            size //= 8
    return written


def assert_holds(files: dict) -> None:
    assert [path for path, data in files.items() if read_from_disk(path) != data] == []


def test_a_clone_is_free_and_a_scattered_write_to_it_takes_one_block(home):
    volume = home.open()
    volume.provide(300 * MIB, 0)
    (folder := home.folder / "sandboxes").mkdir()
    write(folder / "parent", os.urandom(64 * MIB))
    before = volume.free_bytes()
    sparse.clone(folder / "parent", folder / "child")
    with (folder / "child").open("r+b", buffering=0) as child:
        for offset in range(0, 64 * MIB, MIB // 4):
            os.pwrite(child.fileno(), bytes(4096), offset)
        os.fsync(child)
        assert MIB <= before - volume.free_bytes() < 2 * MIB


def test_provide_leaves_the_host_what_it_is_told_to_and_never_raises(home):
    volume = home.open()
    assert volume.total_bytes() == shutil.disk_usage(home.disk.folder).total
    volume.provide(300 * MIB, 0)
    assert 300 * MIB <= volume.free_bytes() < 320 * MIB
    volume.provide(1000 * GIB, 100 * MIB)
    assert 99 * MIB < home.disk.free_bytes() == volume.host_free_bytes() < 102 * MIB
    with home.disk.full():
        free = volume.free_bytes()
        # As if the host had filled after it was measured.
        volume.provide(1000 * GIB, -GIB)
        assert volume.free_bytes() == free
    volume.give_back(100 * MIB)
    assert 99 * MIB <= volume.free_bytes() <= 101 * MIB
    assert home.disk.free_bytes() > 100 * MIB + free - 102 * MIB


@pytest.mark.parametrize("home", ["12G"], indirect=True)
def test_the_volume_grows_by_allocation_groups_and_a_stopped_one_weighs_what_it_holds(home):
    volume = home.open()
    write(home.folder / "kept", data := os.urandom(20 * MIB))
    for slack in (4 * GIB, 4 * GIB + 100 * MIB, 10 * GIB):
        volume.provide(slack, 0)
        assert slack <= volume.free_bytes() < home.weight()
    with (home.folder / "deleted").open("wb") as file:
        os.posix_fallocate(file.fileno(), 0, 9 * GIB)
    (home.folder / "deleted").unlink()
    home.down()
    assert home.weight() < 20 * MIB + EMPTY_WEIGHT + 10 * GIB // 100
    home.check_filesystem()

    volume = home.open()
    # Its allocation group has nothing free now.
    sparse.clone(home.folder / "kept", home.folder / "clone")
    assert read_from_disk(home.folder / "clone") == data
    with home.disk.full(leaving=11 * GIB):
        volume.provide(100 * GIB, -GIB)
        volume.provide(100 * GIB, 0)
        assert volume.free_bytes() > 10.5 * GIB
    home.down()
    home.check_filesystem()


def test_all_free_room_can_be_written_on_a_host_that_is_full(home):
    volume = home.open()
    volume.provide(400 * MIB, 0)
    volume.give_back(80 * MIB)
    volume.provide(120 * MIB, 0)
    free = volume.free_bytes()
    with home.disk.full():
        # Each splits an extent of the host's, whose index then needs room too.
        scattered = home.folder / "scattered"
        with scattered.open("wb", buffering=0) as file:
            os.posix_fallocate(file.fileno(), 0, 16 * MIB)
            for offset in range(0, 16 * MIB, 8192):
                os.pwrite(file.fileno(), b"x" * 4096, offset)
            os.fsync(file)
        written = fill_volume(home.folder)
        assert sum(map(len, written.values())) > free - 18 * MIB
        assert_holds(written | {scattered: (b"x" * 4096 + bytes(4096)) * 2048})


@pytest.mark.parametrize("can_punch", [True, False])
def test_a_volume_with_no_free_block_can_still_be_given_room(home, monkeypatch, can_punch):
    volume, punch = home.open(), balloon._punch

    def punch_as_an_older_kernel(file, extent):
        if os.fstat(file).st_dev == home.folder.stat().st_dev and volume.free_bytes() < MIB:
            raise OSError(errno.ENOSPC, "injected")
        punch(file, extent)

    if not can_punch:
        monkeypatch.setattr(balloon, "_punch", punch_as_an_older_kernel)
    with (home.folder / "hog").open("wb") as hog:
        for size in (MIB, 4096):
            with contextlib.suppress(OSError):
                while True:
                    os.posix_fallocate(hog.fileno(), os.fstat(hog.fileno()).st_size, size)
    # Unlike `fallocate`, a buffered write can take the very last blocks.
    with (home.folder / "hog").open("ab", buffering=0) as hog, contextlib.suppress(OSError):
        while True:
            hog.write(bytes(4096))
    weight = home.weight()
    volume.provide(200 * MIB, 0)
    assert 200 * MIB <= volume.free_bytes() < home.weight() - weight + MIB < 220 * MIB


def test_a_stopped_volume_starts_and_deletes_on_a_host_with_nothing_free(home):
    home.open().provide(200 * MIB, 0)
    write(home.folder / "doomed", bytes(100 * MIB))
    home.down()
    with home.disk.full():
        assert home.open().free_bytes() > 60 * MIB
        write(home.folder / "tombstone", b"deleted")
        (home.folder / "doomed").unlink()
        home.down()
        assert home.disk.free_bytes() > 95 * MIB


def test_what_fstrim_takes_from_the_image_is_allocated_again(home):
    volume = home.open()
    volume.provide(100 * MIB, 0)
    weight = home.weight()
    subprocess.run(["fstrim", home.folder], check=True)
    assert home.weight() < weight - 90 * MIB
    volume.provide(0, 0)
    assert home.weight() > weight - MIB
    with home.disk.full():
        assert_holds(fill_volume(home.folder))


def test_a_trimmed_volume_on_a_full_host_offers_no_room_until_the_host_has_some(home):
    volume = home.open()
    subprocess.run(["fstrim", home.folder], check=True)
    with home.disk.full():
        volume.provide(100 * MIB, 0)
        assert volume.free_bytes() == 0
    volume.provide(100 * MIB, 0)
    assert volume.free_bytes() >= 100 * MIB


def test_a_sparse_copy_of_the_image_is_allocated_or_refused(home):
    home.open()
    write(home.folder / "kept", b"data")
    home.down()
    weight, copy = home.weight(), home.disk.folder / "copy"
    subprocess.run(["cp", "--sparse=always", home.files.image, copy], check=True)
    copy.rename(home.files.image)
    with home.disk.full(leaving=20 * MIB), pytest.raises(VolumeError, match="free some space"):
        home.open()
    assert not os.path.ismount(home.folder)
    home.open().provide(64 * MIB, 0)
    assert abs(home.weight() - weight) < 20 * MIB
    with home.disk.full():
        assert_holds(fill_volume(home.folder) | {home.folder / "kept": b"data"})


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))]
)
def test_flushed_data_survives_random_resizing_a_filling_host_and_power_cuts(home, seed):
    chance, model, deleted = random.Random(seed), {}, {}

    def reopen():
        volume = home.open()
        volume.provide(64 * MIB, 0)
        # A delete is not flushed, so a power cut may undo it. The file must then be whole.
        model.update({path: content for path, content in deleted.items() if path.exists()})
        deleted.clear()
        assert_holds(model)
        return volume

    def resize(volume, chance):
        for _ in range(8):
            volume.provide(chance.randrange(64, 500) * MIB, 0)
            volume.give_back(chance.randrange(64, 200) * MIB)

    def change(path):
        other = chance.choice([None, *model])
        if path in model and chance.random() < 0.4:
            path.unlink()
            deleted[path] = model.pop(path)
            return
        deleted.pop(path, None)
        if path not in model and other:
            sparse.clone(other, path)
            model[path] = bytearray(model[other])
        data = chance.randbytes(chance.choice([100, 4096, 70_000, MIB]))
        content = model.setdefault(path, bytearray())
        offset = chance.randrange(len(content) + 1)
        write(path, data, offset)
        content[offset : offset + len(data)] = data

    for round_number in range(4):
        volume = reopen()
        if round_number % 2:
            home.disk.fill(leaving=chance.randrange(100) * MIB)
        with ThreadPoolExecutor(2) as pool:
            resizers = [pool.submit(resize, volume, random.Random(chance.random())) for _ in "ab"]
            for _ in range(40):
                change(home.folder / f"file-{chance.randrange(12)}")
            for resizer in resizers:
                resizer.result()
        home.disk.empty()
        # The blocks of a last deleted file may go to the host just before the cut.
        (doomed := chance.choice(list(model))).unlink()
        deleted[doomed] = model.pop(doomed)
        volume.give_back(0)
        home.cut_power()
    reopen()
    with home.disk.full():
        assert_holds(fill_volume(home.folder) | model)
    home.down()
    home.check_filesystem()
