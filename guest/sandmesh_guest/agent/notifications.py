"""Tells of new folders anywhere on the disk, and of new files in a few chosen folders.

Both wake the agent only for what they watch, so writing other files costs nothing.
"""

import ctypes
import os
import select
import struct
from collections.abc import Callable, Collection
from contextlib import suppress

from sandmesh_guest.agent import disk_folders
from sandmesh_guest.agent.linux import checked, libc
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.descriptors import WRITABLE_FOLDER
from sandmesh_guest.system_files import list_folder

# fanotify and inotify share these.
_CLOSE_WRITE, _MOVED_TO, _CREATE, _DELETE, _ON_FOLDERS = 0x8, 0x80, 0x100, 0x200, 0x40000000
_CLOEXEC_NONBLOCK_REPORT_NAME = 0x1 | 0x2 | 0xC00
_ADD_FILESYSTEM, _IGNORE_FOR_GOOD = 0x1 | 0x100, 0x400 | 0x40
# In an event: its metadata, a header and the filesystem's id come before its folder's handle.
_HANDLE_OFFSET = 24 + 4 + 8
_FILE_EVENT = struct.Struct("iIII")
_READ_BYTES = 16 << 10
_UPPER = "/writable/upper"
_USERS_FOLDER = f"/writable{disk_folders.ON_DISK}{disk_folders.FOR_USERS}"


def on_new_folders(loop: Loop, names: Collection[str], callback: Callable[[str], None]) -> None:
    """Calls `callback` with the path of each new folder of these names. It needs Linux 6.0."""
    endings = tuple(name.encode() + b"\0" for name in names)
    events = checked(libc.fanotify_init(_CLOEXEC_NONBLOCK_REPORT_NAME, os.O_RDONLY))

    def mark(flags: int, mask: int) -> None:
        checked(libc.fanotify_mark(events, flags, ctypes.c_uint64(mask), WRITABLE_FOLDER, None))

    # On the disk below the overlay, which cannot be watched whole.
    mark(_ADD_FILESYSTEM | _IGNORE_FOR_GOOD, _CREATE | _MOVED_TO)
    mark(_ADD_FILESYSTEM, _CREATE | _MOVED_TO | _ON_FOLDERS)

    def read() -> None:
        data, offset = _read(events), 0
        if not any(map(data.__contains__, endings)):
            return
        while offset < len(data):
            (length,) = struct.unpack_from("I", data, offset)
            handle, offset = data[offset + _HANDLE_OFFSET : offset + length], offset + length
            name = handle[8 + int.from_bytes(handle[:4], "little") :]
            if name.startswith(endings) and (parent := _path_of(handle)):
                # The overlay may not show it yet. A listing waits for the lock of its making.
                list_folder(parent)
                callback(os.path.join(parent, name.partition(b"\0")[0].decode()))

    loop.watch(events, select.EPOLLIN, read)


def _path_of(handle: bytes) -> str:
    """A folder's path in the sandbox, or nothing if it is gone or belongs to a container."""
    folder = libc.open_by_handle_at(WRITABLE_FOLDER, handle, os.O_PATH | os.O_CLOEXEC)
    if folder < 0:
        return ""
    path = os.readlink(f"/proc/self/fd/{folder}") + "/"
    os.close(folder)
    for on_disk, in_sandbox in ((_UPPER, ""), (_USERS_FOLDER, disk_folders.FOR_USERS)):
        if path.startswith(f"{on_disk}/"):
            return in_sandbox + path.removeprefix(on_disk)
    return ""


def _read(descriptor: int) -> bytes:
    with suppress(BlockingIOError):
        return os.read(descriptor, _READ_BYTES)
    return b""


class FileWatches:
    """Calls back with a file's path when it comes, changes or goes in a watched folder."""

    def __init__(self, loop: Loop, name: str, callback: Callable[[str], None], most: int) -> None:
        self._name, self._callback, self._most = name, callback, most
        self._events = checked(libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC))
        # Each is held open, since it may be moved.
        self._folders: dict[int, int] = {}
        loop.watch(self._events, select.EPOLLIN, self._read)

    def add(self, path: str) -> None:
        """Watches a folder if it exists, in place of the oldest if there are too many."""
        mask = _CLOSE_WRITE | _MOVED_TO | _CREATE | _DELETE
        with suppress(OSError):
            watch = checked(libc.inotify_add_watch(self._events, os.fsencode(path), mask))
            if watch not in self._folders:
                self._folders[watch] = os.open(path, os.O_PATH | os.O_DIRECTORY)
        if len(self._folders) > self._most:
            oldest = next(iter(self._folders))
            libc.inotify_rm_watch(self._events, oldest)
            os.close(self._folders.pop(oldest))

    def _read(self) -> None:
        data, offset = _read(self._events), 0
        while offset < len(data):
            watch, _, _, length = _FILE_EVENT.unpack_from(data, offset)
            offset += _FILE_EVENT.size + length
            name = data[offset - length : offset].rstrip(b"\0")
            if name == self._name.encode() and watch in self._folders:
                self._callback(f"/proc/self/fd/{self._folders[watch]}/{self._name}")
