"""Packs a directory into a tar stream, and unpacks one."""

import errno
import os
import stat
import tarfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import IO, Any, Self, cast

from sandmesh_guest import records
from sandmesh_guest.agent.files import content, entries, flushing
from sandmesh_guest.agent.files.peer import Failed, Peer
from sandmesh_guest.records import Problem
from sandmesh_guest.v1.file_operations_pb2 import FileOperation, FileReply

_TYPES = {
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}
# `tarfile` inflates a whole buffer at once, to up to a thousand times its size.
_BUFFER_BYTES = 32 << 10


def pack(peer: Peer, root: str, request: FileOperation.Pack) -> None:
    """Sends a directory as a tar stream, in sorted order so that it can resume after a name."""
    status = os.stat(root)
    names = _sorted_names(root)
    peer.reply(FileReply(reading=FileReply.Reading(entry=entries.describe(root, status))))
    after = [part for part in request.after.split(b"/") if part not in (b"", b".")]
    if not request.HasField("after"):
        peer.send(_header(".", status, tarfile.DIRTYPE))
    first_names: dict[tuple[int, int], str] = {}
    # A stack, since a tree can be deeper than Python's.
    stack: list[tuple[list[bytes], Iterator[bytes]]] = [([], names)]
    while stack:
        above, names = stack[-1]
        if (last := next(names, None)) is None:
            stack.pop()
            continue
        parts = [*above, last]
        if parts < after[: len(parts)]:
            continue
        name = os.fsdecode(b"/".join(parts))
        path = os.path.join(root, name)
        with suppress(FileNotFoundError):
            status = os.lstat(path)
            if parts > after:
                _send_member(peer, path, f"./{name}", status, first_names)
            if stat.S_ISDIR(status.st_mode):
                stack.append((parts, _sorted_names(path)))
    peer.send_zeros(2 * tarfile.BLOCKSIZE)


def _sorted_names(path: str) -> Iterator[bytes]:
    return iter(sorted(map(os.fsencode, os.listdir(path))))


def _send_member(
    peer: Peer,
    path: str,
    name: str,
    status: os.stat_result,
    first_names: dict[tuple[int, int], str],
) -> None:
    inode = (status.st_dev, status.st_ino)
    if kind := _TYPES.get(stat.S_IFMT(status.st_mode)):
        target = os.readlink(path) if kind == tarfile.SYMTYPE else ""
        peer.send(_header(name, status, kind, target))
    elif inode in first_names:
        peer.send(_header(name, status, tarfile.LNKTYPE, first_names[inode]))
    elif stat.S_ISREG(status.st_mode):
        with content.opened(path) as (descriptor, status):
            peer.send(_header(name, status, tarfile.REGTYPE))
            content.send_range(peer, path, descriptor, 0, status.st_size)
        peer.send_zeros(-status.st_size % tarfile.BLOCKSIZE)
        if status.st_nlink > 1:
            first_names[inode] = name


def _header(name: str, status: os.stat_result, kind: bytes, target: str = "") -> bytes:
    member = tarfile.TarInfo(name)
    member.type, member.linkname = kind, target
    member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
    member.uid, member.gid = status.st_uid, status.st_gid
    member.devmajor, member.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
    member.size = status.st_size if kind == tarfile.REGTYPE else 0
    return member.tobuf(tarfile.PAX_FORMAT, "utf-8")


class _Upload:
    """The worker's records, as the file that `tarfile` reads."""

    def __init__(self, pieces: Iterator[bytes | int]) -> None:
        self._pieces = pieces
        self._buffer = bytearray()
        self._zeros = 0

    def read(self, count: int) -> bytes:
        while len(self._buffer) < count:
            if self._zeros:
                taken = min(self._zeros, count)
                self._buffer += bytes(taken)
                self._zeros -= taken
            elif (piece := next(self._pieces, None)) is None:
                break
            elif isinstance(piece, int):
                self._zeros = piece
            else:
                self._buffer += piece
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data


class _StrictMember(tarfile.TarInfo):
    """Raises on a damaged or missing header, which `tarfile` would take for the archive's end."""

    @classmethod
    def fromtarfile(cls, archive: tarfile.TarFile) -> Self:
        try:
            return super().fromtarfile(archive)
        except tarfile.HeaderError as error:
            if type(error).__name__ == "EOFHeaderError":
                raise
            raise tarfile.ReadError(str(error)) from None


