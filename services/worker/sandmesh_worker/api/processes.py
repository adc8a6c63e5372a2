"""The data plane: calls on one process, which the gateway has already authorised."""

from collections.abc import AsyncIterator
from contextlib import aclosing

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import processes_pb2, processes_pb2_grpc
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.rpc import ATTACHMENT_KEY, Context, read_metadata
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.sandbox.registry import Registry
from sandmesh_worker.storage.records import State


class ProcessSessionServicer(processes_pb2_grpc.ProcessSessionServiceServicer):
    """Serves the output, input and signals of the process that a session names."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def ReadOutput(
        self, request: processes_pb2.ReadOutputRequest, context: Context
    ) -> AsyncIterator[processes_pb2.OutputEvent]:
        sandbox, process_id = self._attached(context)
        follow = not request.no_follow
        state = sandbox.record.state
        waits = follow and not sandbox.processes.get(process_id).HasField("outcome")
        if waits and state is not State.RUNNING:
            # To wait for a command is to use its sandbox, so the gateway asks for a wake.
            raise ServiceError(Reason.WRONG_STATE, f"sandbox {sandbox.id} is {state}")
        events = sandbox.processes.read_output(process_id, request.offset, follow)
        async with aclosing(events):
            async for event in events:
                yield event

    async def WriteInput(
        self, request: processes_pb2.WriteInputRequest, context: Context
    ) -> processes_pb2.WriteInputResponse:
        sandbox, process_id = self._attached(context)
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
        sandbox, process_id = self._attached(context)
        if sandbox.processes.get(process_id).outcome.kind != processes_pb2.Outcome.KIND_LOST:
            async with sandbox.calling() as agent:
                await agent.kill(process_id)
        return Empty()

    async def SignalProcess(
        self, request: processes_pb2.SignalProcessRequest, context: Context
    ) -> Empty:
        sandbox, process_id = self._attached(context)
        async with sandbox.calling() as agent:
            await agent.signal(process_id, request.signal, request_id=request.request_id)
        return Empty()

    async def ResizeTerminal(
        self, request: processes_pb2.ResizeTerminalRequest, context: Context
    ) -> Empty:
        sandbox, process_id = self._attached(context)
        async with sandbox.calling() as agent:
            await agent.resize(process_id, request.terminal)
        return Empty()

    def _attached(self, context: Context) -> tuple[Sandbox, str]:
        attachment = Attachment()
        read_metadata(context, ATTACHMENT_KEY, attachment)
        return self._registry.get(attachment.sandbox_id), attachment.process_id
