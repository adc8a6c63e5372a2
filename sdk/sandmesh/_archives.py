"""Packs a local directory as a tar stream, and safely unpacks a guest's tar stream.

The guest writes the stream, so nothing in it is trusted. `tarfile` only decodes single headers: its
extraction has no filters before Python 3.11.4, and it would read a header of any size.
"""

import contextlib
import os
import stat
import tarfile
import threading
from collections.abc import Callable, Generator, Iterable, Iterator
from functools import partial
from pathlib import Path

from sandmesh import _limits
from sandmesh._exclusions import Exclusions, Patterns
from sandmesh._file_records import Transfer
from sandmesh._local_files import AtomicFile, read_pieces, temporary_path
from sandmesh.errors import InvalidArgumentError, SandmeshError

_BLOCK = tarfile.BLOCKSIZE
# On Windows these also separate directories, name drives and open a file's other streams.
_NOT_IN_A_NAME = "\0\\:" if os.name == "nt" else "\0"


def unsafe_content(problem: str) -> SandmeshError:
    """Returns the error for content from a guest that is refused."""
    return SandmeshError(f"refused what the sandbox sent: {problem}", reason="UNSAFE_CONTENT")


def is_plain_name(name: str) -> bool:
    """Whether `name` is one ordinary path component on this system."""
    if os.name == "nt" and name != name.rstrip(". "):
        return False
    return name not in ("", ".", "..") and not any(each in name for each in "/" + _NOT_IN_A_NAME)


def walk(root: Path, exclusions: Exclusions) -> Iterator[tuple[Path, str, os.stat_result]]:
    """Yields the path, archive name and status of everything in a directory, parents first."""
    pending = [(root, ".", root.stat())]
    while pending:
        path, name, status = pending.pop()
        # Patterns are UTF-8, whatever the locale makes of a file's name.
        names = _names(os.fsencode(name).decode(errors="surrogateescape"))
        if exclusions.depth(names, stat.S_ISDIR(status.st_mode)):
            continue
        yield path, name, status
        if stat.S_ISDIR(status.st_mode):
            for child in sorted(os.listdir(path), reverse=True):
                with contextlib.suppress(FileNotFoundError):
                    pending.append((path / child, f"{name}/{child}", (path / child).lstat()))


def is_special(status: os.stat_result) -> bool:
    """Whether it is a FIFO, socket or device: not a file, directory or link."""
    return stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)


def measure(root: Path, exclusions: Exclusions) -> Transfer:
    """Returns the size of a directory's files, and the special files that `pack` will skip."""
    size, skipped = 0, []
    for _, name, status in walk(root, exclusions):
        if stat.S_ISREG(status.st_mode):
            size += status.st_size
        elif is_special(status):
            skipped.append(name.removeprefix("./"))
    return Transfer(size, tuple(skipped))


def pack(
    members: Iterable[tuple[Path, str, os.stat_result]], count: Callable[[int], None]
) -> Iterator[bytes]:
    """Yields a tar stream of `members`, without special files.

    `count` is called with the size of each piece of file content.
    """
    buffer = bytearray()
    first_names: dict[tuple[int, int], str] = {}
    for path, name, status in members:
        if is_special(status):
            continue
        member, inode = tarfile.TarInfo(name), (status.st_dev, status.st_ino)
        member.mode, member.mtime = stat.S_IMODE(status.st_mode), int(status.st_mtime)
        if stat.S_ISDIR(status.st_mode):
            member.type = tarfile.DIRTYPE
        elif stat.S_ISLNK(status.st_mode):
            member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
        elif status.st_nlink > 1 and first_names.setdefault(inode, name) != name:
            member.type, member.linkname = tarfile.LNKTYPE, first_names[inode]
            count(status.st_size)
        else:
            member.size = status.st_size
        buffer += member.tobuf(tarfile.PAX_FORMAT, "utf-8")
        # Loop once even with no content, so that a long run of headers is flushed too.
        for piece in read_pieces(path, member.size) if member.size else [b""]:
            buffer += piece
            count(len(piece))
            if len(buffer) >= _limits.FILE_CHUNK_BYTES:
                yield bytes(buffer)
                buffer.clear()
        buffer += bytes(-member.size % _BLOCK)
    yield bytes(buffer + bytes(2 * _BLOCK))


class AskAgain(Exception):
    """Raised by `Unpacker.feed` when it needs a new stream, which starts after `last_name`."""


