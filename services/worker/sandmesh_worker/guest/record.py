"""One process as the worker knows it: `<process id>.process`, beside its output log.

The file is a format line and then `Process` messages end to end, which protobuf reads as one. A
change is therefore an append: it is atomic, and seldom needs a new block of a full disk. A
`StartKey` among them names the request that started it.

A rollback takes a running process back, but never its log, so an offset always means the same byte.
An `OutputSplice` in the file then relates the log's offsets to the agent's.
"""

import asyncio
import hashlib
from collections.abc import Callable
from pathlib import Path

from google.protobuf.message import DecodeError

from sandmesh.v1.processes_pb2 import Outcome, Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.files import write_atomically
from sandmesh_common.internal.v1.worker_pb2 import OutputSplice, StartKey
from sandmesh_worker.guest.output_log import OutputLog, write_at
from sandmesh_worker.storage import log_files

SUFFIX = ".process"
_FORMAT_NAME = b"sandmesh-process "
_FORMAT_LINE = _FORMAT_NAME + b"1\n"
# With a splice, which an older worker would pass over, and so ask the agent for the wrong bytes.
_SPLICED_LINE = _FORMAT_NAME + b"2\n"


def digest(data: bytes) -> bytes:
    """Hashes `data` to a key of 16 bytes."""
    return hashlib.sha256(data).digest()[:16]


def key_of_id(process_id: str) -> StartKey:
    """The key of a start whose caller chose the process's id."""
    return StartKey(request=digest(process_id.encode()))


class Record:
    """One process's stored description and output log."""

    def __init__(self, folder: Path, process_id: str, key: StartKey | None = None) -> None:
        self.id = process_id
        self.key = key or key_of_id(process_id)
        self.path = folder / f"{process_id}{SUFFIX}"
        self.process = Process()
        self.log = OutputLog(folder, process_id)
        self.file_bytes = 0
        self._splice: OutputSplice | None = None
        # Copied out of `process`, which is slow to read.
        self.ended = False
        self.end_nanos = 0
        # Its file has its outcome, so none of its files is written again.
        self.final = False
        # Readers wait for its outcome's denials.
        self.outcome_held = False
        # Called once, when it gets its outcome.
        self.on_end: Callable[[Record], None] | None = None
        # Replaced each time it is set.
        self.changed = asyncio.Event()

    @property
    def confirmed(self) -> bool:
        """False between asking the agent for this process and hearing that it started."""
        return self.ended or self.process.pid > 0

    @property
    def guest_offset(self) -> int:
        """The end of the log, as the agent counts."""
        splice = self._splice
        return self.log.size + (splice.guest_offset - splice.log_offset if splice else 0)

    def load(self, segment_starts: list[int]) -> bool:
        """Reads the files back; false if a power loss left nothing of use."""
        content = self.path.read_bytes()
        if not content.startswith(_FORMAT_NAME):
            return False
        if not content.startswith((_FORMAT_LINE, _SPLICED_LINE)):
            raise ServiceError(
                Reason.SNAPSHOT_INCOMPATIBLE,
                f"process {self.id} was stored by a newer Sandmesh; upgrade this worker",
            )
        try:
            messages = content[len(_FORMAT_LINE) :]
            self.apply(Process.FromString(messages))
            self.key.MergeFromString(messages)
            if content.startswith(_SPLICED_LINE):
                self._splice = OutputSplice.FromString(messages)
                self._splice.DiscardUnknownFields()
        except DecodeError:
            return False
        self.process.DiscardUnknownFields()
        self.key.DiscardUnknownFields()
        self.file_bytes, self.final = len(content), self.ended
        self.log.load(segment_starts, self.process.output_size if self.ended else None)
        if self._splice:
            self.log.seal(self._splice.log_offset)
        return True

    def resume_as(self, restored: "Record") -> None:
        """Makes the process run on from where a snapshot has it, also if it has ended since.

        Raises `OSError` and changes nothing if that cannot be stored.
        """
        if not self.ended and self.guest_offset == restored.guest_offset:
            return
        process = Process()
        process.CopyFrom(self.process)
        process.ClearField("outcome")
        process.ClearField("output_size")
        splice = OutputSplice(log_offset=self.log.size, guest_offset=restored.guest_offset)
        content = self._header(splice) + process.SerializeToString()
        # New files from here on, since snapshots have links to those of a process that has ended.
        write_atomically(self.path, content, durable=False)
        self.log.seal(self.log.size)
        self.process, self._splice = Process(), splice
        self.file_bytes, self.final, self.outcome_held = len(content), False, False
        self.apply(process)

    def copy_to(self, folder: Path) -> "Record":
        """Gives the process's files to another folder, and loads them there."""
        names = [segment.path.name for segment in self.log.segments] + [self.path.name]
        # The record is last, since logs that have none are removed when their folder is loaded.
        log_files.link(self.path.parent, names, folder)
        copy = Record(folder, self.id)
        copy.load([segment.start for segment in self.log.segments])
        return copy

    def update(self, change: Process) -> None:
        """Stores a change, or raises `OSError` and changes nothing."""
        self._write(change)
        self.apply(change)
        self.final = self.ended and not self.outcome_held

    def store(self, change: Process) -> None:
        """Stores a change that `apply` has made, or raises `OSError`."""
        self._write(change)
        self.final = self.ended and not self.outcome_held

    def _write(self, change: Process) -> None:
        data = (b"" if self.file_bytes else self._header(None)) + change.SerializeToString()
        write_at(self.path, self.file_bytes, data)
        self.file_bytes += len(data)

    def apply(self, change: Process) -> None:
        """Makes a change in memory alone."""
        self.process.MergeFrom(change)
        self.ended = self.process.HasField("outcome")
        self.end_nanos = self.process.outcome.end_time.ToNanoseconds()
        self.notify()
        if self.ended and (on_end := self.on_end):
            self.on_end = None
            on_end(self)

    def ending(self, outcome: Outcome) -> Process:
        """The change that ends this process now."""
        change = Process(outcome=outcome, output_size=self.log.size)
        change.outcome.end_time.GetCurrentTime()
        return change

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def content(self) -> bytes:
        return self._header(self._splice) + self.process.SerializeToString()

    def _header(self, splice: OutputSplice | None) -> bytes:
        lead = _SPLICED_LINE + splice.SerializeToString() if splice else _FORMAT_LINE
        return lead + self.key.SerializeToString()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        while self.log.segments:
            self.log.drop_oldest()
