"""Byte streams: each relays between the worker and one socket, and ends with its conversation."""

import errno
import os
import select
import socket
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress

from sandmesh_guest import framing
from sandmesh_guest.agent.link import Link
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.v1 import agent_pb2 as wire

_LOOPBACKS = ("127.0.0.1", "::1")
_RESET_ON_CLOSE = struct.pack("ii", 1, 0)


def dial(port: int, own_address: str) -> Iterator[socket.socket]:
    """Yields a connection in progress to each address that a server here may listen on."""
    for address in filter(None, (*_LOOPBACKS, own_address)):
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        try:
            attempt = socket.socket(family, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        except OSError as error:
            if error.errno == errno.EAFNOSUPPORT:
                continue
            raise
        attempt.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if attempt.connect_ex((address, port)) in (0, errno.EINPROGRESS):
            yield attempt
        else:
            attempt.close()
    raise Refusal(wire.Failure.KIND_REFUSED, f"nothing listens on port {port} in the sandbox")


class Streams:
    """The open streams, by id.

    `connect` gives the sockets to try for a request, and raises if none is left.
    """

    def __init__(
        self, loop: Loop, link: Link, connect: Callable[[wire.Open], Iterator[socket.socket]]
    ) -> None:
        self.loop = loop
        self.link = link
        self.open: dict[int, _Stream] = {}
        self._connect = connect

    def receive(self, frame: wire.StreamFrame) -> None:
        if frame.HasField("open") and frame.id not in self.open:
            self.open[frame.id] = _Stream(self, frame, self._connect(frame.open))
        if stream := self.open.get(frame.id):
            stream.step(frame)

    def reset_all(self) -> None:
        for stream in list(self.open.values()):
            stream.close()


class _Stream:
    """Relays one socket in both directions, with credit-based flow control."""

    def __init__(
        self, owner: Streams, frame: wire.StreamFrame, candidates: Iterator[socket.socket]
    ) -> None:
        self._owner = owner
        self._id = frame.id
        self._window = self._credit = frame.open.window
        self._candidates = candidates
        self._socket: socket.socket | None = None
        self._connected = False
        self._events = 0
        self._unwritten = bytearray()
        # Written to the socket, and not yet given back as credit.
        self._owed = 0
        self._input_ended = self._input_shut = self._output_ended = False

    def step(self, frame: wire.StreamFrame | None = None) -> None:
        """Does all that can be done now, after a frame from the worker or news of the socket."""
        try:
            if frame is None:
                self._on_ready()
            else:
                self._accept(frame)
            if self._id in self._owner.open:
                self._write()
                self._adjust()
        except Refusal as refusal:
            self._fail(refusal.failure)
        except OSError as error:
            short = error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.EAGAIN)
            kind = wire.Failure.KIND_BUSY if short else wire.Failure.KIND_BROKEN
            self._fail(wire.Failure(kind=kind, message=os.strerror(error.errno or 0)))
        except Exception as error:
            self._fail(wire.Failure(message=f"the guest's agent failed: {error!r}"[:1000]))

    def close(self) -> None:
        if self._socket and not self._input_shut:
            # Reset the connection, or the server would take a cut request for a whole one.
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        self._drop_socket()
        self._owner.open.pop(self._id, None)

    def _accept(self, frame: wire.StreamFrame) -> None:
        match frame.WhichOneof("body"):
            case "open" if self._socket is None:
                self._socket = next(self._candidates)
            case "data":
                self._unwritten += frame.data
                if len(self._unwritten) > self._window:
                    raise Refusal(wire.Failure.KIND_BROKEN, "more data than the window allows")
            case "credit":
                self._credit += frame.credit
            case "end":
                self._input_ended = True
            case "reset":
                self.close()

    def _on_ready(self) -> None:
        assert self._socket is not None
        if self._connected:
            self._read(self._socket)
        elif self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) or _is_self_connected(
            self._socket
        ):
            self._drop_socket()
            self._socket = next(self._candidates)
        else:
            self._connected = True
            self._send(wire.StreamFrame(opened=True))

    def _read(self, source: socket.socket) -> None:
        with suppress(BlockingIOError):
            while self._credit and not self._output_ended:
                wanted = min(self._credit, framing.MAX_CHUNK_BYTES)
                data = source.recv(wanted)
                self._credit -= len(data)
                self._output_ended = not data
                self._send(wire.StreamFrame(data=data) if data else wire.StreamFrame(end=True))
                if len(data) < wanted:
                    return

    def _write(self) -> None:
        if self._socket is None or not self._connected:
            return
        if self._unwritten:
            try:
                count = self._socket.send(self._unwritten, socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return
            except ConnectionError:
                # The peer may have answered before it closed, and the answer is still to be read.
                if self._output_ended:
                    raise
                count = len(self._unwritten)
            del self._unwritten[:count]
            self._owed += count
            if self._owed >= self._window // 2:
                self._send(wire.StreamFrame(credit=self._owed))
                self._owed = 0
        if self._input_ended and not self._unwritten and not self._input_shut:
            self._input_shut = True
            with suppress(OSError):
                self._socket.shutdown(socket.SHUT_WR)

    def _adjust(self) -> None:
        assert self._socket is not None
        if self._input_shut and self._output_ended:
            self.close()
            return
        events = select.EPOLLOUT if self._unwritten or not self._connected else 0
        if self._connected and self._credit and not self._output_ended:
            events |= select.EPOLLIN
        if events != self._events:
            self._events = events
            if events:
                self._owner.loop.watch(self._socket.fileno(), events, self.step)
            else:
                self._owner.loop.ignore(self._socket.fileno())

    def _drop_socket(self) -> None:
        if self._socket is not None:
            self._owner.loop.close(self._socket.detach())
            self._socket, self._events = None, 0

    def _fail(self, failure: wire.Failure) -> None:
        self._send(wire.StreamFrame(reset=failure))
        self.close()

    def _send(self, frame: wire.StreamFrame) -> None:
        frame.id = self._id
        self._owner.link.send(wire.GuestFrame(stream=frame))


def _is_self_connected(attempt: socket.socket) -> bool:
    """Whether TCP connected a socket to itself, by picking the dialled port as its source."""
    return attempt.family != socket.AF_UNIX and attempt.getsockname() == attempt.getpeername()
