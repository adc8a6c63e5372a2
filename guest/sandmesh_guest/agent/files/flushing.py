"""Flushes a change to the disk before it is answered, so that it outlives the VM and the host."""

import errno
import os
from collections.abc import Callable

from sandmesh_guest.agent.linux import checked, libc


def flush_descriptor(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Its filesystem has nothing to flush.
        if error.errno != errno.EINVAL:
            raise


def flush_file(path: str) -> None:
    _on_open(path, flush_descriptor)


def flush_entry(path: str) -> None:
    """Flushes a name that was added or removed. The journal takes new parents along."""
    folder = os.path.dirname(path)
    while not os.path.isdir(folder):
        folder = os.path.dirname(folder)
    _on_open(folder, flush_descriptor)


def flush_filesystem(path: str) -> None:
    """Flushes all of the filesystem that holds `path`, which costs less than many files singly."""
    _on_open(path, _syncfs)


def _syncfs(descriptor: int) -> None:
    checked(libc.syncfs(descriptor))


def _on_open(path: str, flush: Callable[[int], None]) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    except (PermissionError, FileNotFoundError):
        # A user may change what they cannot read, and a command may have moved it since.
        os.sync()
        return
    try:
        flush(descriptor)
    finally:
        os.close(descriptor)
