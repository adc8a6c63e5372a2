"""Watches files with inotify, and streams their changes to the worker."""

import ctypes
import errno
import os
import select
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import groupby, islice

from sandmesh_guest.agent.files import entries
from sandmesh_guest.agent.files.peer import Peer
from sandmesh_guest.agent.linux import libc, unread_bytes
from sandmesh_guest.v1.file_operations_pb2 import FileOperation, FileReply

Change = FileReply.Change

_MODIFY = 0x2
_ATTRIB = 0x4
_MOVED_FROM = 0x40
_MOVED_TO = 0x80
_CREATE = 0x100
_DELETE = 0x200
_SELF_GONE = 0x400 | 0x800
_OVERFLOW = 0x4000
_IGNORED = 0x8000
_ONLYDIR_NOFOLLOW_NOT_UNLINKED = 0x1000000 | 0x2000000 | 0x4000000
_ISDIR = 0x40000000
_WANTED = _MODIFY | _ATTRIB | _MOVED_FROM | _MOVED_TO | _CREATE | _DELETE | _SELF_GONE
_EVENT = struct.Struct("iIII")
_DRAFT = entries.DRAFT_PREFIX.encode()
# A burst becomes one batch, and the two halves of a move are read together.
_GATHER_SECONDS = 0.02
# With paths of the greatest length, this many still fit in one record.
_CHANGES_PER_REPLY = 256


def watch(peer: Peer, path: str, request: FileOperation.Watch) -> None:
    status, real = os.stat(path), os.fsencode(os.path.realpath(path))
    if stat.S_ISDIR(status.st_mode):
        watcher, only = _Watcher(real, request.recursive), None
    else:
        # Watch its name in the parent, so that the watch outlasts an editor's replacing it.
        watcher, only = _Watcher(os.path.dirname(real), False), os.path.basename(real)
    peer.reply(FileReply(entry=entries.describe(path, status), catches_up=True))
    poller, worker = select.poll(), peer.connection.fileno()
    for descriptor in (watcher.descriptor, worker):
        poller.register(descriptor, select.POLLIN)
    while not watcher.ended:
        if asked := worker in dict(poller.poll()):
            peer.receive_message()
        else:
            time.sleep(_GATHER_SECONDS)
        found = watcher.changes() if only is None else _concerning(only, watcher.changes())
        changes = (change for change, _ in groupby(found))
        while batch := list(islice(changes, _CHANGES_PER_REPLY)):
            peer.reply(FileReply(changes=FileReply.Changes(changes=batch)))
        if asked:
            peer.reply(FileReply(caught_up=True))


def _concerning(name: bytes, changes: Iterator[Change]) -> Iterator[Change]:
    for change in changes:
        if change.path == name or change.kind == Change.KIND_MISSED:
            moved = change.kind == Change.KIND_MOVED
            yield Change(
                kind=Change.KIND_MODIFIED if moved else change.kind,
                metadata_only=change.metadata_only,
            )
        elif change.old_path == name:
            yield Change(kind=Change.KIND_REMOVED)


class _Watcher:
    """Turns the inotify events of one directory or tree into changes."""

    def __init__(self, root: bytes, recursive: bool) -> None:
        self.descriptor: int = libc.inotify_init1(os.O_CLOEXEC)
        if self.descriptor < 0:
            raise entries.error(ctypes.get_errno(), os.fsdecode(root))
        self.ended = False
        self._root = root
        self._recursive = recursive
        # Each watched directory, below the root.
        self._paths: dict[int, bytes] = {}
        self._add(b"")
        for _ in self._descend(b""):
            pass

    def changes(self) -> Iterator[Change]:
        """All that inotify has queued, which may be nothing."""
        queued = unread_bytes(self.descriptor)
        events = list(_parse(os.read(self.descriptor, queued))) if queued else []
        arriving = {cookie for _, mask, cookie, _ in events if mask & _MOVED_TO}
        departed: dict[int, bytes] = {}
        for watch_id, mask, cookie, name in events:
            if mask & _OVERFLOW:
                for _ in self._descend(b""):
                    pass
                yield Change(kind=Change.KIND_MISSED, directory=True)
            elif (parent := self._paths.get(watch_id)) is None:
                continue
            elif not name:
                if mask & (_SELF_GONE | _IGNORED) and not parent:
                    self.ended = True
                    yield Change(kind=Change.KIND_REMOVED, directory=True)
                    return
                if mask & _IGNORED:
                    del self._paths[watch_id]
            elif mask & _MOVED_FROM and cookie in arriving:
                departed[cookie] = os.path.join(parent, name)
            elif not name.startswith(_DRAFT):
                yield from self._interpret(os.path.join(parent, name), mask, departed.get(cookie))

    def _interpret(self, path: bytes, mask: int, old_path: bytes | None) -> Iterator[Change]:
        directory = bool(mask & _ISDIR)
        if mask & (_MODIFY | _ATTRIB) or os.path.basename(old_path or b"").startswith(_DRAFT):
            only = bool(mask & _ATTRIB and not mask & _MODIFY)
            yield Change(
                kind=Change.KIND_MODIFIED, path=path, directory=directory, metadata_only=only
            )
            return
        if mask & (_DELETE | _MOVED_FROM):
            yield Change(kind=Change.KIND_REMOVED, path=path, directory=directory)
            if directory and mask & _MOVED_FROM:
                for watch_id in self._below(path):
                    del self._paths[watch_id]
                    libc.inotify_rm_watch(self.descriptor, watch_id)
            return
        kind = Change.KIND_MOVED if old_path else Change.KIND_CREATED
        yield Change(kind=kind, path=path, old_path=old_path or b"", directory=directory)
        if not (directory and self._recursive):
            return
        if old_path and (moved := self._below(old_path)):
            for watch_id in moved:
                self._paths[watch_id] = path + self._paths[watch_id].removeprefix(old_path)
        else:
            # It may have been filled before we watch it.
            yield from self._descend(path)

    def _below(self, top: bytes) -> list[int]:
        return [key for key, path in self._paths.items() if (path + b"/").startswith(top + b"/")]

    def _descend(self, top: bytes) -> Iterator[Change]:
        """Watches a directory and all that the user may read below it, and yields their content."""
        pending = [top] if self._recursive else []
        while pending:
            parent = pending.pop()
            with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
                self._add(parent)
                with os.scandir(os.path.join(self._root, parent)) as found:
                    for entry in found:
                        path = os.path.join(parent, entry.name)
                        if directory := entry.is_dir(follow_symlinks=False):
                            pending.append(path)
                        yield Change(kind=Change.KIND_CREATED, path=path, directory=directory)

    def _add(self, path: bytes) -> None:
        full = os.path.join(self._root, path)
        mask = _WANTED | _ONLYDIR_NOFOLLOW_NOT_UNLINKED
        if (watch_id := libc.inotify_add_watch(self.descriptor, full, mask)) >= 0:
            self._paths[watch_id] = path
        elif (code := ctypes.get_errno()) == errno.ENOSPC:
            raise OSError(errno.EMFILE, "too many directories are watched", os.fsdecode(full))
        else:
            raise entries.error(code, os.fsdecode(full))


def _parse(data: bytes) -> Iterator[tuple[int, int, int, bytes]]:
    offset = 0
    while offset < len(data):
        watch_id, mask, cookie, length = _EVENT.unpack_from(data, offset)
        offset += _EVENT.size + length
        yield watch_id, mask, cookie, data[offset - length : offset].rstrip(b"\0")
