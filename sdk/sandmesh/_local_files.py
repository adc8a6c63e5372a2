"""Reads and writes the caller's own files, for uploads and downloads."""

import contextlib
import os
import stat
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from sandmesh import _limits
from sandmesh.errors import ConflictError, StateError

_ZEROS = bytes(_limits.FILE_CHUNK_BYTES)
# A shorter run of zeros would not free a block.
_SHORTEST_HOLE_BYTES = 4096


def require_regular(path: Path, status: os.stat_result) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise StateError(f"{str(path)!r} is not a regular file", reason="WRONG_FILE_TYPE")


def read_pieces(path: Path, size: int) -> Iterator[bytes]:
    """Yields a file's first `size` bytes. Never blocks on a FIFO that has replaced the file."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags | getattr(os, "O_NONBLOCK", 0))

    with open(path, "rb", buffering=0, opener=opener) as file:
        require_regular(path, os.fstat(file.fileno()))
        while size:
            if not (piece := file.read(min(size, _limits.FILE_CHUNK_BYTES))):
                message = f"{str(path)!r} was cut short while it was being read"
                raise ConflictError(message, reason="ETAG_MISMATCH")
            size -= len(piece)
            yield piece


class RewindableReader:
    """Reads an open file from its starting position again for each attempt of an upload."""

    def __init__(self, file: IO[bytes]) -> None:
        self.can_repeat = getattr(file, "seekable", bool)()
        self._file = file
        self._start = 0
        # A try that was given up may still be reading, on another thread.
        self._lock = threading.Lock()
        if self.can_repeat:
            self._start = file.tell()

    def pieces(self) -> Iterator[bytes]:
        offset = self._start
        while True:
            with self._lock:
                if self.can_repeat:
                    self._file.seek(offset)
                piece = self._file.read(_limits.FILE_CHUNK_BYTES)
            if not piece:
                return
            offset += len(piece)
            yield piece


def temporary_path(path: Path) -> Path:
    """Returns a random name beside `path`, to be renamed to it."""
    return path.with_name(f".sandmesh-draft-{os.urandom(8).hex()}")


class AtomicFile:
    """A temporary file that replaces `path` on `commit`. It never writes through a link."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._temporary = temporary_path(path)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL | getattr(os, "O_BINARY", 0)
        try:
            self._file = os.fdopen(os.open(self._temporary, flags, 0o600), "wb")
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.suppress(OSError):
            self._file.close()
        self._temporary.unlink(missing_ok=True)

    def write(self, data: bytes) -> None:
        """Appends `data`. A long run of zeros becomes a hole."""
        if len(data) >= _SHORTEST_HOLE_BYTES and _ZEROS.startswith(data):
            self._file.seek(len(data), os.SEEK_CUR)
        else:
            self._file.write(data)

    def commit(self, mode: int, time: float) -> None:
        """Sets the file's mode and modification time, and renames it into place."""
        self._file.truncate()
        self._file.close()
        self._temporary.chmod(mode)
        os.utime(self._temporary, (time, time))
        try:
            self._temporary.replace(self._path)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(self._path)) from None
