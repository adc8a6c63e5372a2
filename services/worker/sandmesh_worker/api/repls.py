"""The data plane: shells, and cells with their contexts. The gateway has authorised each call."""

from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from contextlib import aclosing

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import cells_pb2, cells_pb2_grpc, shells_pb2, shells_pb2_grpc
from sandmesh.v1.cells_pb2 import CellEvent
from sandmesh.v1.processes_pb2 import OutputEvent, Process
from sandmesh_common import commands as checks
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import Context
from sandmesh_guest.v1.agent_pb2 import ManageRepl, Repl
from sandmesh_worker.api import starts
from sandmesh_worker.guest import repls
from sandmesh_worker.guest.cell_events import CellEvents
from sandmesh_worker.sandbox import commands
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.sandbox.registry import Registry


class _Servicer:
    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def _sandbox(self, context: Context) -> Sandbox:
        return self._registry.get(starts.attachment_of(context).sandbox_id)

    async def _manage(
        self,
        context: Context,
        action: ManageRepl.Action.ValueType,
        repl: Repl,
        request_id: str = "",
    ) -> Sequence[Repl]:
        fields.check_text(request_id, fields.MAX_REQUEST_ID_LENGTH, "request_id")
        if action != ManageRepl.ACTION_LIST:
            fields.check_name(repl.name, "name")
        sandbox = self._sandbox(context)
        await commands.until_ready(sandbox)
        async with sandbox.calling() as agent:
            # A fork copies the keys that its parent's agent has seen.
            key = request_id and f"{sandbox.id} {request_id}"
            return await agent.manage_repl(ManageRepl(action=action, repl=repl), key)


class ShellServicer(_Servicer, shells_pb2_grpc.ShellServiceServicer):
    """Serves the shells of a session's sandbox."""

    async def RunShell(
        self, request: shells_pb2.RunShellRequest, context: Context
    ) -> AsyncIterator[OutputEvent]:
        fields.check_name(request.name, "name")
        checks.check_code(request.command, "command")
        checks.check_user_and_cwd(request.user, request.cwd, "")
        process = repls.shell_call(request.name, request.command)
        process.user, process.cwd = request.user, request.cwd
        if request.HasField("timeout"):
            process.timeout.CopyFrom(checks.checked_timeout(request.timeout, "timeout"))
        attachment = starts.attachment_of(context)
        sandbox = self._registry.get(attachment.sandbox_id)
        async with aclosing(starts.run(sandbox, attachment, request, process)) as events:
            async for event in events:
                yield event

    async def ListShells(
        self, request: shells_pb2.ListShellsRequest, context: Context
    ) -> shells_pb2.ListShellsResponse:
        found = await self._manage(context, ManageRepl.ACTION_LIST, Repl())
        return shells_pb2.ListShellsResponse(
            shells=[
                shells_pb2.Shell(name=each.name, user=each.user, cwd=each.cwd, busy=each.busy)
                for each in found
            ]
        )

    async def DeleteShell(self, request: shells_pb2.DeleteShellRequest, context: Context) -> Empty:
        shell = Repl(name=request.name)
        await self._manage(context, ManageRepl.ACTION_DELETE, shell, request.request_id)
        return Empty()


