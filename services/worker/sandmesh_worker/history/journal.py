"""The journal of one sandbox's stay on this worker: a file of length-prefixed `JournalEntry`s.

It lies outside the sandbox's folder and in no snapshot. So a fork does not inherit it, a rollback
does not restore it, and it outlives a delete until the controller has it.
"""

import struct
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from google.protobuf.message import DecodeError

from sandmesh.v1.reports_pb2 import ReportedCommand
from sandmesh_common import stays
from sandmesh_common.files import write_atomically
from sandmesh_common.internal.v1.stays_pb2 import JournalEntry, Stay
from sandmesh_worker.guest.output_log import write_at

_LENGTH = struct.Struct("<I")
# Well above what compaction leaves, so that it is rare.
_COMPACT_BYTES = 2 * stays.MAX_COMMANDS_BYTES
DAMAGED = "its worker's journal was damaged, as by a power cut, and lost commands and usage"


class Journal:
    """Appends entries, and reads them back as one. It never raises for want of disk.

    Each entry is joined in memory as it comes, so that neither a read nor a compaction goes
    through them again. What the disk refuses is written with the next entry.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._clear()

    def _clear(self) -> None:
        self._file_bytes = 0
        self._unwritten = bytearray()
        # The file must be replaced, since `_unwritten` has all that there is.
        self._stale = False
        self.gaps: list[str] = []
        # Both are serialized, since a message never frees what it once held. Each command is a
        # `Stay` of its own, so that together they parse as one.
        self._rest = b""
        self._commands: OrderedDict[str, bytes] = OrderedDict()
        self._command_bytes = 0

    def load(self) -> JournalEntry:
        """Takes over an earlier worker's file, and returns what it holds."""
        content = self._content()
        for size, entry in _entries(content):
            self._file_bytes += _LENGTH.size + size
            self._join(entry)
        if self._file_bytes < len(content):
            self._join(JournalEntry(change=Stay(gaps=[DAMAGED])))
            self._compact()
            self._write()
        return self.read()

    def append(self, entry: JournalEntry) -> None:
        self._join(entry)
        self._unwritten += _encode(entry)
        if self._file_bytes + len(self._unwritten) > _COMPACT_BYTES:
            self._compact()
        self._write()

    def read(self) -> JournalEntry:
        """All entries as one, within a report's bounds."""
        whole = JournalEntry.FromString(self._rest)
        whole.change.MergeFromString(b"".join(self._commands.values()))
        whole.change.gaps.extend(self.gaps)
        return whole

    def remove(self) -> None:
        self._path.unlink(missing_ok=True)
        self._clear()

    def _join(self, entry: JournalEntry) -> None:
        rest = JournalEntry.FromString(self._rest)
        # A merge would keep the old value of each field that is now zero.
        if entry.HasField("reading"):
            rest.ClearField("reading")
        if entry.change.HasField("usage"):
            rest.change.ClearField("usage")
        rest.MergeFrom(entry)
        rest.ClearField("unstarted_id")
        rest.change.ClearField("commands")
        rest.change.ClearField("gaps")
        self._rest = rest.SerializeToString()
        self.gaps = [*dict.fromkeys([*self.gaps, *entry.change.gaps])]
        self._command_bytes -= len(self._commands.pop(entry.unstarted_id, b""))
        for command in entry.change.commands:
            self._join_command(command)

    def _join_command(self, command: ReportedCommand) -> None:
        before = self._commands.get(command.id, b"")
        joined = stays.join_commands([*Stay.FromString(before).commands, command])
        self._commands[command.id] = after = Stay(commands=joined).SerializeToString()
        self._command_bytes += len(after) - len(before)
        while (
            len(self._commands) > stays.MAX_COMMANDS
            or self._command_bytes > stays.MAX_COMMANDS_BYTES
        ):
            self._command_bytes -= len(self._commands.popitem(last=False)[1])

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
