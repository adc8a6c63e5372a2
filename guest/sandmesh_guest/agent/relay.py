"""Sends a command's start, output and outcome to the worker, until the worker has stored them."""

import os
import select
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.link import Link
from sandmesh_guest.agent.linux import unread_bytes
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.framing import MAX_CHUNK_BYTES
from sandmesh_guest.v1 import agent_pb2 as wire


class Route(NamedTuple):
    """The way to the worker, which all relays share."""

    loop: Loop
    link: Link
    # How many bytes each may have unacknowledged.
    window: Callable[[], int]


class Relay(ABC):
    """Relays output with flow control. A subclass says what runs, and how it is stopped."""

    def __init__(self, started: wire.Started, route: Route) -> None:
        self.id = started.process_id
        # When `expire` is due, in running time.
        self.deadline: float | None = None
        self.ended: wire.Ended | None = None
        # False once the worker has stored everything, or has lost interest.
        self.wanted = True
        self._started = started
        self._loop, self._link, self._window = route
        # Each open output, and its place among stdout, stderr and a cell's records.
        self._outputs: dict[int, int] = {}
        self._held: Sequence[int] = ()
        self._reading = False
        self._size = 0
        # (end offset, cost, frame) of each piece that the worker has not acknowledged.
        self._unacknowledged: deque[tuple[int, int, wire.GuestFrame]] = deque()
        self._window_used = 0
        self._link.send(wire.GuestFrame(started=started))

    @property
    @abstractmethod
    def gone(self) -> bool:
        """Whether nothing is left that a kill could reach."""

    @abstractmethod
    def kill(self) -> None: ...

    @abstractmethod
    def signal(self, request: wire.Signal) -> None: ...

    @abstractmethod
    def expire(self) -> None: ...

    def read_from(self, outputs: Sequence[int], held: Sequence[int]) -> None:
        """Takes over the outputs, and their writing ends, which it closes at the outcome."""
        self._outputs = {descriptor: index for index, descriptor in enumerate(outputs)}
        self._held, self._reading = held, False
        self._adjust_reading()

    def resend(self) -> None:
        """Sends the start, all unacknowledged output and any outcome, as after a reconnect."""
        self._link.send(wire.GuestFrame(started=self._started))
        for _, _, frame in self._unacknowledged:
            self._link.send(frame)
        if self.ended is not None:
            self._link.send(wire.GuestFrame(ended=self.ended))
        self._adjust_reading()

    def acknowledge(self, offset: int) -> None:
        """Drops the output up to `offset`, which the worker has stored."""
        while self._unacknowledged and self._unacknowledged[0][0] <= offset:
            self._window_used -= self._unacknowledged.popleft()[1]
        self._adjust_reading()

    def abandon(self) -> None:
        """Discards the output and outcome from now on. The command keeps running."""
        self.wanted = False
        self.acknowledge(self._size)

    def end(self, ended: wire.Ended) -> None:
        """Sends what has been written so far, and then the outcome."""
        for descriptor in list(self._outputs):
            # Not until the end of the file: a child in the background may never close it.
            remaining = self._buffered(descriptor)
            while remaining > 0 and (count := self._read(descriptor)):
                remaining -= count
        ended.process_id, ended.output_size = self.id, self._size
        self.ended, self.deadline = ended, None
        if self.wanted:
            self._link.send(wire.GuestFrame(ended=ended))
            # Before all cleaning up, for which no caller waits.
            self._link.flush()
        self._close_held()
        self._adjust_reading()

    def _close_held(self) -> None:
        held, self._held = self._held, ()
        for descriptor in held:
            os.close(descriptor)

    def _buffered(self, descriptor: int) -> int:
        return unread_bytes(descriptor)

    def _read(self, descriptor: int) -> int:
        try:
            data = os.read(descriptor, MAX_CHUNK_BYTES)
        except BlockingIOError:
            return 0
        except OSError:
            data = b""
        if not data:
            del self._outputs[descriptor]
            self._loop.close(descriptor)
        elif self.wanted and self.ended is None:
            place = self._outputs[descriptor]
            output = wire.Output(
                process_id=self.id,
                offset=self._size,
                stderr=place == 1,
                records=place == 2,
                data=data,
            )
            frame = wire.GuestFrame(output=output)
            cost = len(data) + limits.CHUNK_OVERHEAD_BYTES
            self._size += len(data)
            self._window_used += cost
            self._unacknowledged.append((self._size, cost, frame))
            self._link.send(frame)
            self._adjust_reading()
        return len(data)

    def _adjust_reading(self) -> None:
        """Reads output only while the window has space.

        After the outcome, output is read and dropped, so that children can go on writing.
        """
        reading = self.ended is not None or self._window_used < self._window()
        if reading != self._reading:
            self._reading = reading
            for descriptor in self._outputs:
                if reading:
                    self._loop.watch(descriptor, select.EPOLLIN, partial(self._read, descriptor))
                else:
                    self._loop.ignore(descriptor)
