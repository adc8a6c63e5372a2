"""One process as the worker knows it: `<process id>.process`, beside its output log.

The file is a format line and then `Process` messages end to end, which protobuf reads as one. A
change is therefore an append: it is atomic, and seldom needs a new block of a full disk. A
`StartKey` among them names the request that started it.
"""

import asyncio
import hashlib
from pathlib import Path

from google.protobuf.message import DecodeError

from sandmesh.v1.processes_pb2 import Outcome, Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.worker_pb2 import StartKey
from sandmesh_worker.guest.output_log import OutputLog, write_at

SUFFIX = ".process"
_FORMAT_NAME = b"sandmesh-process "
_FORMAT_LINE = _FORMAT_NAME + b"1\n"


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
        # Copied out of `process`, which is slow to read.
        self.ended = False
        self.end_nanos = 0
        # Its file has its outcome, so none of its files is written again.
        self.final = False
        # Replaced each time it is set.
        self.changed = asyncio.Event()

    @property
    def confirmed(self) -> bool:
        """False between asking the agent for this process and hearing that it started."""
        return self.ended or self.process.pid > 0

    def load(self, segment_starts: list[int]) -> bool:
        """Reads the files back; false if a power loss left nothing of use."""
        content = self.path.read_bytes()
        if not content.startswith(_FORMAT_NAME):
            return False
        if not content.startswith(_FORMAT_LINE):
            raise ServiceError(
                Reason.SNAPSHOT_INCOMPATIBLE,
                f"process {self.id} was stored by a newer Sandmesh; upgrade this worker",
            )
        try:
            messages = content[len(_FORMAT_LINE) :]
            self.apply(Process.FromString(messages))
            self.key.MergeFromString(messages)
        except DecodeError:
            return False
        self.process.DiscardUnknownFields()
        self.key.DiscardUnknownFields()
        self.file_bytes, self.final = len(content), self.ended
        self.log.load(segment_starts, self.process.output_size if self.ended else None)
        return True

    def update(self, change: Process) -> None:
        """Stores a change, or raises `OSError` and changes nothing."""
        data = (b"" if self.file_bytes else self._header()) + change.SerializeToString()
        write_at(self.path, self.file_bytes, data)
        self.file_bytes += len(data)
        self.apply(change)
        self.final = self.ended

    def apply(self, change: Process) -> None:
        """Makes a change in memory alone."""
        self.process.MergeFrom(change)
        self.ended = self.process.HasField("outcome")
        self.end_nanos = self.process.outcome.end_time.ToNanoseconds()
        self.notify()

    def ending(self, outcome: Outcome) -> Process:
        """The change that ends this process now."""
        change = Process(outcome=outcome, output_size=self.log.size)
        change.outcome.end_time.GetCurrentTime()
        return change

    def notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def content(self) -> bytes:
        return self._header() + self.process.SerializeToString()

    def _header(self) -> bytes:
        return _FORMAT_LINE + self.key.SerializeToString()

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        while self.log.segments:
            self.log.drop_oldest()
