"""Describing, listing, making, moving, removing, watching and copying directories."""

import fcntl
import io
import os
import shutil
import signal
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandmesh import FileChange, Transfer
from sandmesh_checks.harness.waiting import wait_until
from tests.files.test_content import MIB, NOBODY, once
from tests.files.trees import describe, make_tree, noise, refusal


def test_stat_describes_each_type(files, there):
    (there / "file").write_text("hello")
    os.utime(there / "file", (1e9, 1e9))
    (there / "link").symlink_to("file")
    os.mkfifo(there / "fifo")
    info = files.stat(there / "link", checksum=True)
    assert (info.type, info.size, info.modify_time.timestamp()) == ("file", 5, 1e9)
    assert info.sha256.startswith("2cf24dba5fb0a30e")
    link = files.stat(there / "link", follow_symlinks=False)
    assert (link.type, link.link_target, link.path) == ("symlink", "file", str(there / "link"))
    assert [info.type for info in files.list(there)] == ["fifo", "file", "symlink"]
    assert files.stat("").path == str(there.parent)
    assert [files.exists(there / name) for name in ("file", "none", "file/x")] == [
        True,
        False,
        False,
    ]


def test_pages_cover_every_file_once(files, there):
    names = [b"%04d\xff" % number for number in range(1001)]
    for name in names:
        (there / os.fsdecode(name)).touch()
    assert [info.name for info in files.list(there)] == [n.decode(errors="replace") for n in names]
    assert refusal(files.list, there / "none") == "FILE_NOT_FOUND"


def test_directories_are_made_moved_and_removed(files, there):
    assert refusal(files.mkdir, there / "a/b") == "FILE_NOT_FOUND"
    assert files.mkdir(there / "a/b", parents=True, mode=0o777).mode == 0o777
    files.mkdir(there / "a/b", parents=True)
    assert refusal(files.mkdir, there / "a") == "ALREADY_EXISTS"
    for name in ("one", "two"):
        (there / name).write_text(name)
    assert refusal(files.move, there / "one", there / "two") == "ALREADY_EXISTS"
    files.move(there / "one", there / "two", overwrite=True)
    assert files.move(there / "two", there / "c/d", parents=True).name == "d"
    assert (there / "c/d").read_text() == "one"
    assert refusal(files.move, there / "a", there / "a/b/c") == "INVALID_FIELD"

    (there / "a/link").symlink_to(there / "c")
    assert refusal(files.remove, there / "a") == "DIRECTORY_NOT_EMPTY"
    assert refusal(files.remove, f"{there}/a/..", recursive=True) == "INVALID_FIELD"
    files.remove(there / "a", recursive=True)
    assert refusal(files.remove, there / "a") == "FILE_NOT_FOUND"
    files.remove(there / "a", missing_ok=True)
    assert sorted(describe(there)) == ["c", "c/d"]


def test_a_move_crosses_filesystems(files, small_disk, tmp_path):
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/file").write_text("content")
    (tmp_path / "large").write_bytes(noise(2 * MIB))
    files.move(tmp_path / "tree", small_disk / "tree")
    assert refusal(files.move, tmp_path / "large", small_disk / "large") == "DISK_FULL"
    assert (os.listdir(tmp_path), sorted(describe(small_disk))) == (
        ["large"],
        ["tree", "tree/file"],
    )


def test_a_move_that_fills_the_disk_leaves_the_file_that_it_was_to_replace(
    files, small_disk, tmp_path
):
    (old := small_disk / "old").write_text("old")
    (tmp_path / "large").write_bytes(noise(2 * MIB))
    assert refusal(files.move, tmp_path / "large", old, overwrite=True) == "DISK_FULL"
    assert (os.listdir(small_disk), old.read_text()) == (["old"], "old")

    (tmp_path / "small").write_text("new")
    files.move(tmp_path / "small", old, overwrite=True)
    assert old.read_text() == "new"
    (tmp_path / "link").symlink_to("nowhere")
    files.move(tmp_path / "link", old, overwrite=True)
    assert (describe(small_disk), os.listdir(tmp_path)) == ({"old": "nowhere"}, ["large"])


def test_a_retry_waits_for_the_move_that_is_still_running(files, rig, small_disk, tmp_path):
    (tree := small_disk / "tree").mkdir()
    (tree / "file").write_text("content")
    with ThreadPoolExecutor() as pool, (tree / "file").open() as held:
        # The copy waits to open the file until this is closed. The signal is one that is ignored.
        fcntl.fcntl(held, fcntl.F_SETSIG, signal.SIGURG)
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        moving = pool.submit(files.move, tree, tmp_path / "tree")
        wait_until((tmp_path / "tree").exists, "the move to begin")
        rig.pause()
        wait_until(lambda: moving.done() or len(rig.children()) > 1, "the retry")
        assert files.exists(tree)
    assert moving.result().type == "directory"
    assert (os.listdir(small_disk), (tmp_path / "tree/file").read_text()) == ([], "content")


def test_a_repeated_request_changes_nothing_even_after_a_suspend(rig, there):
    session = rig.open_session()

    def remove(path):
        body = {"path": str(path), "requestId": "once"}
        return rig.api.post(
            f"/v1/sessions/{session.id}/files:remove", session.token, body, plane="data"
        )

    for exists_afterwards in (False, True):
        (there / "file").touch()
        assert remove(there / "file").reason == "OK"
        assert (there / "file").exists() == exists_afterwards
        rig.pause()
    assert remove(there / "other").reason == "REQUEST_ID_REUSED"


