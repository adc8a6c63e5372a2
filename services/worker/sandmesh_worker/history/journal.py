"""The journal of one sandbox's stay on this worker: a file of length-prefixed `JournalEntry`s.

It lies outside the sandbox's folder and in no snapshot. So a fork does not inherit it, a rollback
does not restore it, and it outlives a delete until the controller has it.
"""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from sandmesh_common import stays
from sandmesh_common.files import write_atomically
from sandmesh_common.internal.v1.stays_pb2 import JournalEntry, Stay
from sandmesh_worker.guest.output_log import write_at

_LENGTH = struct.Struct("<I")
# Well above what compaction leaves, so that it is rare.
_COMPACT_BYTES = 2 * stays.MAX_COMMANDS_BYTES
_DAMAGED = "its worker's journal was damaged, as by a power cut, and lost commands and usage"


class Journal:
    """Appends entries, and reads them back as one. It never raises for want of disk.

    What the disk refuses stays in memory, and is written with the next entry.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file_bytes = 0
        self._unwritten = bytearray()
        # The file must be replaced, since `_unwritten` has all that there is.
        self._stale = False

    def load(self) -> JournalEntry:
        """Takes over an earlier worker's file, and returns what it holds."""
        content = self._content()
        self._file_bytes = sum(_LENGTH.size + size for size, _ in _entries(content))
        if self._file_bytes < len(content):
            self._unwritten += _encode(JournalEntry(change=Stay(gaps=[_DAMAGED])))
            self._compact()
            self._write()
        return self.read()

    def append(self, entry: JournalEntry) -> None:
        self._unwritten += _encode(entry)
        if self._file_bytes + len(self._unwritten) > _COMPACT_BYTES:
            self._compact()
        self._write()

    def read(self) -> JournalEntry:
        """Joins all entries into one, within a report's bounds."""
        whole, unstarted = JournalEntry(), set()
        written = self._content()[: self._file_bytes]
        if len(written) < self._file_bytes:
            whole.change.gaps.append(_DAMAGED)
        for content in (written, bytes(self._unwritten)):
            for _, entry in _entries(content):
                unstarted.add(entry.unstarted_id)
                # A merge would keep the old value of each field that is now zero.
                if entry.HasField("reading"):
                    whole.ClearField("reading")
                if entry.change.HasField("usage"):
                    whole.change.ClearField("usage")
                whole.MergeFrom(entry)
        joined = stays.join_commands(whole.change.commands)
        commands = stays.latest_commands([each for each in joined if each.id not in unstarted])
        gaps = list(dict.fromkeys(whole.change.gaps))
        whole.ClearField("unstarted_id")
        whole.change.ClearField("commands")
        whole.change.commands.extend(commands)
        whole.change.gaps[:] = gaps
        return whole

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._file_bytes, self._unwritten = 0, bytearray()

    def _content(self) -> bytes:
        try:
            return self._path.read_bytes()
        except OSError:
            return b""

    def _compact(self) -> None:
        self._unwritten = bytearray(_encode(self.read()))
        self._file_bytes, self._stale = 0, True

    def _write(self) -> None:
        with suppress(OSError):
            if self._stale:
                write_atomically(self._path, bytes(self._unwritten), durable=False)
            else:
                write_at(self._path, self._file_bytes, bytes(self._unwritten))
            self._file_bytes += len(self._unwritten)
            self._unwritten, self._stale = bytearray(), False


def _encode(entry: JournalEntry) -> bytes:
    data = entry.SerializeToString()
    return _LENGTH.pack(len(data)) + data


def _entries(content: bytes) -> Iterator[tuple[int, JournalEntry]]:
    """Yields the whole entries that `content` begins with, each after its size."""
    position = 0
    with suppress(DecodeError, struct.error):
        while position < len(content):
            (size,) = _LENGTH.unpack_from(content, position)
            position += _LENGTH.size + size
            if not size or position > len(content):
                return
            yield size, JournalEntry.FromString(content[position - size : position])
