"""Compares all that two writable disks hold: the root, the mounted folders, and the rest."""

import os
import re
import stat
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

from sandmesh_guest.agent import disk_folders
from sandmesh_guest.changes import limits, mounts
from sandmesh_guest.changes.blocks import Blocks
from sandmesh_guest.changes.entries import Entry, differences
from sandmesh_guest.changes.expected import Expected
from sandmesh_guest.changes.patches import Patches
from sandmesh_guest.changes.selection import Names, Selection, names_of
from sandmesh_guest.changes.walk import Folder, Walk
from sandmesh_guest.descriptors import WRITABLE_PATH
from sandmesh_guest.v1.comparison_pb2 import Finding, Job

_DISK = names_of(WRITABLE_PATH)
_ON_DISK = names_of(disk_folders.ON_DISK)
_MOUNTED = [names_of(each) for each in (disk_folders.FOR_USERS, *disk_folders.FOR_CONTAINERS)]
# The folders that a boot makes beside the root's, and the whiteouts that overlayfs keeps there.
_MADE_AT_BOOT = re.compile(rb"work(/work)?|modules(/[^/]+(/upper|/work(/work)?)?)?")
_SPARE_WHITEOUT = re.compile(rb"(modules/[^/]+/)?work/work/#[0-9a-f]+")
_MAX_LINKS = 40


class _FullError(Exception):
    """The answer has as many changes as it may."""


@dataclass(frozen=True)
class _Side:
    """One of the two states: its disk's device, that disk's top folder, and the root."""

    device: int
    disk: int
    root: Folder


