"""A versioned file of JSON lines, cheap to add to and safe to read after `kill -9`."""

import contextlib
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import structlog

from sandmesh_common.files import write_atomically
from sandmesh_egress import limits

log = structlog.get_logger()

VERSION = 1
# Below this, rewriting saves nothing.
_FEW_LINES = 64
_to_json = json.JSONEncoder(separators=(",", ":")).encode


class NewerFormatError(Exception):
    """A later release wrote this."""


def _encode(record: object) -> bytes:
    # The line break comes first, so that a torn line cannot spoil the next.
    return b"\n" + _to_json(record).encode()


class Journal:
    """An append-only file that its owner compacts with `rewrite`.

    A write that fails, as on a full disk, loses records and never stops the service.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lines = 0

    @property
    def exists(self) -> bool:
        """After `read`: whether there was a journal to read."""
        return self._lines > 0

    def read(self) -> list[Any]:
        try:
            lines = self.path.read_bytes().split(b"\n")
        except FileNotFoundError:
            return []
        records = []
        for line in lines:
            with contextlib.suppress(ValueError):
                records.append(json.loads(line))
        version = records[0].get("version") if records and isinstance(records[0], dict) else None
        if not isinstance(version, int):
            return []
        if version > VERSION:
            raise NewerFormatError(f"{self.path} was written by a newer Sandmesh; upgrade this one")
        self._lines = len(records)
        return records[1:]

    def needs_rewrite(self, live_records: int) -> bool:
        """Whether the file is missing, failed its last append, or is mostly stale records."""
        return not 0 < self._lines <= limits.JOURNAL_SLACK * max(live_records, _FEW_LINES)

    def append(self, record: object) -> bool:
        line = _encode(record)
        try:
            # Every decision comes here, and a file object would double the system calls.
            descriptor = os.open(self.path, os.O_WRONLY | os.O_APPEND)
            try:
                whole = os.write(descriptor, line) == len(line)
            finally:
                os.close(descriptor)
            self._lines = self._lines + 1 if whole else 0
        except OSError:
            self._lines = 0
        return self._lines > 0

    def rewrite(self, records: Iterable[object]) -> bool:
        lines = [_encode({"version": VERSION}), *map(_encode, records)]
        try:
            write_atomically(self.path, b"".join(lines), durable=False)
        except OSError as error:
            log.warning("cannot write", path=str(self.path), error=error.strerror)
            # Counted as written, so that the next attempt is not at the next record.
            self._lines = 1
            return False
        self._lines = len(lines)
        return True

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self._lines = 0