class Unpacker:
    """Extracts a tar stream that arrives in pieces.

    It follows no link, so it writes only under `root`.
    """

    def __init__(self, root: Path, max_bytes: int | None, exclude: Patterns = ()) -> None:
        # The last complete member, after which an interrupted stream resumes.
        self.last_name: str | None = None
        self.size = 0
        self.skipped: list[str] = []
        self._root = root
        self._max_bytes = max_bytes
        self._exclusions = Exclusions(exclude)
        self._discarded_bytes = 0
        self._made_root = False
        self._directories: dict[Path, tuple[int, float]] = {}
        self._complete_size = self._members = self._name_bytes = 0
        self._buffer = bytearray()
        self._parser = self._parse()
        self._ended = False
        # An asyncio caller that is cancelled closes this while a thread is still feeding it.
        self._lock = threading.Lock()

    def restart(self) -> None:
        """Drops a partly received member, and expects a new stream."""
        self.close()
        self._buffer.clear()
        self._parser, self._ended, self.size = self._parse(), False, self._complete_size

    def feed(self, data: bytes) -> None:
        """Extracts as much as the next bytes of the stream allow."""
        if self._ended:
            raise unsafe_content("the archive goes on after its end")
        self._buffer += data
        try:
            with self._lock:
                next(self._parser, None)
        except (tarfile.HeaderError, ValueError, OverflowError) as error:
            raise unsafe_content(f"the archive is damaged ({error})") from None

    def finish(self) -> None:
        """Checks that the archive was complete, and sets the directories' modes and times."""
        if not self._ended:
            raise unsafe_content("the archive has no end")
        # Last and deepest first: filling a directory needs permission, and changes its time.
        for path, (mode, time) in sorted(self._directories.items(), reverse=True):
            with contextlib.suppress(PermissionError):
                path.chmod(mode)
                os.utime(path, (time, time))

    def close(self) -> None:
        with self._lock:
            self._parser.close()

    def _parse(self) -> Generator[None, None, None]:
        """Extracts each member, and yields whenever it needs more bytes."""
        extended: dict[str, str] | None = None
        while any(block := (yield from self._take(_BLOCK))):
            member = tarfile.TarInfo.frombuf(block, "utf-8", "surrogateescape")
            if member.type == tarfile.XHDTYPE:
                if extended is not None or not 0 <= member.size <= _limits.MAX_TAR_HEADER_BYTES:
                    raise unsafe_content("a member's header is too large")
                padded = yield from self._take(member.size + -member.size % _BLOCK)
                extended = _parse_extended_header(padded[: member.size])
                continue
            _apply_extended_header(member, extended or {})
            extended = None
            names = _names(member.name)
            if depth := self._exclusions.depth(names, member.isdir()):
                yield from self._discard(member, "/".join(names[:depth]))
                continue
            if member.islnk() and self._exclusions.depth(_names(member.linkname), False):
                # Its content was discarded. A new stream has not sent that, so it sends a file.
                self._count_unwritten()
                raise AskAgain
            yield from self._add(member)
            self.last_name, self._complete_size = member.name, self.size
            self._members += 1
        yield from self._take(_BLOCK)
        self._ended = True

    def _take(self, count: int) -> Generator[None, None, bytes]:
        while len(self._buffer) < count:
            yield
        data = bytes(memoryview(self._buffer)[:count])
        del self._buffer[:count]
        return data

    def _discard(self, member: tarfile.TarInfo, excluded: str) -> Generator[None, None, None]:
        """Drops a member that is `excluded` or is inside it."""
        if member.size < 0:
            raise unsafe_content(f"{member.name!r} has a size that it cannot have")
        # The name that sorts next, so that a new stream starts after all that is inside.
        if self.last_name != (following := f"{excluded}\0"):
            self.last_name, self._discarded_bytes = following, 0
            self._count_unwritten()
        padded = member.size + -member.size % _BLOCK
        self._discarded_bytes += _BLOCK + padded
        if self._discarded_bytes > _limits.MAX_DISCARDED_BYTES:
            self._count_unwritten()
            raise AskAgain
        yield from self._take(padded)

    def _count_unwritten(self) -> None:
        """Counts a member that is not written, so that `max_bytes` still ends an endless stream."""
        self._members += 1
        self._check_limits(tarfile.TarInfo())

    def _add(self, member: tarfile.TarInfo) -> Generator[None, None, None]:
        if not self._root.is_dir():
            self._root.mkdir()
            self._made_root = True
        path = self._safe_path(member.name)
        # Never set-user-ID: here that would be the caller's id, on the guest's program.
        mode = member.mode & 0o777
        is_file = member.type in (tarfile.REGTYPE, tarfile.AREGTYPE)
        if member.size < 0 or (member.size and not is_file):
            raise unsafe_content(f"{member.name!r} has a size that it cannot have")
        self._check_limits(member)
        if member.isdir():
            self._add_directory(path, mode, member.mtime)
        elif path == self._root:
            raise unsafe_content("the archive would replace its own directory")
        elif member.issym():
            make_link(path, partial(os.symlink, member.linkname))
        elif member.islnk():
            source = self._safe_path(member.linkname)
            if not stat.S_ISREG(source.lstat().st_mode):
                raise unsafe_content(
                    f"{member.name!r} is a hard link to what is not a regular file"
                )
            make_link(path, partial(os.link, source))
        elif is_file:
            with AtomicFile(path) as temporary:
                left = member.size
                while left:
                    piece = yield from self._take(min(left, len(self._buffer) or 1))
                    temporary.write(piece)
                    left -= len(piece)
                    self.size += len(piece)
                yield from self._take(-member.size % _BLOCK)
                temporary.commit(mode, member.mtime)
        elif member.isdev():
            self.skipped.append(member.name.removeprefix("./"))
        else:
            raise unsafe_content(f"{member.name!r} is of no known type")

    def _check_limits(self, member: tarfile.TarInfo) -> None:
        if (max_bytes := self._max_bytes) is not None and (
            self.size + member.size > max_bytes
            or self._members >= _limits.UNCOUNTED_MEMBERS + max_bytes // _BLOCK
        ):
            raise too_large(max_bytes)
        if member.isdir() or member.isdev():
            self._name_bytes += len(member.name.encode(errors="surrogateescape"))
        if (
            len(self._directories) + len(self.skipped) > _limits.MAX_LISTED_FILES
            or self._name_bytes > _limits.MAX_REMEMBERED_NAME_BYTES
        ):
            raise unsafe_content("the archive has too many directories and special files")

    def _add_directory(self, path: Path, mode: int, time: float) -> None:
        if path == self._root:
            if not self._made_root:
                return
        elif path.is_symlink():
            # The link itself goes, and what it points to is untouched.
            path.unlink()
        path.mkdir(mode | 0o700, exist_ok=True)
        with contextlib.suppress(PermissionError):
            path.chmod(mode | 0o700)
        self._directories[path] = (mode, time)

    def _safe_path(self, name: str) -> Path:
        """Returns a member's local path, and refuses a name that could lead out of the root."""
        parts = _names(name)
        if not all(map(is_plain_name, parts)):
            raise unsafe_content(f"the name {name[:200]!r} leads out of the directory")
        path = self._root
        for part in parts[:-1]:
            path /= part
            # Asked of the filesystem each time, since it may not tell `a` from `A`.
            if path.is_symlink():
                raise unsafe_content(f"the name {name[:200]!r} leads through a link")
            if not path.is_dir():
                raise unsafe_content(f"{name[:200]!r} comes before its directory")
        return path.joinpath(*parts[-1:])


