"""Describes, lists, makes, moves and removes files and directories."""

import ctypes
import errno
import heapq
import os
import shutil
import stat
from contextlib import suppress
from functools import cache

from sandmesh_guest.agent import accounts
from sandmesh_guest.agent.files import attributes, flushing
from sandmesh_guest.agent.linux import libc
from sandmesh_guest.system_files import read_file
from sandmesh_guest.v1.file_operations_pb2 import FileOperation, FileReply

# A file's name until it takes another's place.
DRAFT_PREFIX = ".sandmesh-draft-"
_AT_FDCWD = -100
_RENAME_NOREPLACE = 1


def error(code: int, path: str) -> OSError:
    return OSError(code, os.strerror(code), path)


def draft_name(path: str) -> str:
    return os.path.join(os.path.dirname(path), DRAFT_PREFIX + os.urandom(8).hex())


def etag(status: os.stat_result) -> str:
    return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"


@cache
def _names() -> tuple[dict[int, str], dict[int, str]]:
    return accounts.names(read_file("/etc/passwd"), read_file("/etc/group"))


def describe(path: str, status: os.stat_result | None = None) -> FileReply.Entry:
    """Returns a path's metadata. Without `status`, a symbolic link is not followed."""
    status = status or os.lstat(path)
    users, groups = _names()
    is_link = stat.S_ISLNK(status.st_mode)
    seconds, nanos = divmod(status.st_mtime_ns, 10**9)
    return FileReply.Entry(
        path=os.fsencode(os.path.normpath(path)),
        mode=status.st_mode,
        size=status.st_size,
        modify_seconds=seconds,
        modify_nanos=nanos,
        uid=status.st_uid,
        gid=status.st_gid,
        owner=users.get(status.st_uid, ""),
        group=groups.get(status.st_gid, ""),
        link_target=os.fsencode(os.readlink(path)) if is_link else b"",
        etag=etag(status),
        attributes=None if is_link else attributes.read(path),
    )


def look_up(path: str, *, follow: bool) -> FileReply.Entry:
    status = os.lstat(path)
    if not (follow and stat.S_ISLNK(status.st_mode)):
        return describe(path, status)
    entry = describe(path, os.stat(path))
    entry.real_path = os.fsencode(os.path.realpath(path))
    return entry


def list_directory(path: str, request: FileOperation.List) -> FileReply.Listing:
    after = request.after
    with os.scandir(os.fsencode(path)) as found:
        # However large the directory, only a page of it is held.
        names = heapq.nsmallest(request.limit + 1, (e.name for e in found if e.name > after))
    listing = FileReply.Listing(path=os.fsencode(os.path.normpath(path)))
    for name in names[: request.limit]:
        with suppress(FileNotFoundError):
            entry = describe(os.path.join(path, os.fsdecode(name)))
            entry.path = name
            listing.entries.append(entry)
    if len(names) > request.limit:
        listing.after = names[-2]
    return listing


def make_parents(path: str) -> None:
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    except FileExistsError as taken:
        raise error(errno.ENOTDIR, taken.filename) from None


def make_directory(path: str, request: FileOperation.MakeDirectory) -> None:
    if request.parents:
        if os.path.isdir(path):
            return
        make_parents(path)
    try:
        os.mkdir(path, request.mode if request.HasField("mode") else 0o777)
    except FileExistsError:
        if request.parents and os.path.isdir(path):
            return
        raise
    if request.HasField("mode"):
        # A command may have swapped it for a link.
        made = os.open(path, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            os.chmod(f"/proc/self/fd/{made}", request.mode)
        finally:
            os.close(made)


def rename(path: str, destination: str, request: FileOperation.Move) -> bool:
    """Moves an entry within its filesystem. It returns False if the destination is on another."""
    status = os.lstat(path)
    if request.parents:
        make_parents(destination)
    if stat.S_ISREG(status.st_mode):
        # A command may have just written it, and a crash must not leave its new name empty.
        flushing.flush_file(path)
    flags = 0 if request.overwrite else _RENAME_NOREPLACE
    if not libc.renameat2(_AT_FDCWD, os.fsencode(path), _AT_FDCWD, os.fsencode(destination), flags):
        return True
    match code := ctypes.get_errno():
        case errno.EINVAL:
            raise OSError(code, "a directory cannot be moved into itself", path)
        case errno.EXDEV:
            return False
        case _:
            raise OSError(code, os.strerror(code), path, None, destination)


def move_by_copying(path: str, destination: str, request: FileOperation.Move) -> None:
    """Moves an entry between two filesystems, as `mv` does it."""
    status = os.lstat(path)
    if os.path.lexists(destination):
        if not request.overwrite:
            raise error(errno.EEXIST, destination)
        # One file under two mounts. As for a rename, there is nothing to do.
        if os.path.samestat(status, os.lstat(destination)):
            return
        if not stat.S_ISDIR(status.st_mode):
            _copy_over(path, destination)
            os.unlink(path)
            return
        os.rmdir(destination)
    shutil.move(path, destination, copy_function=_copy)
    flushing.flush_filesystem(os.path.dirname(destination))


def _copy_over(source: str, destination: str) -> None:
    """The old file stays until its replacement is whole."""
    draft = draft_name(destination)
    try:
        if os.path.islink(source):
            os.symlink(os.readlink(source), draft)
        else:
            _copy(source, draft)
            flushing.flush_file(draft)
        os.rename(draft, destination)
    except OSError as failure:
        with suppress(OSError):
            os.unlink(draft)
        raise OSError(failure.errno, failure.strerror, source, None, destination) from None


def _copy(source: str, destination: str) -> None:
    if not stat.S_ISREG(os.lstat(source).st_mode):
        raise OSError(errno.EXDEV, "a special file cannot move to another filesystem", source)
    try:
        shutil.copy2(source, destination)
    except OSError:
        with suppress(OSError):
            os.unlink(destination)
        raise


def remove(path: str, request: FileOperation.Remove) -> None:
    if os.path.basename(path) in ("", ".", ".."):
        raise OSError(errno.EINVAL, "name the directory itself, and not `/`, `.` or `..`", path)
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        os.unlink(path)
    elif request.recursive:
        shutil.rmtree(path)
    else:
        os.rmdir(path)