class CellServicer(_Servicer, cells_pb2_grpc.CellServiceServicer):
    """Serves the cells and contexts of a session's sandbox."""

    async def RunCode(
        self, request: cells_pb2.RunCodeRequest, context: Context
    ) -> AsyncIterator[CellEvent]:
        if request.context:
            fields.check_name(request.context, "context")
        checks.check_code(request.code, "code")
        fields.check_env(request.env, "env")
        language = _language_of(request.context, request.language, "language")
        process = repls.cell(request.code, request.context, language)
        process.env.update(request.env)
        if request.HasField("timeout"):
            process.timeout.CopyFrom(checks.checked_timeout(request.timeout, "timeout"))
        attachment = starts.attachment_of(context)
        sandbox = self._registry.get(attachment.sandbox_id)
        started = await starts.start_once(sandbox, attachment, request, process)
        first = CellEvent(started=started, offset=request.offset)
        if request.detach:
            yield first
            return
        async with aclosing(_open_cell(sandbox, started, request.offset)) as events:
            yield first
            async for event in events:
                yield event

    async def ReadCell(
        self, request: cells_pb2.ReadCellRequest, context: Context
    ) -> AsyncIterator[CellEvent]:
        sandbox = self._sandbox(context)
        process = sandbox.processes.get(request.process_id)
        if not process.context:
            raise fields.invalid("process_id", "is not a cell; read its output instead")
        async with aclosing(_open_cell(sandbox, process, request.offset)) as events:
            async for event in events:
                yield event

    async def CreateContext(
        self, request: cells_pb2.CreateContextRequest, context: Context
    ) -> cells_pb2.Context:
        asked = request.context
        fields.check_name(asked.name, "context.name")
        checks.check_user_and_cwd(asked.user, asked.cwd, "context.")
        wanted = Repl(name=asked.name, is_context=True, user=asked.user, cwd=asked.cwd)
        wanted.language = _language_of(asked.name, asked.language, "context.language") or "python"
        made = await self._manage(context, ManageRepl.ACTION_CREATE, wanted)
        return _context_of(made[0] if made else wanted)

    async def ListContexts(
        self, request: cells_pb2.ListContextsRequest, context: Context
    ) -> cells_pb2.ListContextsResponse:
        found = await self._manage(context, ManageRepl.ACTION_LIST, Repl(is_context=True))
        return cells_pb2.ListContextsResponse(contexts=map(_context_of, found))

    async def InterruptContext(
        self, request: cells_pb2.InterruptContextRequest, context: Context
    ) -> Empty:
        repl = Repl(name=request.name, is_context=True)
        await self._manage(context, ManageRepl.ACTION_INTERRUPT, repl, request.request_id)
        return Empty()

    async def RestartContext(
        self, request: cells_pb2.RestartContextRequest, context: Context
    ) -> Empty:
        repl = Repl(name=request.name, is_context=True)
        await self._manage(context, ManageRepl.ACTION_RESTART, repl, request.request_id)
        return Empty()

    async def DeleteContext(
        self, request: cells_pb2.DeleteContextRequest, context: Context
    ) -> Empty:
        repl = Repl(name=request.name, is_context=True)
        await self._manage(context, ManageRepl.ACTION_DELETE, repl, request.request_id)
        return Empty()


def _language_of(context: str, language: str, field: str) -> str:
    """The language that a request asks for. Empty leaves it to the context."""
    if language and language not in repls.LANGUAGES:
        known = ", ".join(repls.LANGUAGES)
        raise fields.invalid(field, f"must be one of {known}, not {fields.quoted(language)}")
    if context not in repls.LANGUAGES:
        return language
    if language not in ("", context):
        raise fields.invalid(field, f"must be {context} in the context of that name")
    return context


def _context_of(repl: Repl) -> cells_pb2.Context:
    return cells_pb2.Context(
        name=repl.name, language=repl.language, user=repl.user, cwd=repl.cwd, busy=repl.busy
    )


def _open_cell(sandbox: Sandbox, process: Process, offset: int) -> AsyncGenerator[CellEvent, None]:
    """Opens a cell's events, or raises at once."""
    if not 0 <= offset <= process.output_size:
        message = f"offset must be from 0 to {process.output_size}, the end of the output so far"
        raise ServiceError(Reason.OUT_OF_RANGE, message, field="offset")
    output = starts.open_output(sandbox, process.id, 0, follow=True)

    async def decode() -> AsyncGenerator[CellEvent, None]:
        events = CellEvents(process, offset)
        async with aclosing(output):
            async for each in output:
                for event in events.feed(each):
                    yield event

    return decode()
