"""Shells and kernels: interpreters that stay running, and take one call at a time.

Each call has pipes of its own for its output, and the interpreter reports its status on another.
So nothing that a call prints can pass for a status, or for a later call's output.
"""

import itertools
from collections.abc import Callable

from sandmesh_guest.agent import limits
from sandmesh_guest.agent.idempotency import RecentKeys
from sandmesh_guest.agent.refusal import Refusal
from sandmesh_guest.agent.relay import Relay, Route
from sandmesh_guest.agent.repls.call import Call
from sandmesh_guest.agent.repls.dialect import Dialect
from sandmesh_guest.agent.repls.folder import Folder
from sandmesh_guest.agent.repls.interpreter import Launcher
from sandmesh_guest.agent.repls.kernel import JavaScriptKernel, PythonKernel, TypeScriptKernel
from sandmesh_guest.agent.repls.repl import Repl
from sandmesh_guest.agent.repls.shell import Shell
from sandmesh_guest.kernels import USER_VARIABLE
from sandmesh_guest.v1 import agent_pb2 as wire

_DIALECTS: dict[str, Callable[[Folder], Dialect]] = {
    "python": PythonKernel,
    "javascript": JavaScriptKernel,
    "typescript": TypeScriptKernel,
    "bash": Shell,
}


class Repls:
    """The sandbox's shells and contexts, by name."""

    def __init__(self, launcher: Launcher, route: Route, on_end: Callable[[Relay], None]) -> None:
        self._launcher = launcher
        self._route = route
        self._on_end = on_end
        self._repls: dict[tuple[bool, str], Repl] = {}
        self._numbers = itertools.count(1)
        self._changes = RecentKeys(limits.REMEMBERED_KEYS)

    def call(self, start: wire.Start) -> Call:
        """Queues a call. Its shell or context is made if it does not exist."""
        repl = self._ensure(start.repl)
        started = repl.prepare_for(start)
        call = Call(start, started, self._route, repl, self._on_end)
        repl.submit(call)
        return call

    def manage(self, request: wire.ManageRepl) -> wire.Reply:
        wanted = request.repl
        if request.action == request.ACTION_LIST:
            repls = (repl for key, repl in self._repls.items() if key[0] == wanted.is_context)
            return wire.Reply(repls=[repl.describe() for repl in repls])
        if request.action == request.ACTION_CREATE:
            return wire.Reply(repls=[self._ensure(wanted).describe()])
        if request.key in self._changes:
            return wire.Reply()
        key = wanted.is_context, wanted.name
        if repl := self._repls.get(key):
            if request.action == request.ACTION_INTERRUPT:
                repl.interrupt()
            elif request.action == request.ACTION_RESTART:
                repl.restart()
            else:
                self._repls.pop(key).close()
        elif request.action != request.ACTION_DELETE and wanted.name not in _DIALECTS:
            raise Refusal(wire.Failure.KIND_NO_SUCH_REPL, f"there is no context {wanted.name!r}")
        self._changes.add(request.key)
        return wire.Reply()

    def _ensure(self, wanted: wire.Repl) -> Repl:
        key = wanted.is_context, wanted.name
        if repl := self._repls.get(key):
            repl.require_like(wanted)
            return repl
        if len(self._repls) >= limits.MAX_REPLS:
            message = f"a sandbox has at most {limits.MAX_REPLS} shells and contexts; delete one"
            raise Refusal(wire.Failure.KIND_BUSY, message)
        wanted.language = wanted.language or "python"
        if wanted.language not in _DIALECTS:
            message = "the sandbox's agent is too old"
            raise Refusal(wire.Failure.KIND_UNSUPPORTED, message)
        if wanted.is_context and not wanted.user:
            wanted.user = dict(self._launcher.identity.env).get(USER_VARIABLE, "")
        folder = Folder(next(self._numbers))
        repl = Repl(wanted, _DIALECTS[wanted.language](folder), folder, self._launcher)
        try:
            repl.launch()
        except BaseException:
            repl.close()
            raise
        self._repls[key] = repl
        return repl
