"""Serves gRPC clients, by passing their calls to the proxy."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from typing import Any

import grpc

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import Context
from sandmesh_gateway import limits
from sandmesh_gateway.methods import Method, Plane
from sandmesh_gateway.rpc.proxy import Headers, Proxy


class PlaneHandler(grpc.GenericRpcHandler):
    """Serves one plane's methods, and answers any other name with an error that explains it."""

    def __init__(self, proxy: Proxy, methods: Iterable[Method], plane: Plane) -> None:
        self._planes = {method.path: method.plane for method in methods}
        self._handlers: dict[str, grpc.RpcMethodHandler[Any, Any]] = {
            method.path: _handler(proxy, method) for method in methods if method.plane is plane
        }

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        if handler := self._handlers.get(details.method):
            return handler
        message = f"no method {details.method[:200]!r}"
        if plane := self._planes.get(details.method):
            message += f" here; it is on the {plane} plane, which has its own port"

        async def refuse(requests: object, context: Context) -> None:
            raise ServiceError(Reason.UNSUPPORTED, message)

        return grpc.stream_stream_rpc_method_handler(refuse)


def _handler(proxy: Proxy, method: Method) -> "grpc.RpcMethodHandler[Any, Any]":
    if method.streams_requests and method.streams:
        return grpc.stream_stream_rpc_method_handler(functools.partial(_duplex, proxy, method))
    if method.streams_requests:
        return grpc.stream_unary_rpc_method_handler(functools.partial(_upload, proxy, method))
    relay = proxy.stream if method.streams else proxy.call

    def handle(request: bytes, context: Any) -> Any:
        return relay(method, _headers(context), request)

    if method.streams:
        return grpc.unary_stream_rpc_method_handler(handle)
    return grpc.unary_unary_rpc_method_handler(handle)


async def _duplex(proxy: Proxy, method: Method, _: object, context: Context) -> None:
    first = await _first_request(proxy, method, context)
    events = proxy.stream(method, _headers(context), first, _requests(context))
    async with contextlib.aclosing(events):
        async for event in events:
            await context.write(event)


async def _upload(proxy: Proxy, method: Method, _: object, context: Context) -> bytes:
    first = await _first_request(proxy, method, context)
    # Envoy stops timing the request once its response has begun.
    begin_response = functools.partial(context.send_initial_metadata, ())
    return await proxy.upload(method, _headers(context), first, _requests(context), begin_response)


async def _first_request(proxy: Proxy, method: Method, context: Context) -> bytes:
    # Refuse an unauthenticated caller before waiting for anything.
    await proxy.admission.admit(method, _headers(context), 0, charge=False)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limits.REQUEST_SECONDS):
            if isinstance(first := await context.read(), bytes):
                return first
    raise ServiceError(Reason.MALFORMED_REQUEST, "the call sent no request")


async def _requests(context: Context) -> AsyncIterator[bytes]:
    while isinstance(request := await context.read(), bytes):
        yield request


def _headers(context: Context) -> Headers:
    return dict(context.invocation_metadata() or ())
