"""Flow-controlled byte streams into a guest. Each ends when its conversation does."""

import asyncio
import itertools
from collections.abc import Callable
from typing import Self

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_guest.framing import MAX_CHUNK_BYTES
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import limits
from sandmesh_worker.guest.faults import GuestFault, refusal


class Stream:
    """A byte stream for one reader and one writer. Its owner closes it, best by `with`.

    Once it is broken, calls raise `ServiceError`: `UNAVAILABLE` if a new stream may work.
    """

    def __init__(self, table: "Streams", stream_id: int, request: wire.Open) -> None:
        self.kind = request.WhichOneof("kind")
        self._table = table
        self._id = stream_id
        self._window = self._credit = request.window
        # One buffer, so that tiny frames cost no more than their bytes.
        self._unread = bytearray()
        # Read, and not yet given back as credit.
        self._owed = 0
        self._opened = self._read_ended = self._write_ended = False
        self._error: ServiceError | None = None
        self._changed = asyncio.Event()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def readable(self) -> bool:
        """Whether `read` would return, or raise, without waiting."""
        return bool(self._unread or self._read_ended or self._error)

    async def opened(self) -> None:
        await self._until(lambda: self._opened)

    async def read(self, most: int = MAX_CHUNK_BYTES) -> bytes:
        """The next bytes, or none at the end. What came before a break is still delivered."""
        await self._until(lambda: bool(self._unread) or self._read_ended)
        data = bytes(memoryview(self._unread)[:most])
        del self._unread[:most]
        self._owed += len(data)
        if self._owed >= self._window // 2 and not self._read_ended:
            self._send(wire.StreamFrame(credit=self._owed))
            self._owed = 0
        self._table.touch()
        return data

    async def write(self, data: bytes) -> None:
        """Waits while the other end is not reading. A cancelled write may have sent a part."""
        assert not self._write_ended
        sent = 0
        while sent < len(data):
            await self._until(lambda: self._credit > 0 and self._error is None)
            piece = data[sent : sent + min(self._credit, MAX_CHUNK_BYTES)]
            self._credit -= len(piece)
            sent += len(piece)
            self._send(wire.StreamFrame(data=piece))
            self._table.touch()

    def write_eof(self) -> None:
        """Half-closes: the other end reads to the end of what was written, and can still answer."""
        if not self._write_ended:
            self._write_ended = True
            self._send(wire.StreamFrame(end=True))

    def close(self) -> None:
        """Resets the stream, unless both directions have ended. Safe to repeat."""
        if not (self._read_ended and self._write_ended):
            self._send(wire.StreamFrame(reset=wire.Failure()))
        self.fail(ServiceError(Reason.UNAVAILABLE, "the stream into the sandbox is closed"))
        self._table.open.pop(self._id, None)

    def fail(self, error: ServiceError) -> None:
        self._error = self._error or error
        self._changed.set()

    def accept(self, frame: wire.StreamFrame) -> None:
        if self._error is not None:
            return
        flowing = self._opened and not self._read_ended
        match frame.WhichOneof("body"):
            case "opened" if not self._opened:
                self._opened = True
            case "data" if flowing and 0 < len(frame.data) <= self._free_window():
                self._unread += frame.data
            case "credit" if self._credit + frame.credit <= self._window:
                self._credit += frame.credit
            case "end" if flowing:
                self._read_ended = True
            case "reset":
                self._error = refusal(frame.reset)
            case _:
                raise GuestFault("the guest's agent broke the rules of a stream")
        self._changed.set()

    def _free_window(self) -> int:
        return self._window - len(self._unread) - self._owed

    async def _until(self, ready: Callable[[], bool]) -> None:
        while not ready():
            if error := self._error:
                raise ServiceError(error.reason, error.message, field=error.field)
            self._changed.clear()
            await self._changed.wait()

    def _send(self, frame: wire.StreamFrame) -> None:
        if self._error is None:
            frame.id = self._id
            self._table.send(frame)


class Streams:
    """The open streams of one channel, by id."""

    def __init__(self, send: Callable[[wire.StreamFrame], None], touch: Callable[[], None]) -> None:
        self.send = send
        self.touch = touch
        self.open: dict[int, Stream] = {}
        self._ids = itertools.count(1)

    def start(self, request: wire.Open) -> Stream:
        kind = request.WhichOneof("kind") or ""
        bounds = limits.STREAMS[kind]
        if sum(stream.kind == kind for stream in self.open.values()) >= bounds.most:
            raise ServiceError(
                Reason.RATE_LIMITED, f"the sandbox has {bounds.most} {bounds.name} open"
            )
        request.window = bounds.window_bytes
        stream_id = next(self._ids)
        stream = self.open[stream_id] = Stream(self, stream_id, request)
        self.send(wire.StreamFrame(id=stream_id, open=request))
        self.touch()
        return stream

    def accept(self, frame: wire.StreamFrame) -> None:
        # Frames that crossed our reset are for a stream that is gone.
        if stream := self.open.get(frame.id):
            stream.accept(frame)

    def fail_all(self, error: ServiceError) -> None:
        streams, self.open = self.open, {}
        for stream in streams.values():
            stream.fail(error)
