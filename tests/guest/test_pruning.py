"""What leaves the cache of assets, and what never does."""

import fcntl
import os
import time
from dataclasses import replace

from sandmesh_guest.assets import prune_cache
from sandmesh_guest.assets.cache import MANIFEST, PartSpec, ensure_part, locked

SIZE = 1 << 16
NOTE = PartSpec("note", "a note", 0, lambda folder: (folder / "note").write_bytes(b"x" * SIZE), 0)


def part(cache, version, days_unused, name="note"):
    folder = ensure_part(cache / "guest", replace(NOTE, name=name, inputs=version), print).folder
    age(days_unused, folder, folder / MANIFEST)
    return folder


def age(days, *paths):
    for path in paths:
        os.utime(path, (time.time() - days * 86400,) * 2)


def test_only_a_part_that_is_both_replaced_and_long_unused_goes(tmp_path):
    old, recent, current = (part(tmp_path, n, days) for n, days in enumerate((40, 20, 0)))
    only = part(tmp_path, 1, 400, name="custom-note")
    assert SIZE <= prune_cache(tmp_path) < 2 * SIZE
    assert set((tmp_path / "guest").glob("*/")) == {recent, current, only}
    assert prune_cache(tmp_path) == 0
    assert part(tmp_path, 0, 0) == old


def test_a_part_stays_for_any_release_that_uses_it(tmp_path):
    by_this, by_an_older, in_hand = (part(tmp_path, n, 40) for n in range(3))
    part(tmp_path, 3, 0)
    ensure_part(tmp_path / "guest", NOTE, print)
    # As on a filesystem that keeps no times of access.
    age(40, by_this / MANIFEST)
    age(1, by_an_older / MANIFEST)
    with locked(in_hand, fcntl.LOCK_SH):
        assert prune_cache(tmp_path) == 0
    assert prune_cache(tmp_path) > 0
    assert (by_this.exists(), by_an_older.exists(), in_hand.exists()) == (True, True, False)


def test_a_read_that_the_filesystem_may_not_have_noted_keeps_a_part(tmp_path):
    maybe_read, _ = part(tmp_path, 0, 0.9), part(tmp_path, 1, 0)
    assert (prune_cache(tmp_path, unused_seconds=3600), maybe_read.exists()) == (0, True)


def test_a_file_that_a_home_has_linked_lives_on_and_is_not_counted(tmp_path):
    old, _ = part(tmp_path, 0, 40), part(tmp_path, 1, 0)
    (kept := tmp_path / "kept").hardlink_to(old / "note")
    assert prune_cache(tmp_path) < SIZE
    assert (old.exists(), kept.stat().st_size) == (False, SIZE)


def test_what_a_killed_build_left_goes_but_not_a_build_in_progress(tmp_path):
    def build(folder):
        NOTE.build(folder)
        assert prune_cache(tmp_path) == 0

    ensure_part(tmp_path / "guest", replace(NOTE, build=build), print)
    (left := tmp_path / "guest/.note.partial").mkdir()
    NOTE.build(left)
    assert (prune_cache(tmp_path), left.exists()) == (SIZE, False)


def test_a_replaced_firecracker_goes_and_nothing_that_is_not_the_caches_own(tmp_path):
    names = ("firecracker/1.12.1", "firecracker/1.17.0", "guest/my-notes", "guest/my-other", "lab")
    for days, name in zip((50, 40, 60, 70, 80), names, strict=True):
        (tmp_path / name).mkdir(parents=True)
        age(days, tmp_path / name)
    prune_cache(tmp_path)
    assert [name for name in names if not (tmp_path / name).exists()] == ["firecracker/1.12.1"]
    assert prune_cache(tmp_path / "absent") == 0
