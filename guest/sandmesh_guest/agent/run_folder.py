"""Makes /run what init would make it: empty at each boot, but for what programs expect there.

A container's image also keeps folders in /run, such as `/run/postgresql`. So it begins as a copy of
the image's, without the sockets and pid files of processes that are gone.
"""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress

from sandmesh_guest.agent import accounts, linux
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.system_files import read_file, write_file

_RUN = "/run"
_LOCK = "/run/lock"
# A larger file is mounted instead, since a copy would take memory.
_MAX_COPIED_BYTES = 256 << 10


def mount() -> None:
    os.makedirs(_RUN, exist_ok=True)
    covered = os.open(_RUN, os.O_RDONLY | os.O_DIRECTORY)
    try:
        linux.mount("run", _RUN, "tmpfs", linux.MS_NOSUID | linux.MS_NODEV, "mode=755,size=20%")
        _copy_contents(f"/proc/self/fd/{covered}", _RUN)
    finally:
        os.close(covered)
    _make_folder(_LOCK, 0o1777, 0, 0)
    with suppress(OSError):
        os.symlink("/dev/shm", "/run/shm")


def unmount() -> None:
    """Uncovers the image's own /run, so that what a build writes there is kept."""
    with suppress(OSError):
        linux.unmount(_RUN)


def make_declared(lines: Iterable[str]) -> None:
    """Makes the folders in /run that lines of tmpfiles.d ask for. A path's first line counts."""
    made = {_LOCK}
    for line in lines:
        kind, path, mode, user, group = [*line.split(), "-", "-", "-", "-"][:5]
        path = os.path.realpath(path) if kind.rstrip("!") in ("d", "D") and "%" not in path else ""
        if path.startswith(f"{_RUN}/") and path not in made:
            made.add(path)
            owner = ":".join("0" if name == "-" else name for name in (user, group))
            with suppress(OSError, ValueError, OverflowError, Refusal):
                account = accounts.look_up(owner)
                _make_folder(path, 0o755 if mode == "-" else int(mode, 8), account.uid, account.gid)


def _make_folder(path: str, mode: int, uid: int, gid: int) -> None:
    with suppress(OSError):
        os.makedirs(path, exist_ok=True)
        os.chown(path, uid, gid)
        os.chmod(path, mode)


def _copy_contents(source: str, target: str) -> None:
    for entry in list(os.scandir(source)):
        copy = f"{target}/{entry.name}"
        with suppress(OSError, RecursionError):
            status = entry.stat(follow_symlinks=False)
            if stat.S_ISDIR(status.st_mode):
                _make_folder(copy, status.st_mode, status.st_uid, status.st_gid)
                _copy_contents(entry.path, copy)
            elif stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(entry.path), copy)
            elif stat.S_ISREG(status.st_mode) and not entry.name.endswith(".pid"):
                large = status.st_size > _MAX_COPIED_BYTES
                write_file(copy, b"" if large else read_file(entry.path))
                os.chown(copy, status.st_uid, status.st_gid)
                os.chmod(copy, status.st_mode)
                if large:
                    linux.bind_file(entry.path, copy)
