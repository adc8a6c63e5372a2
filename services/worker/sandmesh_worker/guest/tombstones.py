"""Remembers, for a day, the requests of processes whose records have been evicted.

So a late repeat is refused, and not run again. The entries are in files beside the records, and
travel with them in a snapshot. They take no memory: a lookup reads the one file that its key picks.
"""

import struct
import time
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_worker.guest import limits
from sandmesh_worker.guest.output_log import write_at

# A request's key, and the Unix time after which it is forgotten. The oldest entry is first.
_ENTRY = struct.Struct("<16sI")
_PREFIX = "tombstones."
_FILES = 32


class Tombstones:
    """A set of 16-byte keys, each kept for at least `limits.TOMBSTONE_SECONDS`."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, key: bytes) -> bool:
        return key in _read(self._path(key))

    def add(self, key: bytes) -> None:
        """Stores a key, or raises `OSError` or `ServiceError` and stores nothing."""
        path, now = self._path(key), int(time.time())
        entries = _read(path)
        full = len(entries) >= limits.MAX_TOMBSTONES // _FILES * _ENTRY.size
        # Expired entries go in batches, so that an add is seldom more than an append.
        slack = 0 if full else limits.TOMBSTONE_SLACK_SECONDS
        if entries and _ENTRY.unpack_from(entries)[1] + slack < now:
            kept = (entry for entry in _ENTRY.iter_unpack(entries) if entry[1] >= now)
            entries = b"".join(_ENTRY.pack(*entry) for entry in kept)
            partial = self._folder / "partial"
            partial.write_bytes(entries)
            partial.replace(path)
        elif full:
            raise ServiceError(
                Reason.QUOTA_EXCEEDED,
                f"a sandbox starts at most about {limits.MAX_TOMBSTONES:,} commands in 24 hours",
            )
        write_at(path, len(entries), _ENTRY.pack(key, now + limits.TOMBSTONE_SECONDS))

    def files(self) -> list[Path]:
        return list(self._folder.glob(f"{_PREFIX}*"))

    def _path(self, key: bytes) -> Path:
        return self._folder / f"{_PREFIX}{key[0] % _FILES}"


def _read(path: Path) -> bytes:
    """Reads a file's whole entries. A crash or a full disk may have cut the last."""
    try:
        data = path.read_bytes()
    except FileNotFoundError:
        return b""
    return data[: len(data) - len(data) % _ENTRY.size]