def unpack(peer: Peer, path: str, request: FileOperation.Unpack) -> int:
    """Extracts the worker's tar stream into `path`. Returns how many special files it skipped."""
    if request.parents:
        entries.make_parents(path)
    if is_new := not os.path.isdir(path):
        if os.path.lexists(path):
            raise entries.error(errno.ENOTDIR, path)
        os.mkdir(path)
    tree, pieces = _Tree(os.path.realpath(path), is_new), peer.receive()
    try:
        source = cast(IO[bytes], _Upload(pieces))
        with tarfile.open(
            None, "r|*", source, _BUFFER_BYTES, tarinfo=_StrictMember, encoding="utf-8"
        ) as archive:
            while member := archive.next():
                tree.add(member, archive)
                cast(Any, archive).members.clear()
    except (tarfile.TarError, zlib.error, ValueError, OverflowError) as error:
        raise Failed(Problem.BAD_ARCHIVE, f"the body is not a whole tar archive: {error}") from None
    for _ in pieces:
        pass
    tree.finish()
    return tree.skipped


class _Tree:
    """The directory that an archive is extracted into. It refuses members that lead outside."""

    def __init__(self, root: str, is_new: bool) -> None:
        self.skipped = 0
        self._root = root
        self._is_new = is_new
        # The last directory that was found to be inside the root.
        self._checked = root
        self._directories: list[tuple[str, int, float]] = []
        # A directory on each filesystem that was written to.
        self._filesystems = {os.stat(root).st_dev: root}

    def add(self, member: tarfile.TarInfo, archive: tarfile.TarFile) -> None:
        path = self._place(member.name)
        if member.isdir():
            self._add_directory(path, member)
        elif member.issym():
            _replace(path, partial(os.symlink, member.linkname))
            self._checked = self._root
        elif member.islnk():
            _replace(path, partial(os.link, self._place(member.linkname), follow_symlinks=False))
            self._checked = self._root
        elif member.isreg() and (source := archive.extractfile(member)):
            with content.Draft(path) as draft:
                draft.fill(_pieces_of(source, member.size))
                os.fchmod(draft.descriptor, member.mode & 0o7777)
                os.utime(draft.descriptor, (member.mtime, member.mtime))
                draft.publish()
        else:
            self.skipped += 1

    def finish(self) -> None:
        """Sets directories' modes and times, and flushes the whole tree at once.

        This comes last, since filling a directory needs write permission and changes its time.
        """
        for path, mode, time in reversed(self._directories):
            with suppress(PermissionError):
                os.chmod(path, mode)
                os.utime(path, (time, time))
        for path in self._filesystems.values():
            flushing.flush_filesystem(path)

    def _add_directory(self, path: str, member: tarfile.TarInfo) -> None:
        mode = member.mode & 0o7777
        if path == self._root and not self._is_new:
            return
        if os.path.islink(path):
            # Such as `/lib`, which must stay a link.
            self._require_inside(path, member.name)
            return
        try:
            os.mkdir(path, mode | 0o700)
        except FileExistsError:
            if not os.path.isdir(path):
                raise entries.error(errno.ENOTDIR, path) from None
            with suppress(PermissionError):
                os.chmod(path, mode | 0o700)
        self._directories.append((path, mode, member.mtime))

    def _place(self, name: str) -> str:
        """Where a member goes. As with `tar`, a leading slash means nothing."""
        parts = [part for part in name.split("/") if part not in ("", ".")]
        if ".." in parts:
            raise _escape(name)
        path = os.path.join(self._root, *parts)
        if parts and (parent := os.path.dirname(path)) != self._checked:
            self._require_inside(parent, name)
            entries.make_parents(path)
            self._checked = parent
            self._filesystems.setdefault(os.stat(parent).st_dev, parent)
        return path

    def _require_inside(self, path: str, name: str) -> None:
        if os.path.commonpath([self._root, os.path.realpath(path)]) != self._root:
            raise _escape(name)


def _escape(name: str) -> Failed:
    return Failed(Problem.BAD_ARCHIVE, f"the archive's {name!r} leads out of the directory")


def _pieces_of(source: IO[bytes], size: int) -> Iterator[bytes | int]:
    while size > 0:
        data = source.read(min(size, records.MAX_DATA_BYTES))
        size -= len(data)
        yield len(data) if records.is_zeros(data) else data


def _replace(path: str, make: Callable[[str], None]) -> None:
    try:
        make(path)
    except FileExistsError:
        make(draft := entries.draft_name(path))
        try:
            os.rename(draft, path)
        finally:
            # Also after success: renaming one name of a file to another does nothing.
            with suppress(FileNotFoundError):
                os.unlink(draft)
