"""The data plane: runs commands and attaches to them. The gateway has authorised each call."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import processes_pb2, processes_pb2_grpc
from sandmesh.v1.permissions_pb2 import SESSION_KIND_SANDBOX
from sandmesh_common import fields
from sandmesh_common.commands import checked_process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.rpc import Context
from sandmesh_worker.api import starts
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.sandbox.registry import Registry
from sandmesh_worker.storage.records import State


class ProcessSessionServicer(processes_pb2_grpc.ProcessSessionServiceServicer):
    """Serves commands, and their output, input and signals, in the sandbox of a session."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def RunProcess(
        self, request: processes_pb2.RunProcessRequest, context: Context
    ) -> AsyncIterator[processes_pb2.OutputEvent]:
        attachment = starts.attachment_of(context)
        sandbox = self._registry.get(attachment.sandbox_id)
        process = checked_process(request.process)
        async with aclosing(starts.run(sandbox, attachment, request, process)) as events:
            async for event in events:
                yield event

    async def FindProcess(
        self, request: processes_pb2.FindProcessRequest, context: Context
    ) -> processes_pb2.Process:
        sandbox = self._registry.get(starts.attachment_of(context).sandbox_id)
        if sandbox.record.state is not State.RUNNING:
            raise sandbox.wrong_state()
        since = time.time_ns() - request.ended_within.ToNanoseconds()
        records = sandbox.processes.running()
        if request.HasField("ended_within"):
            records = [*sandbox.processes.ended_since(since), *records]
        field = "tag" if request.tag else "pid"
        wanted = getattr(request, field)
        for record in reversed(records):
            if record.confirmed and getattr(record.process, field) == wanted:
                return sandbox.processes.get(record.id)
        message = f"no running command has the {field} {wanted!r:.300}"
        raise ServiceError(Reason.NOT_FOUND, message, field=field)

    async def ReadOutput(
        self, request: processes_pb2.ReadOutputRequest, context: Context
    ) -> AsyncIterator[processes_pb2.OutputEvent]:
        sandbox, process_id = self._attached(context, request.process_id)
        events = starts.open_output(
            sandbox, process_id, request.offset, follow=not request.no_follow
        )
        async with aclosing(events):
            async for event in events:
                yield event

    async def WriteInput(
        self, request: processes_pb2.WriteInputRequest, context: Context
    ) -> processes_pb2.WriteInputResponse:
        sandbox, process_id = self._attached(context, request.process_id)
        if sandbox.processes.get(process_id).HasField("outcome"):
            return processes_pb2.WriteInputResponse(closed=True)
        async with sandbox.calling() as agent:
            closed = await agent.write_input(
                process_id, request.data, close=request.close, request_id=request.request_id
            )
        return processes_pb2.WriteInputResponse(closed=closed)

    async def KillProcess(
        self, request: processes_pb2.KillProcessRequest, context: Context
    ) -> Empty:
        sandbox, process_id = self._attached(context, request.process_id)
        if sandbox.processes.get(process_id).outcome.kind != processes_pb2.Outcome.KIND_LOST:
            async with sandbox.calling() as agent:
                await agent.kill(process_id)
        return Empty()

    async def SignalProcess(
        self, request: processes_pb2.SignalProcessRequest, context: Context
    ) -> Empty:
        sandbox, process_id = self._attached(context, request.process_id)
        async with sandbox.calling() as agent:
            await agent.signal(process_id, request.signal, request_id=request.request_id)
        return Empty()

    async def ResizeTerminal(
        self, request: processes_pb2.ResizeTerminalRequest, context: Context
    ) -> Empty:
        sandbox, process_id = self._attached(context, request.process_id)
        async with sandbox.calling() as agent:
            await agent.resize(process_id, request.terminal)
        return Empty()

    def _attached(self, context: Context, process_id: str) -> tuple[Sandbox, str]:
        """Finds the session's sandbox, and the process that the session or the request names."""
        attachment = starts.attachment_of(context)
        if attachment.kind == SESSION_KIND_SANDBOX:
            if not is_id(process_id, "prc"):
                raise fields.invalid("process_id", "must be a process's id, with a sandbox session")
        elif process_id in ("", attachment.process_id):
            process_id = attachment.process_id
        else:
            message = "the token is for another process"
            raise ServiceError(Reason.PERMISSION_DENIED, message, field="process_id")
        return self._registry.get(attachment.sandbox_id), process_id
