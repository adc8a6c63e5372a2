# Generated from sandmesh/_async/commands.py by scripts/generate. DO NOT EDIT.
"""Starts a command on the data plane, once, and follows it on the same call."""

import contextlib
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator
from typing import Generic, TypeVar

from google.protobuf.message import Message

from sandmesh import _limits
from sandmesh._convert import to_record
from sandmesh._output import Cursor, Tail
from sandmesh._sync import runtime
from sandmesh._sync.connection import Connection
from sandmesh._sync.process import Process
from sandmesh._sync.session import Session
from sandmesh.errors import AuthenticationError, NotFoundError, ProcessStartError, SandmeshError
from sandmesh.records import Outcome, ProcessInfo, Result
from sandmesh.v1.cells_pb2 import CellEvent, RunCodeRequest
from sandmesh.v1.processes_pb2 import OutputEvent, ReadOutputRequest, RunProcessRequest
from sandmesh.v1.shells_pb2 import RunShellRequest

E = TypeVar("E", OutputEvent, CellEvent)


class Start(ABC, Generic[E]):
    """Sends a request that starts a process, and reads its events across cuts."""

    def __init__(
        self,
        connection: Connection,
        session: Session,
        request: RunProcessRequest | RunShellRequest | RunCodeRequest,
        event_type: type[E],
    ) -> None:
        self._connection = connection
        self._session = session
        self._request = request
        # One id for every attempt, so that the worker starts it only once.
        request.request_id = str(uuid.uuid4())
        self._event_type: type[E] = event_type
        self._sent = False
        self._process: Process | None = None

    @abstractmethod
    def _read_on(self, session_id: str, process_id: str) -> Message:
        """The request for the events that have not been read."""

    def _detached(self, deadline: float | None) -> Process:
        self._request.detach = True
        with runtime.closing(self._events(deadline)) as events:
            next(events)
        assert self._process, "the first event is `started`"
        return self._process

    def _events(self, deadline: float | None) -> Generator[E, None, None]:
        """Yields `started` and then the output, across cuts and a session that has ended."""
        may_reopen = True
        while True:
            events = self._session.follow(self._resume, self._event_type, False, deadline)
            try:
                with runtime.closing(events):
                    for event in events:
                        if event.HasField("started"):
                            info = to_record(ProcessInfo, event.started)
                            self._process = Process(self._connection, self._session, info)
                        may_reopen = True
                        yield event
            except (AuthenticationError, NotFoundError) as error:
                # The server forgets a session in time. A revoked one ends the commands that were
                # attached through it, but a new command is up to the client's own credential.
                revoked = error.reason == "TOKEN_REVOKED" and self._process is None
                if not (may_reopen and (revoked or error.field == "session_id")):
                    raise
                may_reopen = False
                self._session.expire()

    def _resume(self, session_id: str) -> Message:
        if self._process is None:
            self._request.session_id, self._sent = session_id, True
            return self._request
        # By its id from here on, so that not even a worker that lost its disk starts it again.
        return self._read_on(session_id, self._process.id)

    def _abandon(self, cause: BaseException) -> None:
        """Kills the command if its caller was interrupted, but not after a server's error."""

        def kill() -> None:
            with contextlib.suppress(SandmeshError):
                # The request id is the same, so this starts nothing a second time.
                deadline = time.monotonic() + _limits.CLEAN_UP_SECONDS
                (self._process or self._detached(deadline))._kill_quietly()

        if self._sent and not isinstance(cause, SandmeshError):
            runtime.run_shielded(kill)


class Command(Start[OutputEvent]):
    """Starts one command, and kills it if `start` or `run` is interrupted."""

    def __init__(
        self, connection: Connection, session: Session, request: RunProcessRequest | RunShellRequest
    ) -> None:
        super().__init__(connection, session, request, OutputEvent)
        self._cursor = Cursor(0)

    def start(self) -> Process:
        """Returns a handle once the command has started."""
        try:
            return self._detached(None)
        except BaseException as error:
            self._abandon(error)
            raise

    def run(self, stdin: bytes | Iterator[bytes] | None, max_output_bytes: int) -> Result:
        """Feeds the command its input, and returns its result."""
        failures: list[Exception] = []
        over = False

        def write_stdin() -> None:
            assert self._process
            assert stdin
            try:
                if isinstance(stdin, bytes):
                    self._process._write_input(stdin, True)
                    return
                for piece in runtime.iterate(stdin):
                    if over or (piece and not self._process._write_input(piece, False)):
                        return
                self._process.close_stdin()
            except Exception as error:
                # Left alone, the command would wait for the rest of its input for ever.
                failures.append(error)
                self._process._kill_quietly()

        try:
            with runtime.closing(self._events(None)) as events:
                next(events)
                if stdin is None:
                    return self._collect(events, max_output_bytes)
                with runtime.in_background(write_stdin):
                    try:
                        result = self._collect(events, max_output_bytes)
                    finally:
                        over = True
        except BaseException as error:
            self._abandon(error)
            raise
        if failures and (
            result.outcome == "signaled" or not isinstance(failures[0], SandmeshError)
        ):
            raise failures[0]
        return result

    def _collect(self, events: Generator[OutputEvent, None, None], most: int) -> Result:
        tail = Tail(most)
        while not (event := next(events)).HasField("outcome"):
            if chunk := self._cursor.advance(event):
                tail.add(chunk)
        if chunk := self._cursor.unreported_gap():
            tail.add(chunk)
        return tail.result(to_record(Outcome, event.outcome))

    def _read_on(self, session_id: str, process_id: str) -> Message:
        offset = self._cursor.offset
        return ReadOutputRequest(session_id=session_id, process_id=process_id, offset=offset)

    def _abandon(self, cause: BaseException) -> None:
        request = self._request
        program = (
            "".join(request.process.argv[:1]) if isinstance(request, RunProcessRequest) else ""
        )
        if isinstance(cause, ProcessStartError) and " " in program:
            cause.add_note("a list is run without a shell; pass one string for a command line")
        super()._abandon(cause)
