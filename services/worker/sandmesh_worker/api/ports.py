"""The data plane: one TCP connection into a guest, which the gateway has already authorised."""

import asyncio
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1.ports_pb2 import ConnectPortRequest, PortEvent
from sandmesh.v1.ports_pb2_grpc import PortSessionServiceServicer
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import Context
from sandmesh_worker.api.starts import attachment_of
from sandmesh_worker.guest import Stream
from sandmesh_worker.sandbox.registry import Registry


class PortSessionServicer(PortSessionServiceServicer):
    """Connects a caller to the port that its session names."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    async def ConnectPort(  # type: ignore[override]
        self, requests: AsyncIterator[ConnectPortRequest], context: Context
    ) -> None:
        attachment = attachment_of(context)
        # Before any refusal: if the gateway's write fails, gRPC hides from it why the call ended,
        # and it would not know to wake the sandbox.
        first = await context.read()
        async with self._registry.get(attachment.sandbox_id).calling() as agent:
            stream = await agent.dial(attachment.port)
        await relay(stream, first, context)


async def relay(stream: Stream, first: object, context: Context) -> None:
    """Copies bytes both ways until both have ended.

    What the server sent before a break is still delivered.
    """
    with stream:
        await context.write(PortEvent(connected=Empty()))
        feeding = asyncio.create_task(_feed(stream, first, context))
        try:
            while data := await stream.read():
                await context.write(PortEvent(data=data))
            await context.write(PortEvent(eof=Empty()))
            if error := await feeding:
                raise error
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])


async def _feed(stream: Stream, request: object, context: Context) -> ServiceError | None:
    try:
        while isinstance(request, ConnectPortRequest):
            await stream.write(request.data)
            if request.eof:
                stream.write_eof()
                return None
            request = await context.read()
    except ServiceError as error:
        return error
    # Perhaps the client was cut off, and the server must not take a part for the whole.
    stream.close()
    return ServiceError(Reason.MALFORMED_REQUEST, "the requests ended without `eof`", field="eof")
