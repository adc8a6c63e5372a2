"""One process's output on disk, in files named `<process id>.<offset of the first byte>.log`.

A file is a run of entries: a stream, a length and the bytes. Only the last file ever changes.
"""

import os
import struct
from bisect import bisect_right
from dataclasses import dataclass
from pathlib import Path

from sandmesh.v1.processes_pb2 import (
    STREAM_RECORDS,
    STREAM_STDERR,
    STREAM_STDOUT,
    OutputChunk,
    OutputEvent,
    OutputGap,
    Stream,
)
from sandmesh_guest.framing import MAX_CHUNK_BYTES
from sandmesh_worker.guest import limits

_ENTRY = struct.Struct("<BI")
_STEP_FILE_BYTES = (_ENTRY.size + MAX_CHUNK_BYTES) * (limits.READ_STEP_BYTES // MAX_CHUNK_BYTES)
_STREAMS = {int(stream): stream for stream in (STREAM_STDOUT, STREAM_STDERR, STREAM_RECORDS)}


@dataclass
class Segment:
    """One file of a log."""

    path: Path
    start: int
    file_bytes: int


@dataclass
class Cursor:
    """One reader's place. It remembers where in a file it stopped, so as not to search again."""

    offset: int
    segment_start: int = -1
    file_position: int = 0
    entry_offset: int = 0


def write_at(path: Path, position: int, data: bytes) -> None:
    """Extends a file of `position` bytes by all of `data`, or raises and leaves it as it was."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
    try:
        written = 0
        while written < len(data):
            written += os.pwrite(descriptor, data[written:], position + written)
    except OSError:
        if position:
            os.ftruncate(descriptor, position)
        else:
            path.unlink()
        raise
    finally:
        os.close(descriptor)


def _entries(content: bytes, most: int | None = None) -> list[tuple[Stream.ValueType, bytes]]:
    """The whole entries that `content` begins with."""
    entries: list[tuple[Stream.ValueType, bytes]] = []
    position = 0
    while position + _ENTRY.size <= len(content) and len(entries) != most:
        stream, length = _ENTRY.unpack_from(content, position)
        position += _ENTRY.size + length
        if position > len(content) or stream not in _STREAMS:
            break
        entries.append((_STREAMS[stream], content[position - length : position]))
    return entries


class OutputLog:
    """Appends output, reads it by offset, and drops its oldest files."""

    def __init__(self, folder: Path, process_id: str) -> None:
        self._folder = folder
        self._process_id = process_id
        self.segments: list[Segment] = []
        # The offset of the end, and what the files take.
        self.size = 0
        self.file_bytes = 0
        self._sealed_offset = 0

    def load(self, starts: list[int], final_size: int | None) -> None:
        """Takes over existing files. Without a final size, the last may end in half an entry."""
        for start in sorted(starts):
            path = self._path(start)
            self.segments.append(Segment(path, start, path.stat().st_size))
        if final_size is not None:
            self.size = final_size
        elif self.segments:
            last = self.segments[-1]
            lengths = [len(data) for _, data in _entries(last.path.read_bytes())]
            self.size = last.start + sum(lengths)
            last.file_bytes = sum(lengths) + _ENTRY.size * len(lengths)
            if last.file_bytes < last.path.stat().st_size:
                os.truncate(last.path, last.file_bytes)
        self.file_bytes = sum(segment.file_bytes for segment in self.segments)

    def seal(self, offset: int) -> None:
        """Never writes to the files before `offset` again. The log has reached that, at least."""
        self._sealed_offset = offset
        self.size = max(self.size, offset)

    def append(self, stream: Stream.ValueType, data: bytes) -> None:
        """Stores up to `MAX_CHUNK_BYTES`, or raises `OSError` and stores nothing."""
        last = self.segments[-1] if self.segments else None
        full = (
            not last or last.file_bytes >= limits.SEGMENT_BYTES or last.start < self._sealed_offset
        )
        segment = Segment(self._path(self.size), self.size, 0) if full else self.segments[-1]
        entry = _ENTRY.pack(stream, len(data)) + data
        write_at(segment.path, segment.file_bytes, entry)
        if full:
            self.segments.append(segment)
        segment.file_bytes += len(entry)
        self.file_bytes += len(entry)
        self.size += len(data)

    def drop_oldest(self) -> None:
        segment = self.segments.pop(0)
        self.file_bytes -= segment.file_bytes
        segment.path.unlink(missing_ok=True)

    def read(self, cursor: Cursor) -> list[OutputEvent]:
        """Moves a cursor that is short of the end by one bounded step, which may yield nothing."""
        index = bisect_right(self.segments, cursor.offset, key=lambda segment: segment.start)
        entries = self._read_entries(self.segments[index - 1], cursor) if index else []
        if not entries:
            # Dropped, or lost with the host's power.
            end = self.segments[index].start if index < len(self.segments) else self.size
            gap = OutputGap(offset=cursor.offset, size=end - cursor.offset)
            cursor.offset = end
            return [OutputEvent(gap=gap)]
        runs: list[tuple[Stream.ValueType, int, bytearray]] = []
        for stream, data in entries:
            wanted = data[cursor.offset - cursor.entry_offset :]
            cursor.file_position += _ENTRY.size + len(data)
            cursor.entry_offset += len(data)
            if not wanted:
                continue
            if not runs or runs[-1][0] != stream:
                runs.append((stream, cursor.offset, bytearray()))
            runs[-1][2].extend(wanted)
            cursor.offset += len(wanted)
        return [
            OutputEvent(chunk=OutputChunk(stream=stream, offset=offset, data=bytes(run)))
            for stream, offset, run in runs
        ]

    def _read_entries(
        self, segment: Segment, cursor: Cursor
    ) -> list[tuple[Stream.ValueType, bytes]]:
        if cursor.segment_start != segment.start:
            cursor.segment_start = cursor.entry_offset = segment.start
            cursor.file_position = 0
        try:
            with segment.path.open("rb", buffering=0) as file:
                file.seek(cursor.file_position)
                return _entries(file.read(_STEP_FILE_BYTES), limits.READ_STEP_ENTRIES)
        except FileNotFoundError:
            return []

    def _path(self, start: int) -> Path:
        return self._folder / f"{self._process_id}.{start}.log"
