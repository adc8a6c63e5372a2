"""Reads and writes small files that commands may have replaced with anything."""

import errno
import os
import stat

_MAX_FILE_BYTES = 4 << 20


def list_folder(path: str) -> list[str]:
    """The paths in a folder, or none if it cannot be read."""
    try:
        return [f"{path}/{name}" for name in os.listdir(path)]
    except OSError:
        return []


def read_file(path: str) -> bytes:
    """A regular file's content, or nothing if there is none to read."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except OSError:
        return b""
    try:
        status = os.fstat(descriptor)
        if not stat.S_ISREG(status.st_mode):
            return b""
        # The kernel's own files have no size.
        return os.read(descriptor, min(status.st_size or 4096, _MAX_FILE_BYTES))
    except OSError:
        # Such as a file in /proc, whose process has just ended.
        return b""
    finally:
        os.close(descriptor)


def write_file(path: str, content: bytes, mode: int = 0o644) -> None:
    """Overwrites in place, which is quick and works on a full disk. Replaces a symbolic link."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags, mode)
    except OSError as error:
        if error.errno == errno.ELOOP:
            os.unlink(path)
        else:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        descriptor = os.open(path, flags, mode)
    try:
        os.write(descriptor, content)
        if os.fstat(descriptor).st_size > len(content):
            os.ftruncate(descriptor, len(content))
    finally:
        os.close(descriptor)
