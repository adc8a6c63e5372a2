"""An interpreter's process: starting it, hearing its statuses, and finding what it has started."""

import os
import re
import select
import signal
from collections.abc import Callable, Collection
from contextlib import suppress
from typing import NamedTuple

from sandmesh_guest.agent import accounts, limits
from sandmesh_guest.agent.cgroups import Cgroup, Cgroups
from sandmesh_guest.agent.identity import Identity
from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.agent.repls.dialect import Dialect
from sandmesh_guest.agent.repls.folder import Folder
from sandmesh_guest.agent.spawn import Child, spawn
from sandmesh_guest.system_files import read_file
from sandmesh_guest.v1 import agent_pb2 as wire

_STATUS = re.compile(rb"done-(\d{1,10}) (\d{1,3})\n")
_LONGEST_STATUS = 20


class Launcher(NamedTuple):
    """What starting an interpreter takes."""

    loop: Loop
    identity: Identity
    cgroups: Cgroups
    # By process id, what to call with the wait status.
    exits: dict[int, Callable[[int], None]]


class Interpreter:
    """One run of a shell or a kernel."""

    def __init__(
        self,
        launcher: Launcher,
        wanted: wire.Start,
        dialect: Dialect,
        folder: Folder,
        cgroup: Cgroup,
        on_status: Callable[[int, int], None],
    ) -> None:
        account = accounts.look_up(wanted.user or launcher.identity.user or "root")
        folder.make(account.uid, account.gid)
        arguments, greeting = dialect.set_up()
        self._child = child = _spawn_any(dialect, arguments, wanted, launcher.identity, cgroup)
        self.pid, self.user, self.cwd = child.pid, child.user, child.cwd
        # The sandbox's variables, as it was last given them.
        self.env = launcher.identity.env
        self.ready = False
        # The end of its own stderr, which says why it did not start.
        self.complaint = b""
        self._loop = launcher.loop
        self._cgroup = cgroup
        self._on_status = on_status
        self._unfinished = b""
        self._loop.watch(child.outputs[0], select.EPOLLIN, self._read_statuses)
        self._loop.watch(child.outputs[1], select.EPOLLIN, self._read_complaint)
        self.write(greeting)

    def write(self, line: bytes) -> None:
        assert self._child.input is not None
        # It is dead, or reads no more. Its exit or the call's deadline follows.
        with suppress(OSError):
            os.write(self._child.input, line)

    def look_at_cwd(self) -> None:
        with suppress(OSError):
            self.cwd = os.fsencode(os.readlink(f"/proc/{self.pid}/cwd")).decode(errors="replace")

    def started_since(self, earlier: Collection[int]) -> list[int]:
        """Lists the processes that a call has started: all but this, `earlier` and their own."""
        new = set(self._cgroup.processes()).difference(earlier, [self.pid])
        parents = {pid: _parent_of(pid) for pid in new}
        spared = set(earlier) - {self.pid}
        while more := {pid for pid in new if parents[pid] in spared}:
            new, spared = new - more, more
        return sorted(new)

    def close(self) -> None:
        """Closes its pipes, and hears no more of it."""
        child = self._child
        self._read_complaint()
        assert child.input is not None
        for descriptor in (*child.outputs, *child.held, child.input):
            self._loop.close(descriptor)

    def _read_statuses(self) -> None:
        heard = self._unfinished + _read(self._child.outputs[0])
        self._unfinished = heard.rpartition(b"\n")[2][-_LONGEST_STATUS:]
        for number, status in _STATUS.findall(heard):
            self._on_status(int(number), int(status) & 255)

    def _read_complaint(self) -> None:
        self.complaint = (self.complaint + _read(self._child.outputs[1]))[-limits.COMPLAINT_BYTES :]


def send_signal(pids: Collection[int], number: int) -> None:
    # Stopped first, so that no script runs its next command when its child dies.
    for each in (signal.SIGSTOP, number) if number == signal.SIGKILL else (number,):
        for pid in pids:
            with suppress(ProcessLookupError):
                os.kill(pid, each)


def _spawn_any(
    dialect: Dialect, arguments: list[str], wanted: wire.Start, identity: Identity, cgroup: Cgroup
) -> Child:
    for program in dialect.programs:
        own = dialect.options.get(os.path.basename(program), ())
        start = wire.Start(argv=[program, *own, *arguments], stdin=True)
        start.user, start.cwd = wanted.user, wanted.cwd
        try:
            return spawn(start, identity, cgroup.descriptor)
        except Refusal as refusal:
            if refusal.failure.kind != wire.Failure.KIND_BAD_PROGRAM:
                raise
    message = f"the sandbox has no {dialect.programs[0]}; {dialect.advice}"
    raise Refusal(wire.Failure.KIND_BAD_PROGRAM, message)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, 64 << 10)
    except BlockingIOError:
        return b""


def _parent_of(pid: int) -> int:
    fields = read_file(f"/proc/{pid}/stat").rpartition(b")")[2].split()
    return int(fields[1]) if fields else 0
