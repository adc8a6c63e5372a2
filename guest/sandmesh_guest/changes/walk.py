"""Walks two trees side by side, and reports the paths that differ.

What a path holds is always read from the mounted overlay, so whiteouts and renamed folders mean
what they do in a sandbox. The writable disks beneath only say where to look: while two folders lie
over the same part of the template, a name that neither disk has cannot differ.
"""

import os
import stat
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

from sandmesh_guest.changes import limits
from sandmesh_guest.changes.blocks import Blocks
from sandmesh_guest.changes.entries import Entry, differences
from sandmesh_guest.changes.selection import Names, Selection

# They decide which of the template's folders shows through one on the writable disk.
_PLACING_XATTRS = ("trusted.overlay.opaque", "trusted.overlay.redirect")
_METACOPY = "trusted.overlay.metacopy"

# Takes a path, what it was and is, and the aspects that differ if it was and is something.
Report = Callable[[Names, Entry | None, Entry | None, list[str]], None]


class DamageError(Exception):
    """A filesystem cannot be read."""


class Folder(NamedTuple):
    """An open folder as the sandbox sees it, and its part on the writable disk."""

    seen: int | None = None
    own: int | None = None


class Walk:
    """One comparison. It recurses, so Python's limit must allow for `MAX_DEPTH`."""

    def __init__(self, blocks: Blocks, selection: Selection) -> None:
        self.too_deep = False
        self._blocks = blocks
        self._selection = selection
        # By inode, whether all that is below a folder is the same on both disks.
        self._same_below: dict[int, bool] = {}

    def compare(
        self,
        path: Names,
        old: Folder,
        new: Folder,
        report: Report,
        skipped: frozenset[Names] = frozenset(),
    ) -> None:
        """Reports what differs below two folders, other than the `skipped` folders' content."""
        if self._selection.excludes_any_of(path):
            return
        self._report, self._skipped = report, skipped
        self._compare_folders(path, old, new, aligned=True)

    def _compare_folders(self, path: Names, old: Folder, new: Folder, *, aligned: bool) -> None:
        included = self._selection.includes(path)
        if not included:
            names = self._selection.ways_on(path)
        elif len(path) >= limits.MAX_DEPTH:
            self.too_deep = True
            return
        elif aligned:
            names = self._unproven_names(old.own, new.own, len(path))
        else:
            names = {name for side in (old, new) for name, _ in _list(side.seen)}
        for name in sorted(names):
            if not self._selection.excludes(below := (*path, name)):
                try:
                    self._compare_entries(below, old, new, aligned=aligned)
                except OSError as error:
                    shown = repr(os.fsdecode(b"/" + b"/".join(below))[-300:])
                    raise DamageError(f"{shown}: {error.strerror}") from error

    def _compare_entries(self, path: Names, old: Folder, new: Folder, *, aligned: bool) -> None:
        name = path[-1]
        was, now = Entry.find(old.seen, name), Entry.find(new.seen, name)
        old_own = was if old.own == old.seen else Entry.find(old.own, name)
        new_own = now if new.own == new.seen else Entry.find(new.own, name)
        if (was or now) and self._selection.includes(path):
            aspects = []
            if was and now:
                spans = None
                if old_own and new_own and _is_same_plain_inode(old_own, new_own):
                    spans = self._blocks.spans_that_may_differ(new_own.status.st_ino)
                aspects = differences(was, now, spans)
            if aspects or not (was and now):
                self._report(path, was, now, aspects)
        if path in self._skipped or not (_is_folder(was) or _is_folder(now)):
            return
        both = _is_folder(was) and _is_folder(now)
        aligned = aligned and both and _placing(old_own) == _placing(new_own)
        with ExitStack() as opened:
            inside = _enter(opened, was, old_own), _enter(opened, now, new_own)
            self._compare_folders(path, *inside, aligned=aligned)

    def _unproven_names(self, old: int | None, new: int | None, depth: int) -> set[bytes]:
        """The names in two folders of the disks, less those that are the same all the way down."""
        was, now = _list(old), _list(new)
        names = {name for name, _ in (*was, *now)}
        if new is None or len(dict(was)) < len(was) or len(dict(now)) < len(now):
            return names
        shared = set(was).intersection(now)
        if not self._is_one_folder(old, new):
            # A listing and a lookup can disagree in a folder whose blocks were edited.
            shared = {(name, number) for name, number in shared if _leads_to(new, name, number)}
        return names - {name for name, number in shared if self._is_same(new, name, number, depth)}

    def _is_one_folder(self, old: int | None, new: int) -> bool:
        number = os.fstat(new).st_ino
        same_number = old is not None and os.fstat(old).st_ino == number
        return same_number and bool(self._blocks.type_if_same(number))

    def _is_same(self, folder: int, name: bytes | str, number: int, depth: int) -> bool:
        kind = self._blocks.type_if_same(number)
        if kind != stat.S_IFDIR:
            return bool(kind)
        if number not in self._same_below:
            # Until it is known, and so for a folder that contains itself.
            self._same_below[number] = False
            if depth < limits.MAX_DEPTH:
                self._same_below[number] = self._is_same_below(folder, name, number, depth + 1)
        return self._same_below[number]

    def _is_same_below(self, parent: int, name: bytes | str, number: int, depth: int) -> bool:
        try:
            folder = os.open(name, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
        except OSError:
            return False
        try:
            # Not `all`, which would recurse in C.
            for child in list(os.scandir(folder)):
                if not self._is_same(folder, child.name, child.inode(), depth):
                    return False
            return os.fstat(folder).st_ino == number
        finally:
            os.close(folder)


def _list(folder: int | None) -> list[tuple[bytes, int]]:
    if folder is None:
        return []
    with os.scandir(folder) as listing:
        return [(os.fsencode(entry.name), entry.inode()) for entry in listing]


def _leads_to(folder: int, name: bytes, number: int) -> bool:
    try:
        return os.lstat(name, dir_fd=folder).st_ino == number
    except OSError:
        return False


def _is_folder(entry: Entry | None) -> bool:
    return entry is not None and entry.type == stat.S_IFDIR


def _is_same_plain_inode(old: Entry, new: Entry) -> bool:
    """Whether both are one regular file, which has its own data and not the template's."""
    same = old.type == new.type == stat.S_IFREG and old.status.st_ino == new.status.st_ino
    return same and _METACOPY not in old.xattrs() | new.xattrs()


def _placing(own: Entry | None) -> list[bytes | None]:
    xattrs = own.xattrs() if own else {}
    return [xattrs.get(name) for name in _PLACING_XATTRS]


def _enter(opened: ExitStack, seen: Entry | None, own: Entry | None) -> Folder:
    if not (seen and _is_folder(seen)):
        return Folder()
    inside = opened.enter_context(seen.opened())
    if own is seen:
        return Folder(inside, inside)
    return Folder(inside, opened.enter_context(own.opened()) if own and _is_folder(own) else None)
