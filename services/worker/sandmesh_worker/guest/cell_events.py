"""Turns a cell's output log into its events. `sandmesh_guest.kernels` has the records' format.

The log is always read from its start, so that a stream which resumes decodes as the first did.
"""

import base64
import binascii
import codecs
import re
from collections.abc import Iterator

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1.cells_pb2 import CellEnd, CellError, CellEvent, CellResult
from sandmesh.v1.processes_pb2 import (
    STREAM_RECORDS,
    STREAM_STDERR,
    STREAM_STDOUT,
    Outcome,
    OutputChunk,
    OutputEvent,
    OutputGap,
    Process,
)
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest import kernels
from sandmesh_worker.guest.faults import printable

# In base64, with room for the note and the types' names.
_MAX_RECORD_BYTES = kernels.MAX_RESULT_BYTES * 4 // 3 + (16 << 10)
_MAX_FIELDS = 2 + 2 * kernels.MAX_MIME_TYPES
# After the displays: the value, a note, the last display and the end.
_MAX_RECORDS = kernels.MAX_DISPLAYS + 4
_MAX_RECORDS_BYTES = kernels.MAX_DISPLAYED_BYTES * 4 // 3 + 4 * _MAX_RECORD_BYTES
_MIME_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,100}", re.ASCII)
_TEXT_TYPE = re.compile(r"text/.*|.*[/+](json|xml|javascript)")
_NOT_STARTED = 127
_Utf8 = codecs.getincrementaldecoder("utf-8")


class CellEvents:
    """Decodes one reading of a log, and gives the events that follow `offset`."""

    def __init__(self, process: Process, offset: int) -> None:
        self._process = process
        self._offset = offset
        self._decoders = {stream: _Utf8("replace") for stream in (STREAM_STDOUT, STREAM_STDERR)}
        self._record = bytearray()
        self._records = self._records_bytes = 0
        self._end = CellEnd()

    def feed(self, event: OutputEvent) -> Iterator[CellEvent]:
        match event.WhichOneof("event"):
            case "chunk" if event.chunk.stream == STREAM_RECORDS:
                yield from self._read_records(event.chunk)
            case "chunk":
                yield from self._read_text(event.chunk)
            case "gap":
                self._record.clear()
                if (end := event.gap.offset + event.gap.size) > self._offset:
                    start, self._offset = max(event.gap.offset, self._offset), end
                    yield CellEvent(gap=OutputGap(offset=start, size=end - start), offset=end)
            case "outcome":
                self._end.outcome.CopyFrom(event.outcome)
                if error := _error_of(event.outcome, self._end, self._process):
                    self._end.error.CopyFrom(error)
                yield CellEvent(end=self._end, offset=self._offset)
            case _:
                yield CellEvent(heartbeat=Empty(), offset=self._offset)

    def _read_text(self, chunk: OutputChunk) -> Iterator[CellEvent]:
        decoder, data = self._decoders[chunk.stream], chunk.data
        seen = max(0, self._offset - chunk.offset)
        decoder.decode(data[:seen])
        if text := decoder.decode(data[seen:]):
            self._offset = chunk.offset + len(data)
            if chunk.stream == STREAM_STDERR:
                yield CellEvent(stderr=text, offset=self._offset)
            else:
                yield CellEvent(stdout=text, offset=self._offset)

    def _read_records(self, chunk: OutputChunk) -> Iterator[CellEvent]:
        data, start = chunk.data, 0
        while start < len(data) and self._records <= _MAX_RECORDS:
            stop = data.find(b"\n", start) + 1 or len(data)
            if len(self._record) <= _MAX_RECORD_BYTES:
                self._record += data[start:stop]
            start = stop
            if data[stop - 1] == ord("\n"):
                result = self._take_record()
                if result is not None and chunk.offset + stop > self._offset:
                    self._offset = chunk.offset + stop
                    yield CellEvent(display=result, offset=self._offset)

    def _take_record(self) -> CellResult | None:
        record, self._record = self._record, bytearray()
        self._records += 1
        self._records_bytes += len(record)
        if self._records > _MAX_RECORDS or self._records_bytes > _MAX_RECORDS_BYTES:
            self._records = _MAX_RECORDS + 1
            return CellResult(note="the rest was left out: the cell has too many results")
        if len(record) > _MAX_RECORD_BYTES:
            return CellResult(note="a result was left out: it is too large")
        kind, *encoded = bytes(record).rstrip(b"\n").split(b"\t", _MAX_FIELDS - 1)
        try:
            fields = [base64.b64decode(each, validate=True) for each in encoded]
            if kind in (b"display", b"value"):
                return _result(fields, is_value=kind == b"value")
            if kind == b"end":
                self._end = _end(fields)
                return None
        except (binascii.Error, ValueError):
            pass
        return CellResult(note="a result was left out: it is damaged")


def _text(data: bytes) -> str:
    """Decodes to no more bytes than it was given, so that a result still fits in its message."""
    return data.decode(errors="ignore")


def _result(fields: list[bytes], *, is_value: bool) -> CellResult:
    note, *pairs = fields
    result = CellResult(is_value=is_value, note=printable(_text(note)))
    for name, data in zip(pairs[::2], pairs[1::2], strict=True):
        if not _MIME_TYPE.fullmatch(mime := _text(name)):
            continue
        if _TEXT_TYPE.fullmatch(mime):
            result.text[mime] = _text(data)
        else:
            result.binary[mime] = data
    return result


def _end(fields: list[bytes]) -> CellEnd:
    count, *error = fields
    end = CellEnd(execution_count=int(count[:9]))
    if error:
        sizes = kernels.MAX_TEXT_BYTES, kernels.MAX_LONG_VALUE_BYTES, kernels.MAX_TEXT_BYTES
        name, value, traceback = (
            _text(each[:most]) for each, most in zip(error, sizes, strict=True)
        )
        end.error.CopyFrom(CellError(name=printable(name), value=value, traceback=traceback))
    return end


def _error_of(outcome: Outcome, end: CellEnd, process: Process) -> CellError | None:
    """The error of a cell that ended by something other than its own code's exception."""

    def error(name: str, value: str) -> CellError:
        return CellError(name=name, value=value, traceback=end.error.traceback)

    if outcome.kind == Outcome.KIND_TIMED_OUT:
        seconds = process.timeout.ToTimedelta().total_seconds()
        sequel = outcome.message or "it was interrupted, and the state is kept"
        return error("TimeoutError", f"the cell did not end in {seconds:g} s; {sequel}")
    if outcome.state_lost:
        return error("DeadKernel", f"{outcome.message}; the next cell gets a new one")
    if outcome.kind == Outcome.KIND_LOST:
        return error("DeadKernel", outcome.message)
    if outcome.exit_code == _NOT_STARTED and outcome.message:
        raise ServiceError(Reason.PROCESS_NOT_STARTED, outcome.message, field="language")
    if end.HasField("error"):
        return None
    if outcome.kind == Outcome.KIND_SIGNALED:
        return error("Interrupted", "the cell was stopped")
    if outcome.kind == Outcome.KIND_OUT_OF_MEMORY:
        return error("CommandFailed", "ran out of memory")
    if outcome.exit_code:
        return error("CommandFailed", f"exited with status {outcome.exit_code}")
    return None
