"""Reads one name in a folder, and says how two of them differ. It follows no link."""

import errno
import os
import stat
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

from sandmesh_guest.changes.blocks import Span

_READ_BYTES = 256 << 10
_FLAGS = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK


@dataclass(frozen=True)
class Entry:
    """A name in an open folder, and what `lstat` says of it."""

    folder: int
    name: bytes
    status: os.stat_result

    @classmethod
    def find(cls, folder: int | None, name: bytes) -> Self | None:
        if folder is None:
            return None
        try:
            return cls(folder, name, os.lstat(name, dir_fd=folder))
        except (FileNotFoundError, NotADirectoryError):
            return None

    @property
    def type(self) -> int:
        return stat.S_IFMT(self.status.st_mode)

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Only for a regular file or a folder: opening anything else has effects."""
        descriptor = os.open(self.name, _FLAGS, dir_fd=self.folder)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def content(self) -> bytes:
        """All of a regular file, or a link's target."""
        if self.type == stat.S_IFLNK:
            return os.readlink(self.name, dir_fd=self.folder)
        with self.opened() as descriptor, open(descriptor, "rb", closefd=False) as file:
            return file.read()

    def xattrs(self) -> dict[str, bytes]:
        path = b"/proc/self/fd/%d/%b" % (self.folder, self.name)
        names = os.listxattr(path, follow_symlinks=False)
        return {name: os.getxattr(path, name, follow_symlinks=False) for name in names}


def differences(old: Entry, new: Entry, spans: Sequence[Span] | None = None) -> list[str]:
    """The aspects in which two entries differ. With `spans`, the rest of the content is the same.

    Times and inode numbers are neither a difference nor evidence that there is none.
    """
    was, now = old.status, new.status
    same_type = old.type == new.type
    found = {
        "type": not same_type,
        "content": same_type and not _same_content(old, new, spans),
        "mode": same_type and was.st_mode != now.st_mode,
        "owner": (was.st_uid, was.st_gid) != (now.st_uid, now.st_gid),
        "xattrs": old.xattrs() != new.xattrs(),
    }
    return [aspect for aspect, differs in found.items() if differs]


def _same_content(old: Entry, new: Entry, spans: Sequence[Span] | None) -> bool:
    if new.type == stat.S_IFLNK:
        return old.content() == new.content()
    if new.type != stat.S_IFREG:
        return old.status.st_rdev == new.status.st_rdev
    size = new.status.st_size
    if old.status.st_size != size:
        return False
    with old.opened() as one, new.opened() as other:
        for start, end in [(0, size)] if spans is None else spans:
            end = min(end, size)
            # A hole in both is skipped, so a sparse file costs only its data.
            while (start := min(_next_data(one, start, end), _next_data(other, start, end))) < end:
                length = min(_READ_BYTES, end - start)
                if _read(one, start, length) != _read(other, start, length):
                    return False
                start += length
    return True


def _next_data(descriptor: int, start: int, end: int) -> int:
    try:
        return os.lseek(descriptor, start, os.SEEK_DATA) if start < end else end
    except OSError as error:
        if error.errno != errno.ENXIO:
            raise
        return end


def _read(descriptor: int, start: int, length: int) -> bytes:
    if len(data := os.pread(descriptor, length, start)) != length:
        raise OSError(errno.EIO, os.strerror(errno.EIO))
    return data