class Comparison:
    """Mounts a job's disks below `folder`, and compares them. It unmounts nothing."""

    def __init__(
        self, job: Job, device: int, folder: str, send: Callable[[Finding.Difference], None]
    ) -> None:
        self._job, self._device, self._folder, self._send = job, device, folder, send
        self._patches = Patches()
        self._changes_left, self._path_bytes_left = job.limit, limits.MAX_PATH_BYTES_IN_ALL
        self._template: list[str] = []
        for number, place in enumerate(job.layers):
            layer = f"{folder}/layer{number}"
            mounts.mount_disk(mounts.attach(device, place), layer, replay=False)
            self._template.insert(0, f"{layer}/upper" if number else layer)
        self._old, self._new = self._mount("old", job.before), self._mount("new", job.after)

    def prepare(self) -> None:
        """Does what needs no ranges, while the host finds those."""
        root, scratch = f"{self._folder}/expected", f"{self._folder}/scratch"
        mounts.mount_root(root, [f"{self._folder}/old/upper", *self._template], scratch)
        self._expected = Expected(root, f"{scratch}/upper", self._job.platform)

    def run(self, edges: Sequence[int]) -> bool:
        """Sends each difference, and says whether there may be more."""
        old, new = self._old, self._new
        asked = list(map(names_of, self._job.paths))
        real = [_resolve(side, path) for path in asked for side in (old, new)]
        self._selection = Selection([*asked, *real], self._job.exclude)
        walk = Walk(Blocks(old.device, new.device, edges), self._selection)
        try:
            self._compare_roots()
            walk.compare((), old.root, new.root, self._report_in_root)
            for path in _MOUNTED:
                with ExitStack() as opened:
                    was, now = (_descend(opened, side.disk, _ON_DISK + path) for side in (old, new))
                    walk.compare(path, Folder(was, was), Folder(now, now), self._report)
            walked = {(*_DISK, b"upper"), *(_DISK + _ON_DISK + path for path in _MOUNTED)}
            disks = Folder(old.disk, old.disk), Folder(new.disk, new.disk)
            walk.compare(_DISK, *disks, self._report_beside_root, frozenset(walked))
        except _FullError:
            return True
        return walk.too_deep

    def _mount(self, name: str, place: Job.Place) -> _Side:
        disk, root = f"{self._folder}/{name}", f"{self._folder}/{name}-root"
        mounts.mount_disk(loop := mounts.attach(self._device, place), disk, replay=True)
        # What the replay wrote must be in the host's file before the host compares.
        os.fsync(loop)
        mounts.mount_root(root, [upper := mounts.upper_of(disk), *self._template])
        top, seen, own = (os.open(path, os.O_RDONLY) for path in (disk, root, upper))
        return _Side(loop, top, Folder(seen, own))

    def _compare_roots(self) -> None:
        """Compares the attributes of the folders at which a walk begins."""
        for path in ((), *_MOUNTED):
            if not self._selection.includes(path) or self._selection.excludes_any_of(path):
                continue
            with ExitStack() as opened:
                was, now = (
                    Entry.find(
                        _descend(opened, side.disk, _ON_DISK + path) if path else side.root.seen,
                        b".",
                    )
                    for side in (self._old, self._new)
                )
                if was and now and (aspects := differences(was, now)):
                    self._report(path, was, now, aspects)

    def _report_in_root(
        self, path: Names, was: Entry | None, now: Entry | None, aspects: list[str]
    ) -> None:
        with self._expected.entry(path) as expected:
            if expected and now:
                if not (aspects := differences(expected, now)):
                    return
                was = expected
            self._report(path, was, now, aspects)

    def _report_beside_root(
        self, path: Names, was: Entry | None, now: Entry | None, aspects: list[str]
    ) -> None:
        on_disk = path[len(_DISK) :]
        entries = [each for each in (was, now) if each]
        if all(each.type == stat.S_IFDIR for each in entries):
            leads_to_mount = any((_ON_DISK + each)[: len(on_disk)] == on_disk for each in _MOUNTED)
            # The root and the mounted folders are listed under their own names.
            if on_disk == (b"upper",) or (leads_to_mount and on_disk[1:] in _MOUNTED):
                return
            if not aspects and (leads_to_mount or _MADE_AT_BOOT.fullmatch(b"/".join(on_disk))):
                return
        whiteouts = all(each.type == stat.S_IFCHR and not each.status.st_rdev for each in entries)
        if not (whiteouts and _SPARE_WHITEOUT.fullmatch(b"/".join(on_disk))):
            self._report(path, was, now, aspects)

    def _report(
        self, path: Names, was: Entry | None, now: Entry | None, aspects: list[str]
    ) -> None:
        joined, latest = b"/" + b"/".join(path), now or was
        self._changes_left -= 1
        self._path_bytes_left -= len(joined)
        if min(self._changes_left, self._path_bytes_left) < 0:
            raise _FullError
        found = Finding.Difference(
            path=joined,
            old_mode=was.status.st_mode if was else 0,
            new_mode=now.status.st_mode if now else 0,
            size=latest.status.st_size if latest and latest.type == stat.S_IFREG else 0,
            aspects=aspects,
        )
        if self._job.diff:
            found.diff, found.note = self._patches.describe(joined, was, now, aspects)
        self._send(found)


def _descend(opened: ExitStack, folder: int | None, path: Names) -> int | None:
    """Opens a folder below another, unless something else is on the way."""
    for name in path:
        if not (entry := Entry.find(folder, name)) or entry.type != stat.S_IFDIR:
            return None
        folder = opened.enter_context(entry.opened())
    return folder


def _resolve(side: _Side, path: Names) -> Names:
    """Follows the links in a path, within one side. Otherwise `/bin/sh` would never be changed."""
    real: Names = ()
    rest, links = list(path), 0
    while rest:
        if (name := rest.pop(0)) == b"..":
            real = real[:-1]
            continue
        with ExitStack() as opened:
            if any(real[: len(mounted)] == mounted for mounted in _MOUNTED):
                folder = _descend(opened, side.disk, _ON_DISK + real)
            else:
                folder = _descend(opened, side.root.seen, real)
            entry = Entry.find(folder, name)
            target = entry.content() if entry and entry.type == stat.S_IFLNK else None
        if target is None:
            real += (name,)
        elif (links := links + 1) > _MAX_LINKS:
            return path
        else:
            real, rest = () if target.startswith(b"/") else real, [*names_of(target), *rest]
    return real
