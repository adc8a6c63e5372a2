"""One command, from its start until the worker has stored its outcome and its tree is gone."""

import math
import os
import signal
from contextlib import suppress

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.cgroups import Cgroup
from sandmesh_guest.agent.idempotency import RecentKeys
from sandmesh_guest.agent.relay import Relay, Route
from sandmesh_guest.agent.spawn import Child, set_terminal_size
from sandmesh_guest.agent.stdin import Stdin
from sandmesh_guest.v1 import agent_pb2 as wire

# A shell reports its killed child as 128 plus the signal.
KILLED = (-signal.SIGKILL, 128 + signal.SIGKILL)


def ending_of(code: int) -> wire.Ended:
    """The outcome for an exit code, which is negative for a signal."""
    return wire.Ended(signal=-code) if code < 0 else wire.Ended(exit_code=code)


class Process(Relay):
    """A spawned command, with a cgroup of its own."""

    def __init__(self, start: wire.Start, child: Child, cgroup: Cgroup, route: Route) -> None:
        super().__init__(
            wire.Started(
                process_id=start.process_id, pid=child.pid, user=child.user, cwd=child.cwd
            ),
            route,
        )
        self.stdin = Stdin(route.loop, child.input, terminal=child.terminal)
        # None once the tree is gone.
        self.cgroup: Cgroup | None = cgroup
        self._time_limit = math.inf
        if start.timeout_seconds:
            self.deadline = self._time_limit = route.loop.now() + start.timeout_seconds
        self._spares_descendants = start.timeout_spares_descendants
        self._grace_seconds = 0.0 if child.terminal else start.output_grace_seconds
        # It has exited, and its outcome waits for what its descendants write.
        self._lingering = False
        self._child = child
        self._status: int | None = None
        self._timed_out = False
        self._signals = RecentKeys(limits.REMEMBERED_KEYS)
        self.read_from(child.outputs, child.held)

    @property
    def exited(self) -> bool:
        return self._status is not None

    @property
    def gone(self) -> bool:
        return self.cgroup is None

    def kill(self) -> None:
        if self.cgroup:
            self.cgroup.kill()
        # Root can move itself to another cgroup.
        self._kill_itself()

    def _kill_itself(self) -> None:
        if not self.exited:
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
        """Handles the deadline: kills the command, or stops waiting for its descendants."""
        if self.exited:
            self.finish()
            return
        self._timed_out = True
        if self._spares_descendants:
            self._kill_itself()
        else:
            self.kill()

    def on_exit(self, status: int) -> None:
        self._status = status
        self.stdin.close()
        if self.cgroup and self.cgroup.killed:
            # The outcome of a kill means that the tree is gone, so it waits for that.
            self.deadline = self._loop.now() + limits.KILL_GRACE_SECONDS
        elif self._grace_seconds and not self._timed_out and self.cgroup and self.cgroup.populated:
            self._lingering = True
            self._close_held()
            self._renew_grace()
        else:
            self.finish()

    def finish(self) -> None:
        """Sends what the process wrote before it exited, and then its outcome."""
        if self.ended is not None or self._status is None:
            return
        self._lingering = False
        code = os.waitstatus_to_exitcode(self._status)
        killed = code in KILLED
        if self._timed_out and killed:
            self.end(wire.Ended(timed_out=True))
        elif killed and self.cgroup and not self.cgroup.killed and self.cgroup.oom_kills:
            self.end(wire.Ended(out_of_memory=True))
        else:
            self.end(ending_of(code))

    def _renew_grace(self) -> None:
        self.deadline = min(self._loop.now() + self._grace_seconds, self._time_limit)

    def _read(self, descriptor: int) -> int:
        count = super()._read(descriptor)
        if self._lingering and not self._outputs:
            self.finish()
        elif self._lingering and count:
            self._renew_grace()
        return count

    def _buffered(self, descriptor: int) -> int:
        if self._child.terminal:
            return limits.TERMINAL_BUFFER_BYTES
        return super()._buffered(descriptor)
