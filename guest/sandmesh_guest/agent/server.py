"""Answers the worker, and keeps the table of processes."""

import os
import socket
from collections.abc import Callable, Iterator
from functools import partial

from sandmesh_guest import framing
from sandmesh_guest.agent import limits
from sandmesh_guest.agent.cgroups import Cgroups
from sandmesh_guest.agent.disk import Disk
from sandmesh_guest.agent.files import FileOperations
from sandmesh_guest.agent.idempotency import RecentKeys
from sandmesh_guest.agent.identity import Identity, set_clock
from sandmesh_guest.agent.link import Link
from sandmesh_guest.agent.loop import Loop, guarded
from sandmesh_guest.agent.process import Process
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.agent.relay import Relay, Route
from sandmesh_guest.agent.repls import Repls
from sandmesh_guest.agent.repls.interpreter import Launcher
from sandmesh_guest.agent.spawn import spawn
from sandmesh_guest.agent.stdin import Answer
from sandmesh_guest.agent.streams import Streams, dial
from sandmesh_guest.v1 import agent_pb2 as wire


class Server:
    """Dispatches the worker's frames to processes, streams and the sandbox's identity."""

    def __init__(self, loop: Loop, identity: Identity, cgroups: Cgroups, disk: Disk) -> None:
        self.link = Link(loop, self._receive)
        self._loop = loop
        self._identity = identity
        self._cgroups = cgroups
        self._processes: dict[str, Relay] = {}
        # By process id, what to call with a child's wait status.
        self._exits: dict[int, Callable[[int], None]] = {}
        self._route = Route(loop, self.link, self._window)
        launcher = Launcher(loop, identity, cgroups, self._exits)
        self._repls = Repls(launcher, self._route, self._forget_if_done)
        self._started = RecentKeys(limits.REMEMBERED_STARTS)
        self._files = FileOperations(identity, cgroups)
        self._disk = disk
        self._streams = Streams(loop, self.link, self._connect)
        self.needs_ticks = False

    def tick(self) -> None:
        """Expires overdue processes and flushes the link, after each iteration of the loop."""
        timed = [process for process in self._processes.values() if process.deadline is not None]
        if timed:
            now = self._loop.now()
            for process in timed:
                if process.deadline is not None and process.deadline <= now:
                    guarded(process.expire)
        self.needs_ticks = bool(timed)
        self.link.flush()

    def reap(self) -> None:
        """Collects commands, and the orphans that fall to process 1."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            if on_exit := self._exits.pop(pid, None):
                guarded(partial(on_exit, status))
        self._cgroups.remove_retired()
        for process in [each for each in self._processes.values() if isinstance(each, Process)]:
            if process.exited and process.cgroup and not process.cgroup.populated:
                process.finish()
                self._cgroups.release(process.cgroup)
                process.cgroup = None
                self._forget_if_done(process)

    def _receive(self, frame: wire.HostFrame) -> None:
        match frame.WhichOneof("body"):
            case "hello":
                self._greet(frame.hello)
            case "acknowledgement":
                self._acknowledge(frame.acknowledgement)
            case "stream":
                self._streams.receive(frame.stream)
                if frame.stream.HasField("open"):
                    self.link.end_turn()
            case "request":
                answer = partial(self._answer, self.link.conversation, frame.request.id)
                try:
                    self._serve(frame.request, answer)
                except Refusal as refusal:
                    answer(wire.Reply(failure=refusal.failure))
                except Exception as error:
                    message = f"the guest's agent failed: {error!r}"[:1000]
                    answer(wire.Reply(failure=wire.Failure(message=message)))
                if frame.request.WhichOneof("body") in ("start", "call"):
                    self.link.end_turn()

    def _greet(self, hello: wire.Hello) -> None:
        self._streams.reset_all()
        unknown = [name for name in hello.offsets if name not in self._processes]
        version = min(hello.version, framing.VERSION)
        self.link.greet(
            wire.Welcome(version=version, nonce=hello.nonce, unknown_process_ids=unknown)
        )
        for process in list(self._processes.values()):
            if process.id in hello.offsets:
                process.acknowledge(hello.offsets[process.id])
                process.resend()
            else:
                process.abandon()
                self._forget_if_done(process)

    def _acknowledge(self, acknowledgement: wire.Acknowledgement) -> None:
        if process := self._processes.get(acknowledgement.process_id):
            process.acknowledge(acknowledgement.offset)
            if acknowledgement.resend:
                process.resend()
            if acknowledgement.ended:
                process.abandon()
                self._forget_if_done(process)

    def _answer(self, conversation: int, request_id: int, reply: wire.Reply) -> None:
        if conversation == self.link.conversation:
            reply.id = request_id
            self.link.send(wire.GuestFrame(reply=reply))

    def _serve(self, request: wire.Request, answer: Answer) -> None:
        match request.WhichOneof("body"):
            case "start":
                self._start(request.start)
            case "call":
                self._call(request.call)
            case "manage_repl":
                return answer(self._repls.manage(request.manage_repl))
            case "prepare":
                self._disk.thaw()
                self._identity.apply(request.prepare)
                answer(wire.Reply())
                # Reply before writing the names: a failure there would not change the reply.
                self.link.flush()
                return self._identity.write_names()
            case "set_clock":
                self._disk.thaw()
                set_clock(request.set_clock.unix_nanos)
            case "flush":
                return self._disk.flush(lambda: answer(wire.Reply()), freeze=request.flush.freeze)
            case "input":
                if isinstance(target := self._processes.get(request.input.process_id), Process):
                    return target.stdin.write(request.input, answer)
                return answer(wire.Reply(input_closed=True))
            case "kill":
                if process := self._processes.get(request.kill.process_id):
                    process.kill()
            case "signal":
                if process := self._processes.get(request.signal.process_id):
                    process.signal(request.signal)
            case "resize":
                if isinstance(target := self._processes.get(request.resize.process_id), Process):
                    target.resize(request.resize.terminal)
            case None:
                raise Refusal(wire.Failure.KIND_UNSUPPORTED, "the sandbox's agent is too old")
        return answer(wire.Reply())

    def _start(self, start: wire.Start) -> None:
        if self._has_started(start):
            return
        cgroup = self._cgroups.take()
        try:
            child = spawn(start, self._identity, cgroup.descriptor)
        except BaseException:
            self._cgroups.release(cgroup)
            raise
        process = Process(start, child, cgroup, self._route)
        self._processes[process.id] = process
        self._exits[child.pid] = process.on_exit
        self._started.add(process.id)

    def _call(self, start: wire.Start) -> None:
        if not self._has_started(start):
            self._processes[start.process_id] = self._repls.call(start)
            self._started.add(start.process_id)

    def _has_started(self, start: wire.Start) -> bool:
        return start.process_id in self._processes or start.process_id in self._started

    def _connect(self, request: wire.Open) -> Iterator[socket.socket]:
        match request.WhichOneof("kind"):
            case "dial":
                yield from dial(request.dial.port, self._identity.address)
            case "file":
                yield self._files.start(request.file)
        raise Refusal(wire.Failure.KIND_UNSUPPORTED, "the sandbox's agent is too old")

    def _window(self) -> int:
        share = limits.TOTAL_WINDOW_BYTES // (len(self._exits) or 1)
        return max(limits.MIN_WINDOW_BYTES, min(share, limits.MAX_WINDOW_BYTES))

    def _forget_if_done(self, process: Relay) -> None:
        if not process.wanted and process.gone:
            self._processes.pop(process.id, None)
