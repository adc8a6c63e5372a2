"""Idempotency records for file changes, in memory that the agent shares with all its children.

That memory is in every snapshot, so a change whose answer was lost to one is not made twice.
"""

import errno
import mmap
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.files.peer import Failed
from sandmesh_guest.records import Problem

# A key is a hash of the request's id, then a hash of what it asked.
_KEY_BYTES = 32
_ID_BYTES = 16
# Each id has one row, newest key first, so two children seldom write to the same place.
_ROW_BYTES = 8 * _KEY_BYTES
_LOCK_POLL_SECONDS = 0.05


@contextmanager
def key_lock(key: bytes) -> Iterator[None]:
    """Locks an idempotency key against other children. An empty key locks nothing.

    The lock is an abstract socket's name, so it is freed when its holder dies.
    """
    with socket.socket(socket.AF_UNIX) as lock:
        while key:
            try:
                lock.bind(b"\0sandmesh-change-" + key)
                break
            except OSError as error:
                if error.errno != errno.EADDRINUSE:
                    raise
            time.sleep(_LOCK_POLL_SECONDS)
        yield


class CompletedChanges:
    """A fixed-size hash table of the keys of changes that succeeded.

    Looking up a request id that was used for another request raises `Failed`.
    """

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, limits.REMEMBERED_FILE_CHANGES * _KEY_BYTES)

    def __contains__(self, key: bytes) -> bool:
        if len(key) != _KEY_BYTES:
            return False
        row = self._memory[self._row(key)]
        if key[:_ID_BYTES] in row and key not in row:
            raise Failed(Problem.KEY_REUSED, "this request id was used for another request")
        return key in row

    def add(self, key: bytes) -> None:
        if len(key) == _KEY_BYTES:
            row = self._row(key)
            self._memory[row] = key + self._memory[row][:-_KEY_BYTES]

    def _row(self, key: bytes) -> slice:
        start = int.from_bytes(key[:4]) % (len(self._memory) // _ROW_BYTES) * _ROW_BYTES
        return slice(start, start + _ROW_BYTES)
