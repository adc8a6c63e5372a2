"""`exclude`, for uploads, downloads and `sandmesh cp`."""

import contextlib
import os
import subprocess
import tarfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sandmesh import InvalidArgumentError, _archives, _limits
from sandmesh._exclusions import Exclusions
from tests.files.test_cp import cp
from tests.files.trees import describe, noise

__all__ = ["cp"]

PATTERNS = [".git", "node_modules/", "/build", "*.log", "!keep.log", "!node_modules/a.js"]
KEPT = ["a b/é.py", "keep.log", "src/build/x", "src/node_modules", "zlinked"]
LEFT_OUT = [".git/HEAD", "build/x", "node_modules/a.js", "a b/é.log", "src/lib/node_modules/b.js"]


def make(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(name)


def files_in(root):
    return {str(p.relative_to(root)): p.read_text() for p in root.rglob("*") if p.is_file()}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    make(root, "a/a/a", "a/a/b.c", "a/b/ab/a", "a/ab", "b/a", "b/b.c/b", "ab", "b.c", "b/#a", "!a")
    subprocess.run(["git", "init", "-q", root], check=True)
    return root


NAMES = st.sampled_from(["a", "b", "ab", "*", "**", "*.c", "?", "[ab]", "[!a]*", "**.c", r"\#a"])
LINES = st.tuples(
    st.sampled_from(["", "", "!", "/", "!/", "#", "\\!"]),
    st.lists(NAMES, min_size=1, max_size=3).map("/".join),
    st.sampled_from(["", "", "/", "  "]),
).map("".join)


@settings(max_examples=150)
@given(st.lists(LINES, min_size=1, max_size=4))
def test_patterns_mean_what_they_do_to_git(repository, lines):
    (repository / ".git/rules").write_text("\n".join(lines))
    listing = ["git", "-C", repository, "ls-files", "-oz", "--exclude-from=.git/rules"]
    expected = subprocess.check_output(listing, text=True).split("\0")[:-1]
    members = _archives.walk(repository, Exclusions([*lines, "/.git"]))
    assert sorted(name[2:] for path, name, _ in members if path.is_file()) == sorted(expected)


def test_a_copy_leaves_them_out_in_both_directions(each_files, there, tmp_path):
    for root in (tmp_path / "source", there / "source"):
        make(root, *KEPT[:-1], *LEFT_OUT)
        # As pnpm links them: the content comes first under a name that is excluded.
        os.link(root / "node_modules/a.js", root / "zlinked")
    expected = {name: name for name in KEPT} | {"zlinked": "node_modules/a.js"}
    size = len("".join(expected.values()).encode())

    assert each_files.upload(tmp_path / "source", there / "copy", exclude=PATTERNS).size == size
    assert each_files.download(there / "source", tmp_path / "copy", exclude=PATTERNS).size == size

    assert files_in(there / "copy") == files_in(tmp_path / "copy") == expected
    assert describe(there / "copy").keys() == describe(tmp_path / "copy").keys()


def test_a_download_does_not_receive_a_large_excluded_directory(
    files, there, tmp_path, monkeypatch
):
    make(there, "a", "big/first", "big.txt", "z")
    for number in range(40):
        (there / f"big/{number}").write_bytes(noise(_limits.MAX_DISCARDED_BYTES // 2))
    received, feed = [], _archives.Unpacker.feed
    monkeypatch.setattr(
        _archives.Unpacker,
        "feed",
        lambda self, data: received.append(len(data)) or feed(self, data),
    )
    files.download(there, tmp_path, exclude="big", max_bytes=100)
    assert files_in(tmp_path) == {name: name for name in ("a", "big.txt", "z")}
    assert sum(received) < 4 * _limits.MAX_DISCARDED_BYTES


def test_a_guest_cannot_write_to_an_excluded_path_by_leaving_its_directory_out(tmp_path):
    make(tmp_path, ".git/config")
    headers = [tarfile.TarInfo(name).tobuf() for name in ("./.git/config", ".git/./new", "ok")]
    with contextlib.closing(_archives.Unpacker(tmp_path, None, ".git/")) as unpacker:
        unpacker.feed(b"".join(headers))
    assert files_in(tmp_path) == {".git/config": ".git/config", "ok": ""}


@pytest.mark.parametrize("exclude", [[b"a"], "[[:digit:]]"])
def test_a_pattern_that_would_not_work_is_refused(exclude):
    with pytest.raises(InvalidArgumentError, match="exclude"):
        Exclusions(exclude)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_cp_takes_patterns_and_files_of_them(cp, there, tmp_path, encoding):
    make(tmp_path / "source", *KEPT, *LEFT_OUT)
    (tmp_path / "rules").write_bytes("\r\n".join([*PATTERNS[:4], "# !*"]).encode(encoding))
    options = ["--exclude=!keep.log", "--exclude-from=rules"]
    assert cp(*options, "source", f"box:{there}/copy").status == 0
    assert sorted(files_in(there / "copy")) == KEPT
    assert cp("--exclude=src", f"box:{there}/copy", "back").status == 0
    assert sorted(files_in(tmp_path / "back")) == [name for name in KEPT if "src" not in name]
    assert "tar" in cp("--exclude=src", "-", f"box:{there}").err


@pytest.mark.parametrize("ignores_case", [False, True])
def test_case_is_ignored_where_the_filesystem_ignores_it(monkeypatch, ignores_case):
    monkeypatch.setattr("sandmesh._exclusions.IGNORES_CASE", ignores_case)
    assert Exclusions([".Git"]).depth([".GIT", "config"], False) == ignores_case
