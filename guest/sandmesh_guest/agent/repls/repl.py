"""One shell or context: its queue of calls, and the interpreter that is replaced when it dies."""

import itertools
import os
import re
import signal
from collections import deque
from contextlib import suppress

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.cgroups import Cgroup
from sandmesh_guest.agent.identity import Variables
from sandmesh_guest.agent.linux import signal_main_thread
from sandmesh_guest.agent.process import KILLED, ending_of
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.agent.repls.call import Call
from sandmesh_guest.agent.repls.dialect import Changes, Dialect
from sandmesh_guest.agent.repls.folder import Folder
from sandmesh_guest.agent.repls.interpreter import Interpreter, Launcher, send_signal
from sandmesh_guest.kernels import RESULTS_VARIABLE
from sandmesh_guest.v1 import agent_pb2 as wire

# What a program or a library reads only as it starts.
_READ_AT_START = re.compile(
    r"(PYTHON|LD_|LC_|MPL|OPENBLAS|OMP_|MKL_|NPY_|NUMPY|PANDAS).*|PATH|HOME|LANG|TMPDIR"
    f"|{RESULTS_VARIABLE}"
)
_NOT_STARTED = 127


class Repl:
    """Runs calls in order. If one cannot be interrupted, its interpreter is killed."""

    def __init__(
        self, definition: wire.Repl, dialect: Dialect, folder: Folder, launcher: Launcher
    ) -> None:
        self._definition = wire.Repl()
        self._definition.CopyFrom(definition)
        self._dialect = dialect
        self._folder = folder
        self._launcher = launcher
        self._interpreter: Interpreter | None = None
        self._cgroup: Cgroup | None = None
        self._oom_kills = 0
        # Where the next interpreter starts.
        self._cwd = definition.cwd
        # The sandbox's variables, as last given to a shell that has saved its state.
        self._saved_env: Variables | None = None
        self._queue: deque[Call] = deque()
        self._running: Call | None = None
        self._numbers = itertools.count(1)
        self._number = 0
        # The processes that were there before the running call, which its timeout spares.
        self._earlier: list[int] = []
        # How the state was lost between calls, until a call has said so.
        self._untold_loss = ""
        self._only_warmed = False

    def describe(self) -> wire.Repl:
        described = wire.Repl(busy=bool(self._running or self._queue))
        described.MergeFrom(self._definition)
        return described

    def require_like(self, wanted: wire.Repl) -> None:
        for field in ("language", "user", "cwd"):
            has, asked = getattr(self._definition, field), getattr(wanted, field)
            if asked not in ("", has):
                kind = "context" if wanted.is_context else "shell"
                message = f"{kind} {wanted.name!r} exists with another {field}"
                message += f", {has!r}" * bool(has) + "; use another name, or delete it"
                raise Refusal(wire.Failure.KIND_REPL_DIFFERS, message)

    def launch(self) -> Interpreter:
        launcher = self._launcher
        self._cgroup = self._cgroup or launcher.cgroups.take()
        wanted = wire.Start(user=self._definition.user, cwd=self._cwd)
        try:
            self._interpreter = interpreter = Interpreter(
                launcher, wanted, self._dialect, self._folder, self._cgroup, self._on_status
            )
        except OSError as error:
            message = f"the {self._dialect.noun} cannot start: {error}"
            raise Refusal(wire.Failure.KIND_BUSY, message) from None
        except Refusal:
            if self._cwd == self._definition.cwd:
                raise
            # The last shell's directory is gone.
            self._cwd = self._definition.cwd
            return self.launch()
        if self._saved_env is not None:
            interpreter.env, self._saved_env = self._saved_env, None
        launcher.exits[interpreter.pid] = self._on_exit
        return interpreter

    def prepare_for(self, start: wire.Start) -> wire.Started:
        """Makes sure of an interpreter, and says where a call will run."""
        warmed = self._interpreter if self._only_warmed else None
        if warmed and any(map(_READ_AT_START.fullmatch, self._env_changes(warmed))):
            self._end_all("")
        self._only_warmed = start.warm_up
        interpreter = self._interpreter or self.launch()
        interpreter.look_at_cwd()
        return wire.Started(
            process_id=start.process_id,
            pid=interpreter.pid,
            user=interpreter.user,
            cwd=interpreter.cwd,
        )

    def submit(self, call: Call) -> None:
        if self._untold_loss:
            loss, self._untold_loss = self._untold_loss, ""
            return call.end(_not_run(loss))
        self._queue.append(call)
        ready = self._interpreter and self._interpreter.ready
        call.expire_after(call.start.timeout_seconds if ready else limits.REPL_START_SECONDS)
        return self._begin_next()

    def interrupt(self) -> None:
        """Does what Ctrl-C would to the call that runs, or that is about to."""
        if self._running:
            self.stop(self._running)
        elif self._queue:
            self._queue.popleft().end(wire.Ended(signal=signal.SIGINT))

    def restart(self) -> None:
        self._end_all(f"the {self._dialect.noun} was restarted")
        self._folder.remove()
        self.launch()

    def close(self) -> None:
        self._end_all(f"the {self._dialect.noun} was deleted")
        self._folder.remove()

    # These three are for `Call`.

    def stop(self, call: Call) -> None:
        """Interrupts a call, and again at each deadline until it has ended."""
        interpreter, dialect = self._interpreter, self._dialect
        if call is not self._running or interpreter is None:
            self._queue.remove(call)
            return call.end(call.verdict or wire.Ended(signal=signal.SIGINT))
        now = self._launcher.loop.now()
        patient = dialect.patient or call.verdict is None
        wait = limits.INTERRUPT_PATIENCE_SECONDS if patient else limits.INTERRUPT_EVERY_SECONDS
        if call.follow_ups:
            interpreter.write(call.follow_ups.pop())
            return call.expire_after(limits.INTERRUPT_EVERY_SECONDS if call.follow_ups else wait)
        gently = patient and call.interrupt_time is None
        if call.interrupt_time is None:
            call.interrupt_time = now
        elif now - call.interrupt_time >= limits.INTERRUPT_GRACE_SECONDS:
            if call.verdict is None:
                # A mere interrupt never costs the state, and leaves the call its timeout.
                call.interrupt_time = None
                return call.expire_after(call.start.timeout_seconds)
            send_signal([interpreter.pid], signal.SIGKILL)
        # /run may be full.
        with suppress(OSError):
            call.follow_ups = dialect.interrupt(self._number)
        call.expire_after(limits.INTERRUPT_EVERY_SECONDS if call.follow_ups else wait)
        for number in dialect.signals:
            signal_main_thread(interpreter.pid, number)
        started = interpreter.started_since(self._earlier)
        return send_signal(started, signal.SIGINT if gently else signal.SIGKILL)

    def on_deadline(self, call: Call) -> None:
        if self._interpreter and not self._interpreter.ready:
            return self._fail_start(f"it was not ready after {limits.REPL_START_SECONDS} seconds")
        if call.interrupt_time is None:
            call.verdict = wire.Ended(timed_out=True)
            if self._running and call is not self._running:
                noun, other = self._dialect.noun, self._running.id
                call.verdict.message = f"it never began, since the {noun} is busy with {other}"
        return self.stop(call)

    def send_signal(self, call: Call, number: int) -> None:
        if number == signal.SIGINT:
            self.stop(call)
        elif number in (signal.SIGTERM, signal.SIGKILL):
            call.kill()
        elif call is self._running and self._interpreter:
            send_signal(self._interpreter.started_since(self._earlier), number)

    def _begin_next(self) -> None:
        interpreter = self._interpreter
        while self._queue and not self._running and interpreter and interpreter.ready:
            call, self._number = self._queue.popleft(), next(self._numbers)
            changes, hostname = self._env_changes(interpreter), self._launcher.identity.hostname
            try:
                line = self._dialect.request(self._number, call.start, changes, hostname)
                call.read_from(*self._folder.open_pipes(self._pipe_names()))
            except OSError as error:
                self._discard_files()
                message = f"it cannot be written to /run: {error.strerror}"
                call.end(wire.Ended(exit_code=_NOT_STARTED, message=message))
                continue
            assert self._cgroup
            self._running, self._earlier = call, self._cgroup.processes()
            interpreter.env = self._launcher.identity.env
            call.expire_after(call.start.timeout_seconds)
            interpreter.write(line)

    def _env_changes(self, interpreter: Interpreter) -> Changes:
        """How the sandbox's variables differ from those of an interpreter that is older than it."""
        if interpreter.env is self._launcher.identity.env:
            return {}
        had, wanted = dict(interpreter.env), dict(self._launcher.identity.env)
        return {
            name: wanted.get(name) for name in had | wanted if had.get(name) != wanted.get(name)
        }

    def _pipe_names(self) -> list[str]:
        return [f"{self._number}.{index}" for index in range(self._dialect.pipes)]

    def _discard_files(self) -> None:
        self._folder.discard(str(self._number), *self._pipe_names())

    def _on_status(self, number: int, status: int) -> None:
        interpreter = self._interpreter
        if interpreter and not interpreter.ready:
            # A timeout does not count the start.
            interpreter.ready = True
            for call in self._queue:
                call.expire_after(call.start.timeout_seconds)
        elif interpreter and self._running and number == self._number:
            if self._running.verdict is not None:
                send_signal(interpreter.started_since(self._earlier), signal.SIGKILL)
            self._finish(self._ending(status), status)
        self._begin_next()

    def _ending(self, code: int) -> wire.Ended:
        if code in KILLED and self._cgroup:
            before, self._oom_kills = self._oom_kills, self._cgroup.oom_kills
            if self._oom_kills > before:
                return wire.Ended(out_of_memory=True)
        return ending_of(code)

    def _finish(self, ended: wire.Ended, status: int, loss: str = "") -> None:
        call, self._running = self._running, None
        if call:
            ended = ended if call.verdict is None else call.verdict
            ended.state_lost, ended.message = bool(loss), loss
            call.end(ended)
            self._dialect.finish(status)
            self._discard_files()

    def _on_exit(self, wait_status: int) -> None:
        interpreter, noun = self._interpreter, self._dialect.noun
        assert interpreter
        code = os.waitstatus_to_exitcode(wait_status)
        ended, call = self._ending(code), self._running
        if call and call.verdict is not None and call.interrupt_time is not None:
            how = "did not stop when it was interrupted, and was killed"
        elif ended.out_of_memory:
            how = "ran out of memory"
        else:
            how = f"was ended by signal {-code}" if code < 0 else f"exited with status {code}"
        interpreter.close()
        self._interpreter = None
        if not interpreter.ready:
            lines = interpreter.complaint.decode(errors="replace").strip().splitlines()
            return self._fail_start(lines[-1] if lines else f"it {how}")
        loss = "" if self._dialect.saved_state() else f"the {noun} {how}, and its state is lost"
        self._saved_env = None if loss else interpreter.env
        if noun == "shell":
            # What it started in the background lives on, as after a command.
            self._cwd = interpreter.cwd
        else:
            self._retire_cgroup()
        if not call and not self._queue and not self._only_warmed:
            self._untold_loss = loss
        self._finish(ended, code & 255, loss)
        if loss:
            # They were sent to the state that is gone.
            self._end_queue(_not_run(loss))
        elif self._queue:
            try:
                self.launch()
            except Refusal as refusal:
                return self._fail_start(refusal.failure.message)
            for waiting in self._queue:
                waiting.expire_after(limits.REPL_START_SECONDS)
        return None

    def _fail_start(self, cause: str) -> None:
        message = f"the {self._dialect.noun} did not start: {cause}"
        self._end_queue(wire.Ended(exit_code=_NOT_STARTED, message=message))
        self._end_all("")

    def _end_all(self, loss: str) -> None:
        """Kills the interpreter with all that it has started, and ends every call."""
        if interpreter := self._interpreter:
            del self._launcher.exits[interpreter.pid]
            send_signal([interpreter.pid], signal.SIGKILL)
            interpreter.close()
        self._interpreter, self._untold_loss, self._cwd = None, "", self._definition.cwd
        self._saved_env = None
        self._retire_cgroup()
        self._finish(wire.Ended(signal=signal.SIGKILL), 0, loss)
        self._end_queue(_not_run(loss))

    def _end_queue(self, ended: wire.Ended) -> None:
        while self._queue:
            own = wire.Ended()
            own.CopyFrom(ended)
            self._queue.popleft().end(own)

    def _retire_cgroup(self) -> None:
        if self._cgroup:
            self._launcher.cgroups.retire(self._cgroup)
        self._cgroup, self._oom_kills = None, 0


def _not_run(loss: str) -> wire.Ended:
    return wire.Ended(not_run=True, state_lost=True, message=f"it did not run: {loss}")
