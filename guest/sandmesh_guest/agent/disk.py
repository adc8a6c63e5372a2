"""Flushes the writable disk, and discards its free blocks so that the host gets them back.

It trims in batches. With ext4's `discard` option, each deleted file would be a request of its own,
and a hole of as little as 4 KiB in the host's file, which makes that file slow to clone.
"""

import _thread
import fcntl
import os
import select
import struct
from collections.abc import Callable
from contextlib import suppress

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.descriptors import WRITABLE_FOLDER

_FIFREEZE = 0xC0045877
_FITHAW = 0xC0045878
_FITRIM = 0xC0185879
_EXT4_CHECKPOINT = 0x4004662B
_WHOLE_DISK = struct.pack("QQQ", 0, (1 << 64) - 1, limits.MIN_DISCARD_BYTES)
_COMPLETED_WRITES = 4


class Disk:
    """Does its work on threads, since the worker takes a long silence for a lost agent."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        device = os.fstat(WRITABLE_FOLDER).st_dev
        path = f"/sys/dev/block/{os.major(device)}:{os.minor(device)}/stat"
        self._statistics = os.open(path, os.O_RDONLY)
        # The count of writes at each of the last two checks.
        self._writes = (b"", b"")
        self._trimming = _thread.allocate_lock()
        # Locked for as long as the last freeze is wanted.
        self._freeze = _thread.allocate_lock()
        loop.every(limits.TRIM_SECONDS, self._trim_if_written)

    def flush(self, then: Callable[[], None], *, freeze: bool = False) -> None:
        """Calls `then` once all that was written is on the disk, and what was deleted is not.

        With `freeze`, later writes wait until `thaw`, so none is left in memory that is dropped.
        """
        reading, writing = os.pipe()
        wanted = _thread.allocate_lock()
        if freeze:
            self.thaw()
            wanted.acquire()
            self._freeze = wanted

        def flush() -> None:
            # First, since a block is free only when the journal has committed its deletion.
            os.sync()
            # Or whoever mounts a clone replays the whole journal, though all of it is in place.
            with suppress(OSError):
                fcntl.ioctl(WRITABLE_FOLDER, _EXT4_CHECKPOINT, bytearray(4))
            self._trim()
            frozen = wanted.locked() and _try_ioctl(_FIFREEZE)
            os.close(writing)
            if frozen:
                # Not for ever: the worker may have failed, or the loop be waiting to write.
                wanted.acquire(timeout=limits.FREEZE_SECONDS)
                _try_ioctl(_FITHAW)

        def done() -> None:
            self._loop.close(reading)
            then()

        self._loop.watch(reading, select.EPOLLIN, done)
        _thread.start_new_thread(flush, ())

    def thaw(self) -> None:
        """Ends the last freeze, also one that has yet to begin."""
        if self._freeze.locked():
            self._freeze.release()

    def _trim_if_written(self) -> None:
        if self._trimming.locked():
            return
        writes = os.pread(self._statistics, 4096, 0).split()[_COMPLETED_WRITES]
        # Not the last check, which may have come between a commit's write and its freeing.
        before_last, self._writes = self._writes[0], (self._writes[1], writes)
        if writes != before_last:
            _thread.start_new_thread(self._trim, ())

    def _trim(self) -> None:
        """Is quick if little was deleted: ext4 skips each group that has freed nothing since."""
        # A VMM may have no discard. Unlike bytes, a `bytearray` lets other threads run meanwhile.
        with self._trimming, suppress(OSError):
            fcntl.ioctl(WRITABLE_FOLDER, _FITRIM, bytearray(_WHOLE_DISK))


def _try_ioctl(request: int) -> bool:
    """A freeze fails if the guest's own programs have frozen the disk, which is as good."""
    try:
        fcntl.ioctl(WRITABLE_FOLDER, request, 0)
    except OSError:
        return False
    return True
