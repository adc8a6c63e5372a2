"""The parts of a comparison, without a VM."""

import os
import random
import subprocess
import sys
import threading

import pytest

import sandmesh
from sandmesh.cli.changes import print_patch
from sandmesh.v1.changes_pb2 import Change
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.changes import limits as guest_limits
from sandmesh_guest.changes.entries import Entry, differences
from sandmesh_guest.changes.patches import Patches
from sandmesh_guest.changes.selection import Selection, names_of
from sandmesh_guest.v1.comparison_pb2 import Finding, Job
from sandmesh_worker import reflinks
from sandmesh_worker.changes import answer, limits, ranges
from tests.support.programs import ROOT

BLOCK, MIB = 4096, 1 << 20


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(3, 40), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_edits_of_an_overlay_are_listed_as_reading_both_trees_lists_them(xfs_path, seeds):
    argv = ["unshare", "--mount", sys.executable, "-m", "tests.changes.model", xfs_path]
    ran = subprocess.run([*argv, *map(str, seeds)], capture_output=True, text=True, cwd=ROOT)

    assert ran.returncode == 0, ran.stderr
    assert sum(map(int, ran.stdout.split())) > 2 * len(seeds)


def two_parts(path, dice):
    """A file of two sparse parts, one a clone of the other, with a few blocks then rewritten."""
    one, other = Job.Place(offset=0, size=80 * MIB), Job.Place(offset=96 * MIB, size=80 * MIB)
    blocks, changed = dice.sample(range(one.size // BLOCK), 60), set()
    with path.open("w+b", buffering=0) as file:
        descriptor = file.fileno()
        file.truncate(other.offset + other.size)
        for block in blocks[:40]:
            os.pwrite(descriptor, b"old", block * BLOCK)
        with path.open("rb") as reader:
            reflinks.clone_range(reader.fileno(), descriptor, 0, one.size, other.offset)
        for block in blocks[20:]:
            at = other.offset + block * BLOCK
            if (data := dice.choice([b"old", b"new", b"\0\0\0", None])) is None:
                reflinks.punch_hole(descriptor, at, BLOCK)
            else:
                os.pwrite(descriptor, data, at)
            if os.pread(descriptor, 3, at) != os.pread(descriptor, 3, block * BLOCK):
                changed.add(block)
    return one, other, changed


def blocks_in(edges):
    pairs = zip(edges[::2], edges[1::2], strict=True)
    return {block for start, end in pairs for block in range(start // BLOCK, end // BLOCK)}


@pytest.mark.parametrize("folder", ["xfs_path", "tmp_path"])
def test_the_ranges_are_exactly_the_blocks_that_differ_with_or_without_reflinks(request, folder):
    one, other, changed = two_parts(path := request.getfixturevalue(folder) / "f", random.Random(1))

    assert blocks_in(ranges.differing(path, one, other, threading.Event())) == changed


def test_too_many_ranges_are_joined_and_never_dropped(tmp_path, monkeypatch):
    one, other, changed = two_parts(tmp_path / "f", random.Random(2))
    monkeypatch.setattr(limits, "MAX_RANGES", 4)

    edges = ranges.differing(tmp_path / "f", one, other, threading.Event())

    assert len(edges) <= 8
    assert blocks_in(edges) > changed


def patch_between(old, new):
    patches, described = Patches(), {}
    folders = [os.open(path, os.O_RDONLY) for path in (old, new)]
    for name in sorted({*os.listdir(bytes(old)), *os.listdir(bytes(new))}):
        was, now = (Entry.find(folder, name) for folder in folders)
        aspects = differences(was, now) if was and now else []
        described[name] = patches.describe(b"/" + name, was, now, aspects)
    for folder in folders:
        os.close(folder)
    return described


def contents(folder):
    return {
        path.name: os.readlink(path)
        if path.is_symlink()
        else (path.read_bytes(), path.stat().st_mode)
        for path in folder.iterdir()
    }


@pytest.fixture
def sides(tmp_path):
    for name in ("old", "new"):
        (tmp_path / name).mkdir()
    return tmp_path / "old", tmp_path / "new"


@pytest.mark.parametrize("seconds", [3.0, 0.0], ids=["matched", "out of time"])
@pytest.mark.parametrize("tool", [["git", "apply"], ["patch", "-p1", "--binary"]], ids=" ".join)
def test_a_patch_turns_the_old_files_into_the_new(sides, monkeypatch, tool, seconds):
    monkeypatch.setattr(guest_limits, "MATCH_SECONDS_IN_ALL", seconds)
    (old, new), dice = sides, random.Random(3)
    lines = ["a\n", "b\r\n", "\n", "é\x0c\u2028\n", "--- a/x\n", "\\ no\n", *["same\n"] * 6]
    odd = ["with space", 'quo"te\\', "new\nline", "\udcff", "é"]
    for name in [*odd, *map(str, range(60))]:
        text = [dice.choice(lines) for _ in range(dice.choice([0, 1, 5, 40]))]
        for side in dice.choice([[old], [new], sides, sides, sides]):
            for _ in range(dice.randrange(4)):
                at = dice.randrange(len(text) + 1)
                text[at : at + dice.randrange(2)] = dice.sample(lines, dice.randrange(3))
            (side / name).write_bytes(("".join(text) + dice.choice(["", "", "end"])).encode())
            (side / name).chmod(dice.choice([0o644, 0o644, 0o755]))
    for side in sides:
        (side / "link").symlink_to(side.name)
    (old / "was a link").symlink_to("x")
    (new / "was a link").write_text("text\n")

    patch = "".join(diff for diff, _ in patch_between(old, new).values())
    ran = subprocess.run(tool, input=patch.encode(), cwd=old, capture_output=True, umask=0o022)

    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert contents(old) == contents(new)


def test_what_a_diff_cannot_show_has_a_note(sides, monkeypatch):
    monkeypatch.setattr(guest_limits, "MAX_DIFF_BYTES_IN_ALL", MIB)
    old, new = sides
    files = {"a": b"\0", "b": b"\xe9", "c": b"x" * (MIB + 1), "d": b"", "e": b"\n" * MIB}
    for name, content in files.items():
        (new / name).write_bytes(content)
    (old / "d").touch(0o600)
    os.chown(old / "d", 1, 2)

    assert list(patch_between(old, new).values()) == [
        ("", "no diff, since it is binary"),
        ("", "no diff, since it is binary"),
        ("", "no diff, since it is over 1 MiB"),
        ("", "mode 0600 is now 0644; owner 1:2 is now 0:0"),
        ("", "no diff, since the diffs would pass 1 MiB; ask for fewer paths"),
    ]


def test_lines_that_are_slow_to_match_get_a_coarse_diff(sides, monkeypatch):
    monkeypatch.setattr(guest_limits, "MATCH_SECONDS", 0.05)
    dice = random.Random(4)
    for side in sides:
        (side / "f").write_text("".join(f"{dice.randrange(200)}\n" for _ in range(50_000)))

    diff, _ = patch_between(*sides)[b"f"]

    assert (diff.count("\n@@"), diff.count("\n-") > 49_000) == (1, True)


@pytest.mark.parametrize(
    ("pattern", "excluded"),
    [
        *[(each, True) for each in ("app", "*.pyc", "app/cache", "/home/*/app", "cache/")],
        *[(each, False) for each in ("/app", "ap", "home/app", "/*.pyc")],
    ],
)
def test_a_pattern_matches_last_names_or_a_whole_path(pattern, excluded):
    path = names_of("/home/user/app/cache/x.pyc")

    assert Selection([], [pattern]).excludes_any_of(path) == excluded


@pytest.mark.parametrize(
    ("terminal", "printed"), [(True, "+\\x1b[2J\t\\r-a\n"), (False, "+\x1b[2J\t\r-a\n")]
)
def test_a_patch_is_escaped_only_on_a_terminal(capsys, monkeypatch, terminal, printed):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)

    print_patch(sandmesh.Changes([sandmesh.Change("/a", "added", diff="+\x1b[2J\t\r-a\n")]))

    assert capsys.readouterr().out == printed


class FakeStream:
    """Stands for a VM that has been taken over, and says whatever it likes."""

    def __init__(self, *findings, rest=b""):
        encoded = [each.SerializeToString() for each in (Finding(mounted=True), *findings)]
        self._unread = b"".join(guest_limits.LENGTH.pack(len(e)) + e for e in encoded) + rest

    async def write(self, data):
        pass

    async def read(self, most):
        data, self._unread = self._unread[:most], self._unread[most:]
        return data

    async def answer(self):
        async def no_ranges():
            return []

        return await answer.converse(self, Job(limit=3), no_ranges)


def added(path=b"/a", **fields):
    return Finding(difference={"path": path, "new_mode": 0o100644} | fields)


END = Finding(end={})


@pytest.mark.parametrize(
    "stream",
    [
        FakeStream(),
        FakeStream(added()),
        FakeStream(rest=b"\xff\xff\xff\xff"),
        FakeStream(rest=b"\0\0\0\1\xff"),
        FakeStream(Finding(mounted=True), END),
        *(FakeStream(added(path), END) for path in (b"a", b"/a/../b", b"/a\0", b"//a")),
        FakeStream(added(aspects=["colour"]), END),
        FakeStream(added(size=-1), END),
    ],
)
async def test_an_answer_that_is_cut_or_malformed_is_an_error(stream):
    with pytest.raises(ServiceError) as caught:
        await stream.answer()
    assert caught.value.reason is Reason.GUEST_FAILED


async def test_an_endless_answer_is_cut_and_says_so():
    found = await FakeStream(*[added(b"/\xff", note="\x1b[2J")] * 10).answer()

    assert (len(found.changes), found.truncated) == (3, True)
    change = found.changes[0]
    assert (change.path, change.escaped_path, change.kind) == ("/\ufffd", "/%FF", Change.KIND_ADDED)
    assert "\x1b" not in change.note
