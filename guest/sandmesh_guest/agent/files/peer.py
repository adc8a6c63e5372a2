"""Exchanges records with the worker, in the child of one file operation."""

import socket
from collections.abc import Iterator

from sandmesh_guest import records
from sandmesh_guest.framing import MAX_CHUNK_BYTES
from sandmesh_guest.records import Kind, Problem
from sandmesh_guest.v1.file_operations_pb2 import FileReply


class Abandoned(BaseException):
    """The worker has gone, or gave up before its commit. Nobody is left to tell."""


class Failed(Exception):
    """A file operation failed, for a reason that has no errno."""

    def __init__(self, problem: Problem, message: str) -> None:
        super().__init__(message)
        self.problem = problem


class Peer:
    """The buffered stream to the worker."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._incoming = connection.makefile("rb", buffering=MAX_CHUNK_BYTES)
        self._outgoing = bytearray()

    def reply(self, reply: FileReply) -> None:
        self._outgoing += records.encode(Kind.MESSAGE, reply.SerializeToString())
        self._flush()

    def send(self, data: bytes) -> None:
        if records.is_zeros(data):
            self.send_zeros(len(data))
            return
        self._outgoing += records.HEADER.pack(Kind.DATA, len(data))
        self._outgoing += data
        if len(self._outgoing) >= MAX_CHUNK_BYTES:
            self._flush()

    def send_zeros(self, count: int) -> None:
        for start in range(0, count, records.MAX_ZERO_BYTES):
            length = min(count - start, records.MAX_ZERO_BYTES)
            self._outgoing += records.HEADER.pack(Kind.ZEROS, length)
            if length >= MAX_CHUNK_BYTES:
                self._flush()

    def receive(self) -> Iterator[bytes | int]:
        """Yields uploaded content, and lengths of runs of zeros, until the worker commits."""
        self.reply(FileReply(ready=True))
        while True:
            kind, length = records.HEADER.unpack(self._read(records.HEADER.size))
            if kind == Kind.MESSAGE:
                return
            yield length if kind == Kind.ZEROS else self._read(length)

    def receive_message(self) -> None:
        """Takes one of the worker's empty messages, and leaves any other for `poll` to see."""
        size = records.HEADER.size
        try:
            if len(self.connection.recv(size, socket.MSG_WAITALL)) < size:
                raise Abandoned
        except OSError:
            raise Abandoned from None

    def _read(self, count: int) -> bytes:
        try:
            data = self._incoming.read(count)
        except OSError:
            raise Abandoned from None
        if len(data) < count:
            raise Abandoned
        return data

    def _flush(self) -> None:
        try:
            self.connection.sendall(self._outgoing, socket.MSG_NOSIGNAL)
        except OSError:
            raise Abandoned from None
        self._outgoing.clear()
