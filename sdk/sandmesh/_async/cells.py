"""Runs code cells, and manages the contexts that hold their state."""

from collections.abc import Callable
from typing import Any

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sandmesh._async import runtime
from sandmesh._async.commands import Start
from sandmesh._async.connection import Connection
from sandmesh._async.process import AsyncProcess
from sandmesh._async.session import Session
from sandmesh._convert import to_message, to_record
from sandmesh._executions import Gatherer
from sandmesh.records import Context, Execution
from sandmesh.v1 import cells_pb2


class Cell(Start[cells_pb2.CellEvent]):
    """Runs one cell, and stops it if `run` is interrupted."""

    def __init__(
        self,
        connection: Connection,
        session: Session,
        request: cells_pb2.RunCodeRequest,
        running: AsyncProcess | None = None,
    ) -> None:
        super().__init__(connection, session, request, cells_pb2.CellEvent)
        self._process = running
        self._offset = 0

    async def run(self, gatherer: Gatherer) -> Execution:
        try:
            async with runtime.closing(self._events(None)) as events:
                while not (event := await anext(events)).HasField("end"):
                    self._offset = event.offset
                    await runtime.settle(gatherer.add(event))
        except BaseException as error:
            await self._abandon(error)
            raise
        assert self._process, "the first event is `started`"
        return gatherer.execution(self._process.id, event.end)

    def _read_on(self, session_id: str, process_id: str) -> Message:
        return cells_pb2.ReadCellRequest(
            session_id=session_id, process_id=process_id, offset=self._offset
        )


class AsyncContexts:
    """A sandbox's contexts. Each is a kernel, whose cells share its variables and run in turn."""

    def __init__(self, session: Callable[[], Session]) -> None:
        self._session = session

    async def create(
        self,
        name: str,
        *,
        language: str | None = None,
        cwd: str | None = None,
        user: str | None = None,
    ) -> Context:
        """Makes a context and starts its kernel. `run_code` also makes one, with the defaults.

        Args:
            name: What `run_code` calls it. One that exists and differs is a `ConflictError`.
            language: `python`, which is the default, `bash`, `javascript` or `typescript`.
            cwd: Where it starts; by default, the template's working directory.
            user: A name or number, with an optional `:group`; by default, the template's.
        """
        context = {"name": name, "language": language, "cwd": cwd, "user": user}
        request = to_message(cells_pb2.CreateContextRequest, context=context)
        return to_record(Context, await self._session().call(request, cells_pb2.Context))

    async def interrupt(self, name: str = "python") -> None:
        """Interrupts the cell that is running, as Ctrl-C would. The variables are kept."""
        await self._change(cells_pb2.InterruptContextRequest, name)

    async def restart(self, name: str = "python") -> None:
        """Ends the context's cells and what they started, and gives it a new kernel."""
        await self._change(cells_pb2.RestartContextRequest, name)

    async def delete(self, name: str) -> None:
        """Ends a context, its cells and what they started. One that is gone is no error."""
        await self._change(cells_pb2.DeleteContextRequest, name)

    async def list(self) -> list[Context]:
        """Returns the contexts, oldest first."""
        request = cells_pb2.ListContextsRequest()
        reply = await self._session().call(request, cells_pb2.ListContextsResponse)
        return [to_record(Context, each) for each in reply.contexts]

    async def _change(self, kind: Any, name: str) -> None:
        await self._session().call(to_message(kind, name=name), Empty)
