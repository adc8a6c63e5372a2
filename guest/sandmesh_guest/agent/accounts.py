"""Looks up users and groups in the image's own files, since its C library may be any, or none."""

import os
import time
from functools import lru_cache
from typing import NamedTuple

from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.system_files import read_file
from sandmesh_guest.v1.agent_pb2 import Failure

_MAX_ID = 2**31 - 1
# File times are coarse, so a file that changed this recently can change again and keep its time.
_SETTLED_NANOS = 10**9


class Account(NamedTuple):
    """A user, with the groups, home and shell that its commands get."""

    name: str
    uid: int
    gid: int
    groups: tuple[int, ...]
    home: str
    shell: str


class _CachedFile:
    """A file's content, which is read again only after the file has changed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._version: tuple[int, ...] = ()
        self._content = b""

    def read(self) -> bytes:
        try:
            status = os.stat(self._path)
        except OSError:
            return b""
        version = (status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)
        if version != self._version:
            settled = abs(time.time_ns() - status.st_ctime_ns) > _SETTLED_NANOS
            self._content = read_file(self._path)
            self._version = version if settled and self._content else ()
        return self._content


_PASSWD, _GROUP = _CachedFile("/etc/passwd"), _CachedFile("/etc/group")


def look_up(spec: str) -> Account:
    """Resolves `spec` in the sandbox's files as they are now."""
    return resolve(spec, _PASSWD.read(), _GROUP.read())


@lru_cache(maxsize=4)
def resolve(spec: str, passwd: bytes, group: bytes) -> Account:
    """Reads `user[:group]`, each a name or a number, as Docker does."""
    user, _, group_name = spec.partition(":")
    user = user or "root"
    users = [row for row in _rows(passwd, 7) if _number(row[3]) is not None]
    groups = _rows(group, 4)
    row = _find(users, user)
    if row is None:
        if user == "root":
            row = ["root", "", "0", "0", "", "/root", ""]
        elif _number(user) is not None:
            row = [user, "", user, "0", "", "/", ""]
        else:
            raise Refusal(Failure.KIND_BAD_USER, f"user {user!r} does not exist in the sandbox")
    name, _, uid, primary, _, home, shell = row
    if group_name:
        gid = _number(found[2] if (found := _find(groups, group_name)) else group_name)
        if gid is None:
            message = f"group {group_name!r} does not exist in the sandbox"
            raise Refusal(Failure.KIND_BAD_USER, message)
        others = []
    else:
        gid = int(primary)
        others = [int(row[2]) for row in groups if name in row[3].split(",")]
    return Account(name, int(uid), gid, (gid, *others), home or "/", shell)


def names(passwd: bytes, group: bytes) -> tuple[dict[int, str], dict[int, str]]:
    """Each user's and each group's first name, by number."""
    users, groups = (
        {int(row[2]): row[0] for row in reversed(_rows(content, width))}
        for content, width in ((passwd, 7), (group, 4))
    )
    return users, groups


def _rows(content: bytes, width: int) -> list[list[str]]:
    rows = (line.strip().split(":") for line in content.decode(errors="replace").splitlines())
    return [row for row in rows if len(row) == width and _number(row[2]) is not None]


def _find(rows: list[list[str]], key: str) -> list[str] | None:
    return next((row for column in (0, 2) for row in rows if row[column] == key), None)


def _number(text: str) -> int | None:
    valid = text.isascii() and text.isdecimal() and len(text) <= 10 and int(text) <= _MAX_ID
    return int(text) if valid else None
