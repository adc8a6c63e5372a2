# Generated from sandmesh/_async/process.py by scripts/generate. DO NOT EDIT.
"""One command in a sandbox."""

import contextlib
import time
from collections.abc import Generator

from google.protobuf.empty_pb2 import Empty

from sandmesh import _limits
from sandmesh._convert import to_message, to_record
from sandmesh._input import input_bytes
from sandmesh._output import Cursor, Tail
from sandmesh._sync import runtime
from sandmesh._sync.connection import Connection
from sandmesh._sync.session import Session
from sandmesh.errors import (
    NotFoundError,
    SandmeshError,
    StateError,
    UnavailableError,
)
from sandmesh.records import Chunk, Outcome, ProcessInfo, Result
from sandmesh.v1 import processes_pb2


class Process:
    """A handle on a command. The command goes on whether or not anyone holds one."""

    def __init__(self, connection: Connection, session: Session, info: ProcessInfo) -> None:
        self.id = info.id
        self.info = info
        """As last seen; `refresh` asks again."""
        self._connection = connection
        self._session = session
        self._input_lock = runtime.Lock()
        self._end: tuple[int, Outcome] | None = None

    def __repr__(self) -> str:
        return f"<Process {self.id}>"

    def refresh(self) -> ProcessInfo:
        """Fetches the process's record, updates `info` and returns it."""
        request = processes_pb2.GetProcessRequest(
            sandbox_id=self.info.sandbox_id, process_id=self.id
        )
        self.info = self._connection.fetch(request, processes_pb2.Process, ProcessInfo)
        return self.info

    def output(
        self, offset: int = 0, *, follow: bool = True, timeout: float | None = None
    ) -> Generator[Chunk, None, None]:
        """Yields the output from `offset` until the command ends, or without `follow`, so far.

        Raises `DeadlineExceededError` after `timeout` seconds; the command goes on.
        """
        deadline = None if timeout is None else time.monotonic() + timeout
        cursor = Cursor(offset)

        def resume(session_id: str) -> processes_pb2.ReadOutputRequest:
            kind = processes_pb2.ReadOutputRequest
            return to_message(
                kind,
                session_id=session_id,
                process_id=self.id,
                offset=cursor.offset,
                no_follow=not follow,
            )

        reply = processes_pb2.OutputEvent
        while True:
            was_attached = False
            events = self._session.follow(resume, reply, not follow, deadline)
            try:
                with runtime.closing(events):
                    for event in events:
                        was_attached = True
                        if event.HasField("outcome"):
                            self._end = cursor.offset, to_record(Outcome, event.outcome)
                            break
                        if chunk := cursor.advance(event):
                            yield chunk
                break
            except NotFoundError as error:
                # A long stream can outlast the server's memory of its session. Open another.
                if not (was_attached and error.field == "session_id"):
                    raise
        if chunk := cursor.unreported_gap():
            yield chunk

    def wait(
        self,
        timeout: float | None = None,
        *,
        max_output_bytes: int = _limits.DEFAULT_MAX_OUTPUT_BYTES,
    ) -> Result:
        """Waits for the end, and gives the last `max_output_bytes` of each stream.

        Raises `DeadlineExceededError` after `timeout` seconds; the command goes on.
        """
        if self._end and not max_output_bytes:
            return Tail(0, truncated=self._end[0] > 0).result(self._end[1])
        tail = Tail(max_output_bytes)
        for chunk in self.output(timeout=timeout):
            tail.add(chunk)
        assert self._end, "a followed stream ends only with an outcome"
        return tail.result(self._end[1])

    def write(self, data: bytes | str, *, close: bool = False) -> None:
        """Writes to the command's input, waiting while it does not read. `close` then ends it.

        Raises `StateError` with the reason `INPUT_CLOSED` if the command takes no more.
        """
        if not self._write_input(data, close) and data and not close:
            message = "the command takes no input: it has ended, or its input is not open"
            raise StateError(message, reason="INPUT_CLOSED")

    def close_stdin(self) -> None:
        """Gives the command end-of-file."""
        self._write_input(b"", True)

    def kill(self) -> None:
        """Ends the command and all of its descendants."""
        self._session.call(processes_pb2.KillProcessRequest(process_id=self.id), Empty)

    def signal(self, number: int) -> None:
        """Sends a signal, by its Linux number, to the command's process group."""
        self._session.call(
            to_message(processes_pb2.SignalProcessRequest, process_id=self.id, signal=number), Empty
        )

    def resize(self, rows: int, columns: int) -> None:
        """Changes the size of the command's terminal."""
        size = {"rows": rows, "columns": columns}
        self._session.call(
            to_message(processes_pb2.ResizeTerminalRequest, process_id=self.id, terminal=size),
            Empty,
        )

    def _write_input(self, data: bytes | str, close: bool) -> bool:
        raw = input_bytes(data, "data")
        size = _limits.INPUT_CHUNK_BYTES
        with self._input_lock:
            for start in range(0, max(len(raw), 1), size):
                request = processes_pb2.WriteInputRequest(
                    process_id=self.id,
                    data=raw[start : start + size],
                    close=close and start + size >= len(raw),
                )
                if (self._write_chunk(request)).closed:
                    return False
        return True

    def _write_chunk(
        self, request: processes_pb2.WriteInputRequest
    ) -> processes_pb2.WriteInputResponse:
        kind = processes_pb2.WriteInputResponse
        while True:
            try:
                return self._session.call(request, kind, timeout=None)
            except UnavailableError as error:
                # The server also answers so while the command is merely not reading, which may
                # go on for any time. In an outage, this second question fails too.
                if error.retry_after is None or self._has_ended():
                    raise
                runtime.sleep(error.retry_after)

    def _has_ended(self) -> bool:
        """Reads what output there is, which also shows that the worker answers."""
        # A rollback can make a command run again.
        self._end = None
        chunks = self.output(follow=False)
        with runtime.closing(chunks):
            for _ in chunks:
                break
        return self._end is not None

    def _kill_quietly(self) -> None:
        deadline = time.monotonic() + _limits.CLEAN_UP_SECONDS
        with contextlib.suppress(SandmeshError):
            self._session.call(
                processes_pb2.KillProcessRequest(process_id=self.id), Empty, deadline=deadline
            )
