"""A command's input. A write is answered only when the command's pipe or terminal has taken it."""

import os
import select
import termios
from collections.abc import Callable

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.idempotency import RecentKeys
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.v1 import agent_pb2 as wire

Answer = Callable[[wire.Reply], None]


class _Write:
    """Input that is queued, and the callback that answers its request."""

    def __init__(self, data: bytes, close: bool, answer: Answer) -> None:
        self.data = data
        self.close = close
        self.answer = answer


class Stdin:
    """A bounded queue of writes to one command, deduplicated by their keys."""

    def __init__(self, loop: Loop, descriptor: int | None, *, terminal: bool) -> None:
        self._loop = loop
        self._descriptor = descriptor
        self._terminal = terminal
        self._queue: dict[bytes, _Write] = {}
        self._written = RecentKeys(limits.REMEMBERED_KEYS)
        self._mid_line = False

    def write(self, request: wire.Input, answer: Answer) -> None:
        if self._descriptor is None or request.key in self._written:
            answer(wire.Reply(input_closed=self._descriptor is None))
        elif request.key in self._queue:
            self._queue[request.key].answer = answer
        elif len(self._queue) >= limits.MAX_QUEUED_INPUTS:
            raise Refusal(wire.Failure.KIND_BUSY, "the process is not reading its input")
        else:
            data = request.data
            if data:
                self._mid_line = data[-1] not in b"\r\n"
            if request.close and self._terminal:
                # In mid-line, the first end-of-file key only sends the line.
                key = termios.tcgetattr(self._descriptor)[6][termios.VEOF]
                data += key * (1 + self._mid_line)
            self._queue[request.key] = _Write(data, request.close, answer)
            self._drain()

    def close(self) -> None:
        if self._descriptor is not None:
            self._loop.close(self._descriptor)
            self._descriptor = None
        for write in self._queue.values():
            write.answer(wire.Reply(input_closed=True))
        self._queue.clear()

    def _drain(self) -> None:
        while self._descriptor is not None:
            if not self._queue:
                self._loop.ignore(self._descriptor)
                return
            key, write = next(iter(self._queue.items()))
            try:
                while write.data:
                    write.data = write.data[os.write(self._descriptor, write.data) :]
            except BlockingIOError:
                self._loop.watch(self._descriptor, select.EPOLLOUT, self._drain)
                return
            except OSError:
                write.close = True
            if write.close:
                self.close()
            else:
                self._written.add(key)
                self._queue.pop(key).answer(wire.Reply())
