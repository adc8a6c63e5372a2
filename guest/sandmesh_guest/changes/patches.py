"""Writes a change as a unified diff in git's format, which `patch` also takes."""

import difflib
import re
import signal
import stat
import time
from collections.abc import Iterator, Sequence
from typing import NoReturn

from sandmesh_guest.changes import limits
from sandmesh_guest.changes.entries import Entry

_CONTEXT_LINES = 3
_DIFFED = (stat.S_IFREG, stat.S_IFLNK)
_NEEDS_QUOTING = re.compile(rb'[^!-~]|["\\]')
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
# Without git's name for an empty file, `patch` would neither make nor remove one.
_EMPTY, _ABSENT = "e69de29", "0000000"

# As `difflib`'s: a tag, and a range of lines on each side.
_Step = tuple[str, int, int, int, int]


class _NoDiffError(Exception):
    """Says why a file gets a note in place of a diff."""


class Patches:
    """Makes the diffs of one answer, within its budgets of bytes and time."""

    def __init__(self) -> None:
        self._bytes_left = limits.MAX_DIFF_BYTES_IN_ALL
        self._seconds_left = limits.MATCH_SECONDS_IN_ALL

    def describe(
        self, path: bytes, old: Entry | None, new: Entry | None, aspects: Sequence[str]
    ) -> tuple[str, str]:
        """A diff, and a note of what that leaves out."""
        notes = list(_attribute_notes(old, new, aspects))
        try:
            diff = self._diff(path, old, new, aspects)
        except _NoDiffError as reason:
            diff, notes = "", [str(reason), *notes]
        return diff, "; ".join(notes)

    def _diff(
        self, path: bytes, old: Entry | None, new: Entry | None, aspects: Sequence[str]
    ) -> str:
        old, new = (each if each and each.type in _DIFFED else None for each in (old, new))
        names = _quoted(b"a" + path), _quoted(b"b" + path)
        if not (old or new):
            return ""
        if old and new and not {"type", "content"}.intersection(aspects):
            parts = [_header(names, old, new)] if _git_mode(old) != _git_mode(new) else []
        elif old and new and stat.S_IFLNK in (old.type, new.type):
            parts = [self._part(names, old, None), self._part(names, None, new)]
        else:
            parts = [self._part(names, old, new)]
        diff = "".join(parts)
        if (size := len(diff.encode())) > self._bytes_left:
            # So that no more files are read for nothing.
            self._bytes_left = 0
            raise self._full()
        self._bytes_left -= size
        return diff

    def _part(self, names: tuple[str, str], old: Entry | None, new: Entry | None) -> str:
        if not self._bytes_left:
            raise self._full()
        was, now, header = _lines(old), _lines(new), _header(names, old, new)
        if not (was or now):
            return f"{header}index {_EMPTY if old else _ABSENT}..{_EMPTY if new else _ABSENT}\n"
        files = f"--- {names[0] if old else '/dev/null'}\n+++ {names[1] if new else '/dev/null'}\n"
        return header + files + "".join(_hunk(each, was, now) for each in self._match(was, now))

    def _match(self, was: list[str], now: list[str]) -> list[list[_Step]]:
        """The steps of each hunk. Only the lines between a common start and end are matched."""
        shorter = min(len(was), len(now))
        head = next((n for n in range(shorter) if was[n] != now[n]), shorter)
        tail = next((n for n in range(shorter - head) if was[~n] != now[~n]), shorter - head)
        start, after = max(0, head - _CONTEXT_LINES), min(tail, _CONTEXT_LINES)
        old_end, new_end = len(was) - tail, len(now) - tail
        if head < min(old_end, new_end) and self._seconds_left > 0:
            began = time.monotonic()
            try:
                middles = was[head:old_end], now[head:new_end]
                inner = _steps_within(min(limits.MATCH_SECONDS, self._seconds_left), *middles)
            except TimeoutError:
                inner = None
            self._seconds_left -= time.monotonic() - began
        else:
            inner = None
        steps = [
            ("equal", start, head, start, head),
            *(
                (tag, a + head, b + head, c + head, d + head)
                for tag, a, b, c, d in inner or [("replace", 0, old_end - head, 0, new_end - head)]
            ),
            ("equal", old_end, old_end + after, new_end, new_end + after),
        ]
        return _grouped(steps)

    def _full(self) -> _NoDiffError:
        most = limits.MAX_DIFF_BYTES_IN_ALL >> 20
        return _NoDiffError(f"no diff, since the diffs would pass {most} MiB; ask for fewer paths")