def _names(name: str) -> list[str]:
    """Splits a member's name into the names of its directories, and its own."""
    return [part for part in name.rstrip("/").split("/") if part != "."]


def too_large(max_bytes: int) -> SandmeshError:
    """Returns the error for content that exceeds `max_bytes`."""
    return InvalidArgumentError(
        f"the content is larger than max_bytes, {max_bytes}",
        reason="LIMIT_EXCEEDED",
        field="max_bytes",
    )


def make_link(path: Path, make: Callable[[Path], None]) -> None:
    """Creates a link with `make`, atomically replacing anything at `path` but a directory."""
    make(temporary := temporary_path(path))
    try:
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def _parse_extended_header(data: bytes) -> dict[str, str]:
    """Parses PAX records, each `length key=value` and a newline."""
    fields = {}
    while data:
        digits, _, _ = data[:20].partition(b" ")
        if not len(digits) + 2 < (length := int(digits)) <= len(data):
            raise ValueError("a bad extended header")
        record = data[len(digits) + 1 : length - 1].decode(errors="surrogateescape")
        key, _, fields[key] = record.partition("=")
        data = data[length:]
    return fields


def _apply_extended_header(member: tarfile.TarInfo, fields: dict[str, str]) -> None:
    member.name = fields.get("path", member.name)
    member.linkname = fields.get("linkpath", member.linkname)
    member.size = int(fields.get("size", member.size))
    member.mtime = min(max(int(float(fields.get("mtime", member.mtime))), 0), 1 << 33)
