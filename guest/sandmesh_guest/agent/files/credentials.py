"""Gives the child of a file operation its user's ids, and root's permissions if it is privileged.

A privileged child is the user with root's capabilities, so what it makes is the user's from the
start. It reads content and changes files with those only through links that only root can place.
"""

import ctypes
import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from sandmesh_guest.agent.accounts import Account
from sandmesh_guest.agent.files import entries
from sandmesh_guest.agent.linux import checked, libc

_PR_SET_SECUREBITS = 28
# A change of user leaves the capabilities as they are.
_SECBIT_NO_SETUID_FIXUP = 4
# As in Linux.
_MAX_LINKS = 40
_OTHERS_WRITE = stat.S_IWGRP | stat.S_IWOTH


class Credentials:
    """Makes this process `account`, for good. With `keeps_root`, its saved uid stays 0."""

    def __init__(self, account: Account, *, privileged: bool, keeps_root: bool) -> None:
        self._privileged = privileged
        self._uids = (account.uid, account.uid, 0 if keeps_root else account.uid)
        if privileged:
            _set_secure_bits(_SECBIT_NO_SETUID_FIXUP)
        os.setgroups(account.groups)
        os.setresgid(account.gid, account.gid, account.gid)
        os.setresuid(*self._uids)

    @contextmanager
    def pinned(
        self, path: str, *, parents: bool = False, follow: bool = True
    ) -> Iterator[str | None]:
        """Yields a relative path to the file, whose directory can no longer be swapped for a link.

        The caller must not follow a link at its end. It yields None if the call is not privileged,
        or is no longer, since an untrusted link is on the way.
        """
        if self._privileged:
            try:
                if name := _approach(path, parents, follow):
                    yield f"./{name}"
                    return
            except OSError as error:
                raise entries.error(error.errno or errno.EIO, path) from None
            self.drop_privileges()
        yield None

    @contextmanager
    def anchored(self, path: str, *, parents: bool = False) -> Iterator[str]:
        """Yields the path by which to make, move or remove an entry. Errors still name `path`.

        It is `pinned` by a descriptor, so that a move can have two at once.
        """
        anchor = path
        with ExitStack() as undo:
            with self.pinned(path, parents=parents, follow=False) as pinned:
                if pinned:
                    undo.callback(os.close, folder := os.open(".", os.O_PATH))
                    anchor = f"/proc/self/fd/{folder}/{os.path.basename(pinned)}"
            try:
                yield anchor
            except OSError as error:
                for field in ("filename", "filename2"):
                    if f"{(name := getattr(error, field))}/".startswith(f"{anchor}/"):
                        setattr(error, field, path + name.removeprefix(anchor))
                raise

    def drop_privileges(self) -> None:
        if not self._privileged:
            return
        # Capabilities go with a change from root to another user.
        os.setresuid(0, 0, 0)
        _set_secure_bits(0)
        os.setresuid(*self._uids)
        self._privileged = False


def _set_secure_bits(bits: int) -> None:
    checked(libc.prctl(_PR_SET_SECUREBITS, *map(ctypes.c_ulong, (bits, 0, 0, 0))))


def _approach(path: str, parents: bool, follow: bool) -> str | None:
    """Walks into a file's directory and returns its name there, or None at an untrusted link."""
    pending, links = _enter(path), 0
    root = os.stat("/")
    # Whether only root can have arranged the directories so far.
    guarded = True
    while pending:
        name = pending.pop()
        exists = os.path.lexists(name)
        if not pending and not (exists and follow):
            return name
        if parents and not exists:
            with suppress(FileExistsError):
                os.mkdir(name)
        # Held, so that what is checked is what is entered or read.
        held = os.open(name, os.O_PATH | os.O_NOFOLLOW)
        try:
            status = os.fstat(held)
            if stat.S_ISLNK(status.st_mode):
                # Its owner says nothing, since a user can rename root's link.
                if not guarded or os.stat(".").st_mode & _OTHERS_WRITE:
                    return None
                if (links := links + 1) > _MAX_LINKS:
                    raise entries.error(errno.ELOOP, path)
                pending += _enter(os.readlink("", dir_fd=held))
            elif pending:
                os.fchdir(held)
                guarded = guarded and _is_guarded(status, root)
            else:
                return name
        finally:
            os.close(held)
    return "."


def _is_guarded(directory: os.stat_result, root: os.stat_result) -> bool:
    """Whether only root can rename root's directories in it. A user's FUSE mount could lie."""
    closed = directory.st_mode & stat.S_ISVTX or not directory.st_mode & _OTHERS_WRITE
    return bool(closed) and directory.st_uid == 0 and directory.st_dev == root.st_dev


def _enter(path: str) -> list[str]:
    """Goes to where a path starts, and returns its names, last first."""
    if os.path.isabs(path):
        os.chdir("/")
    return [name for name in reversed(path.split("/")) if name]