def test_a_tree_goes_in_and_comes_out_unchanged(each_files, there, tmp_path):
    expected = describe(tree := make_tree(tmp_path / "tree"))
    os.mkfifo(tree / "fifo")
    there.chmod(0o777)
    # The second time, over read-only files in read-only directories.
    for _ in range(2):
        sent = each_files.upload(tree, there / "copy", user=str(NOBODY))
        assert describe(there / "copy") == expected
    assert sent.skipped == ("fifo",)
    assert {path.lstat().st_uid for path in there.rglob("*")} == {NOBODY}
    os.mkfifo(there / "copy/fifo")
    for _ in range(2):
        received = each_files.download(there / "copy", tmp_path / "back")
        assert describe(tmp_path / "back") == expected
    assert received == Transfer(sent.size - len("#!/bin/sh\n"), ("fifo",))


def test_a_trees_download_resumes_after_the_last_whole_file(files, there, rig, tmp_path):
    for number in range(48):
        (folder := there / str(number % 7)).mkdir(exist_ok=True)
        (folder / str(number)).write_bytes(noise(MIB + number))
    expected, wakes = describe(there), rig.wakes

    def interrupt():
        rig.pause()
        # It has been received, so it must not be asked for again.
        (there / "0/0").write_text("changed")

    done = files.download(there, tmp_path, progress=once(interrupt))
    assert describe(tmp_path) == expected
    assert (done.size, rig.wakes) == (sum(MIB + number for number in range(48)), wakes + 1)
    assert refusal(files.download, there, tmp_path, max_bytes=MIB) == "LIMIT_EXCEEDED"


def archive_of(*members, mode="w") -> bytes:
    """Each member is a name, and content or a type and a link's target."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode=mode) as archive:
        for name, what, *target in members:
            member = tarfile.TarInfo(name)
            if target:
                member.type, member.linkname = what, str(target[0])
            else:
                member.size = len(what)
            archive.addfile(member, io.BytesIO(what))
    return buffer.getvalue()


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_an_archive_need_not_list_its_directories(files, there, mode):
    files.upload_archive(io.BytesIO(archive_of(("/a/b/c", b"content"), mode=mode)), there)
    assert (there / "a/b/c").read_text() == "content"


def test_a_bad_archive_is_refused_and_leaves_no_part_of_a_file(files, there, tmp_path):
    two = archive_of(("whole", b"1"), ("cut", noise(5000)))
    for archive in (
        b"",
        b"not a tar archive" * 100,
        two[:1024],
        two[:3000],
        two[:1024] + noise(2048),
        archive_of(("../escape", b"x")),
        archive_of(("link", tarfile.SYMTYPE, tmp_path), ("link/escape", b"x")),
    ):
        assert refusal(files.upload_archive, io.BytesIO(archive), there / "in") == "INVALID_FIELD"
    assert (sorted(describe(there)), os.listdir(tmp_path)) == (["in", "in/link", "in/whole"], [])


def until(watch, kind, path):
    """The changes up to this one, less those of content, which vary in number."""
    seen = []
    for change in watch:
        if (change.kind, change.path) == (kind, str(path)):
            return seen
        if change.kind != "modified":
            seen.append((change.kind, os.path.basename(change.path)))
    raise AssertionError(f"the watch ended after {seen}")


def test_a_recursive_watch_follows_directories_as_they_come_and_go(files, there, tmp_path):
    (root := there / "root").mkdir()
    with files.watch(root, recursive=True) as watch:
        (root / "a/b").mkdir(parents=True)
        (root / "a/b/early").touch()
        assert ("created", "a") in until(watch, "created", root / "a/b/early")
        (root / "a").rename(root / "z")
        assert next(c for c in watch if c.kind == "moved") == FileChange(
            "moved", str(root / "z"), str(root / "a"), directory=True
        )
        files.write(root / "z/b/early", "replaced")
        assert until(watch, "modified", root / "z/b/early") == []
        files.write(root / "z/new", "new")
        assert until(watch, "created", root / "z/new") == []
        (root / "z").rename(there / "out")
        until(watch, "removed", root / "z")
        (there / "out/unseen").touch()
        shutil.rmtree(root)
        assert list(watch) == [FileChange("removed", str(root), directory=True)]


def test_a_watch_on_a_file_outlasts_its_replacement(files, there):
    (path := there / "file").touch()
    with files.watch(path) as watch:
        for _ in range(2):
            (there / "draft").write_text("new")
            (there / "draft").replace(path)
            assert next(iter(watch)) == FileChange("modified", str(path))
        path.unlink()
        assert next(iter(watch)) == FileChange("removed", str(path))
    assert refusal(files.watch, path) == "FILE_NOT_FOUND"


def test_a_watch_lasts_through_a_suspend_and_does_not_wake(files, there, rig):
    (there / "below").mkdir()
    with files.watch(there) as watch:
        wakes = rig.wakes
        rig.pause()
        rig.resume()
        until(watch, "missed", there)
        (there / "below/unseen").touch()
        (there / "seen").touch()
        assert (until(watch, "created", there / "seen"), rig.wakes) == ([], wakes)
    wait_until(lambda: not rig.children(), "the watch to end in the guest")