def _steps_within(seconds: float, was: list[str], now: list[str]) -> list[_Step]:
    def give_up(*_: object) -> NoReturn:
        raise TimeoutError

    earlier = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        return list(difflib.SequenceMatcher(None, was, now).get_opcodes())
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, earlier)


def _grouped(steps: list[_Step]) -> list[list[_Step]]:
    """Splits the steps into hunks, wherever more lines are equal than two contexts need."""
    hunks: list[list[_Step]] = [[]]
    for tag, a, b, c, d in steps:
        if tag == "equal" and b - a > 2 * _CONTEXT_LINES:
            hunks[-1].append((tag, a, a + _CONTEXT_LINES, c, c + _CONTEXT_LINES))
            hunks.append([(tag, b - _CONTEXT_LINES, b, d - _CONTEXT_LINES, d)])
        else:
            hunks[-1].append((tag, a, b, c, d))
    return hunks


def _hunk(steps: list[_Step], was: list[str], now: list[str]) -> str:
    first, last = steps[0], steps[-1]
    lines = [f"@@ -{_range(first[1], last[2])} +{_range(first[3], last[4])} @@\n"]
    for tag, a, b, c, d in steps:
        if tag == "equal":
            lines += [f" {line}" for line in was[a:b]]
        else:
            lines += [*(f"-{line}" for line in was[a:b]), *(f"+{line}" for line in now[c:d])]
    ending = "\n\\ No newline at end of file\n"
    return "".join(line if line.endswith("\n") else line + ending for line in lines)


def _range(start: int, end: int) -> str:
    return f"{start + 1}" if end - start == 1 else f"{start + (end > start)},{end - start}"


def _lines(entry: Entry | None) -> list[str]:
    if entry is None:
        return []
    if entry.status.st_size > limits.MAX_DIFFED_FILE_BYTES:
        raise _NoDiffError(f"no diff, since it is over {limits.MAX_DIFFED_FILE_BYTES >> 20} MiB")
    try:
        if b"\0" not in (content := entry.content()):
            return _LINE.findall(content.decode())
    except UnicodeDecodeError:
        pass
    raise _NoDiffError("no diff, since it is binary")


def _header(names: tuple[str, str], old: Entry | None, new: Entry | None) -> str:
    line, was, now = f"diff --git {names[0]} {names[1]}\n", _git_mode(old), _git_mode(new)
    if not was:
        return f"{line}new file mode {now}\n"
    if not now:
        return f"{line}deleted file mode {was}\n"
    return line if was == now else f"{line}old mode {was}\nnew mode {now}\n"


def _git_mode(entry: Entry | None) -> str:
    if entry is None:
        return ""
    if entry.type == stat.S_IFLNK:
        return "120000"
    return "100755" if entry.status.st_mode & stat.S_IXUSR else "100644"


def _quoted(name: bytes) -> str:
    escaped, count = _NEEDS_QUOTING.subn(
        lambda found: found[0] if found[0] == b" " else b"\\%03o" % found[0][0], name
    )
    return f'"{escaped.decode()}"' if count else name.decode()


def _attribute_notes(old: Entry | None, new: Entry | None, aspects: Sequence[str]) -> Iterator[str]:
    if not (old and new):
        return
    was, now = old.status, new.status
    if "mode" in aspects:
        yield f"mode {stat.S_IMODE(was.st_mode):04o} is now {stat.S_IMODE(now.st_mode):04o}"
    if "owner" in aspects:
        yield f"owner {was.st_uid}:{was.st_gid} is now {now.st_uid}:{now.st_gid}"
    if "xattrs" in aspects:
        yield "its extended attributes differ"
