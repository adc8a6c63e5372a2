"""One command, from its start until the worker has stored its outcome and its tree is gone."""

import os
import select
import signal
import sys
import termios
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from fcntl import ioctl
from functools import partial

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.cgroups import Cgroup
from sandmesh_guest.agent.idempotency import RecentKeys
from sandmesh_guest.agent.link import Link
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.agent.spawn import Child, set_terminal_size
from sandmesh_guest.agent.stdin import Stdin
from sandmesh_guest.framing import MAX_CHUNK_BYTES
from sandmesh_guest.v1 import agent_pb2 as wire


class Process:
    """Relays a command's output, with flow control, and reports how it ended."""

    def __init__(
        self,
        start: wire.Start,
        child: Child,
        cgroup: Cgroup,
        loop: Loop,
        link: Link,
        window: Callable[[], int],
    ) -> None:
        self.id = start.process_id
        self.stdin = Stdin(loop, child.input, terminal=child.terminal)
        # None once the tree is gone.
        self.cgroup: Cgroup | None = cgroup
        # When `expire` is due, in running time.
        self.deadline = loop.now() + start.timeout_seconds if start.timeout_seconds else None
        self.ended: wire.Ended | None = None
        # False once the worker has stored everything, or has lost interest.
        self.wanted = True
        self._child = child
        self._loop = loop
        self._link = link
        self._window = window
        self._status: int | None = None
        self._timed_out = False
        self._signals = RecentKeys(limits.REMEMBERED_KEYS)
        # Each open output, and whether it is stderr.
        self._outputs = {descriptor: bool(index) for index, descriptor in enumerate(child.outputs)}
        self._reading = False
        self._size = 0
        # (end offset, cost, frame) of each piece that the worker has not acknowledged.
        self._unacknowledged: deque[tuple[int, int, wire.GuestFrame]] = deque()
        self._window_used = 0
        self.resend()

    @property
    def exited(self) -> bool:
        return self._status is not None

    def resend(self) -> None:
        """Sends the start, all unacknowledged output and any outcome, as after a reconnect."""
        child = self._child
        started = wire.Started(process_id=self.id, pid=child.pid, user=child.user, cwd=child.cwd)
        self._link.send(wire.GuestFrame(started=started))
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

    def kill(self) -> None:
        if self.cgroup:
            self.cgroup.kill()
        if not self.exited:
            # Root can move itself to another cgroup.
            os.kill(self._child.pid, signal.SIGKILL)
            self.deadline = None

    def signal(self, request: wire.Signal) -> None:
        if not self.exited and request.key not in self._signals:
            self._signals.add(request.key)
            with suppress(ProcessLookupError):
                os.killpg(os.getpgid(self._child.pid), request.number)

    def resize(self, size: wire.TerminalSize) -> None:
        if not self.exited and self._child.terminal:
            for descriptor in self._outputs:
                set_terminal_size(descriptor, size)

    def expire(self) -> None:
        """Handles the deadline: kills the command, or stops waiting for its killed tree."""
        if self.exited:
            self.finish()
        else:
            self._timed_out = True
            self.kill()

    def on_exit(self, status: int) -> None:
        self._status = status
        self.stdin.close()
        if self.cgroup and self.cgroup.killed:
            # The outcome of a kill means that the tree is gone, so it waits for that.
            self.deadline = self._loop.now() + limits.KILL_GRACE_SECONDS
        else:
            self.finish()

    def finish(self) -> None:
        """Sends what the process wrote before it exited, and then its outcome."""
        if self.ended is not None or self._status is None:
            return
        for descriptor in list(self._outputs):
            # Not until the end of the file: a child in the background may never close it.
            remaining = self._buffered(descriptor)
            while remaining > 0 and (count := self._read(descriptor)):
                remaining -= count
        self.deadline = None
        self.ended = ended = wire.Ended(process_id=self.id, output_size=self._size)
        code = os.waitstatus_to_exitcode(self._status)
        # A shell reports its killed child as 128 plus the signal.
        killed = code in (-signal.SIGKILL, 128 + signal.SIGKILL)
        if self._timed_out and killed:
            ended.timed_out = True
        elif killed and self.cgroup and not self.cgroup.killed and self.cgroup.ran_out_of_memory:
            ended.out_of_memory = True
        elif code < 0:
            ended.signal = -code
        else:
            ended.exit_code = code
        if self.wanted:
            self._link.send(wire.GuestFrame(ended=ended))
            # Before all cleaning up, for which no caller waits.
            self._link.flush()
        for descriptor in self._child.held:
            os.close(descriptor)
        self._adjust_reading()

    def _buffered(self, descriptor: int) -> int:
        if self._child.terminal:
            return limits.TERMINAL_BUFFER_BYTES
        return int.from_bytes(ioctl(descriptor, termios.FIONREAD, bytes(4)), sys.byteorder)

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
            stderr = self._outputs[descriptor]
            output = wire.Output(process_id=self.id, offset=self._size, stderr=stderr, data=data)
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
