"""Gives a service's folder to its user, and keeps root from following a link that is left there."""

import errno
import os
import shutil
import stat
from pathlib import Path

from sandmesh_common.errors import StartupError

# Above every id that the settings can give VMMs, and above those of the egress proxies.
SERVICE_UIDS = range(0x7F40_0000, 0x7FC0_0000)
# A service chooses how deep its folder is, and needs two levels.
MAX_DEPTH = 16
# As in Linux.
_MAX_LINKS = 40
_TEMPORARY = ".handing-over"


def hand_over(folder: Path, uid: int) -> None:
    """Makes `uid` the owner of a folder, and of the files and folders in it. Safe to repeat.

    `folder` itself may be a link, since only root can write beside it.
    """
    try:
        _hand_over_folder(os.open(folder, os.O_RDONLY | os.O_DIRECTORY), folder, uid, MAX_DEPTH)
    except OSError as error:
        raise StartupError(
            f"cannot give {folder} to user {uid}: {error}; keep the home on a writable local disk"
        ) from None


def _hand_over_folder(folder: int, path: Path, uid: int, levels: int) -> None:
    try:
        if not levels:
            raise StartupError(f"{path} is deeper than any folder that Sandmesh makes; delete it")
        names = os.listdir(folder)
        if _TEMPORARY in names:
            names.remove(_TEMPORARY)
            os.unlink(_TEMPORARY, dir_fd=folder)
        for name in names:
            try:
                entry = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=folder)
            except FileNotFoundError:
                continue
            try:
                _hand_over_entry(folder, entry, path / name, uid, levels)
            finally:
                os.close(entry)
        # Last, so that after an interruption it still shows who could have made its links.
        _own(folder, uid, 0o700)
    finally:
        os.close(folder)


def _hand_over_entry(folder: int, entry: int, path: Path, uid: int, levels: int) -> None:
    # It leads to what was opened, whatever has that name by now.
    opened = f"/proc/self/fd/{entry}"
    status = os.fstat(entry)
    if stat.S_ISDIR(status.st_mode):
        _hand_over_folder(os.open(opened, os.O_RDONLY), path, uid, levels - 1)
    elif not stat.S_ISREG(status.st_mode):
        return
    elif status.st_nlink <= 1 or status.st_uid == uid:
        _own(opened, uid, 0o600)
    elif status.st_uid == os.fstat(folder).st_uid:
        # As after `cp -al`. The other name keeps its owner, and whoever made this one could read
        # the file already.
        _replace_with_copy(folder, opened, path.name, uid)
    else:
        raise StartupError(
            f"{path} is a hard link to another user's file; delete it, or replace it with a copy"
        )


def _replace_with_copy(folder: int, source: str, name: str, uid: int) -> None:
    temporary = os.open(_TEMPORARY, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder)
    with open(temporary, "wb") as copy, open(source, "rb") as original:
        shutil.copyfileobj(original, copy)
        copy.flush()
        _own(temporary, uid, 0o600)
        os.fsync(temporary)
    os.replace(_TEMPORARY, name, src_dir_fd=folder, dst_dir_fd=folder)


def _own(file: int | str, uid: int, mode: int) -> None:
    status = os.stat(file)
    if (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) != (uid, uid, mode):
        os.chmod(file, mode)
        os.chown(file, uid, uid)


def service_folder_on(path: Path) -> tuple[Path, Path] | None:
    """Splits `path` at the first folder that a service's user owns: that folder, and the rest.

    With `None`, no service can choose where `path` leads, so root may open it.
    """
    reached, ahead = Path("/"), list(path.absolute().parts)
    links = 0
    while ahead:
        step = Path(os.path.normpath(reached / ahead.pop(0)))
        try:
            status = step.lstat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISLNK(status.st_mode):
            if (links := links + 1) > _MAX_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), str(path))
            ahead[:0] = step.readlink().parts
        elif stat.S_ISDIR(status.st_mode) and status.st_uid in SERVICE_UIDS:
            return step, Path(*ahead)
        else:
            reached = step
    return None
