"""Relays any public method: admits the caller, checks the request, and passes bytes along."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from sandmesh.v1.processes_pb2 import ReadOutputRequest
from sandmesh.v1.tokens_pb2 import AccessToken
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.rpc import ACCEPTED_KEY, Context, Service, as_service_error
from sandmesh_common.telemetry import calls
from sandmesh_gateway import limits
from sandmesh_gateway.audit.calls import AuditedCall
from sandmesh_gateway.auth.open_calls import OpenCall, OpenCalls
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.methods import Method, Plane
from sandmesh_gateway.rpc import strict_binary
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER, Admission, run_check
from sandmesh_gateway.rpc.backends import Attempt, Backends

T = TypeVar("T")

_WRITE_AFTER_END = (asyncio.InvalidStateError, grpc.aio.AioRpcError)


@dataclass(frozen=True)
class _Admitted:
    """A call that has passed admission and validation."""

    # The only headers that the backend gets. None of the client's own are forwarded.
    metadata: tuple[tuple[str, str | bytes], ...]
    attachment: Attachment | None
    call: OpenCall
    audit: AuditedCall
    # It reads the output so far, which a worker gives even for a parked sandbox.
    reads_without_following: bool


@dataclass(frozen=True)
class Proxy:
    """Relays calls to the service that answers them, with a method for each kind of RPC."""

    admission: Admission
    verifier: Verifier
    open_calls: OpenCalls
    backends: Backends
    audit_reads: bool

    async def unary(self, method: Method, request: bytes, context: Context) -> bytes:
        async with self._admit(method, request, context) as admitted:

            async def attempt(channel: grpc.aio.Channel) -> bytes:
                send: Any = channel.unary_unary(method.path)
                response: bytes = await send(request, metadata=admitted.metadata)
                return response

            if method.backend is Service.TOKENS:
                # Logging out revokes the very call that does it, which must still be answered.
                return await self._send(method, admitted, attempt)
            async with admitted.call.interruptible():
                return await self._send(method, admitted, attempt)

    async def stream(self, method: Method, request: bytes, context: Context) -> None:
        async with self._admit(method, request, context) as admitted:
            with contextlib.ExitStack() as undo:

                async def attempt(channel: grpc.aio.Channel) -> tuple[Any, Any]:
                    send: Any = channel.unary_stream(method.path)
                    call = send(request, metadata=admitted.metadata)
                    undo.callback(call.cancel)
                    return call, await call.read()

                async with admitted.call.interruptible():
                    source, event = await self._send(method, admitted, attempt)
                await _relay_events(method, admitted.call, source, event, context)

    async def duplex(self, method: Method, _: object, context: Context) -> bytes | None:
        """Relays a method that streams requests. Only the first decides who may call it.

        The rest wait until the service has accepted the call, so that a wake loses none of them:
        by its first event or, if it answers only once, by the header `ACCEPTED_KEY`.
        """
        first = await self._first_request(method, context)
        async with (
            self._admit(method, first, context) as admitted,
            contextlib.AsyncExitStack() as undo,
        ):

            async def attempt(channel: grpc.aio.Channel) -> tuple[Any, Any]:
                send: Any = channel.stream_stream(method.path)
                call = send(metadata=admitted.metadata)
                undo.callback(call.cancel)
                with contextlib.suppress(*_WRITE_AFTER_END):
                    await call.write(first)
                if not method.streams and (await call.initial_metadata()).get(ACCEPTED_KEY):
                    return call, None
                return call, await call.read()

            async with admitted.call.interruptible():
                source, event = await self._send(method, admitted, attempt)
            uploading = asyncio.create_task(_relay_requests(method, admitted.call, context, source))
            undo.push_async_callback(asyncio.wait, [uploading])
            undo.callback(uploading.cancel)
            if method.streams:
                await _relay_events(method, admitted.call, source, event, context)
                return None
            # Envoy stops timing the request once its response has begun.
            await context.send_initial_metadata(())
            async with admitted.call.interruptible():
                answer: bytes = await source.read() if event is None else event
                # Read to the end, which raises if the service failed after all.
                await source.read()
            return answer

    async def _first_request(self, method: Method, context: Context) -> bytes:
        # Refuse an unauthenticated caller before waiting for anything.
        self.admission.admit(method, dict(context.invocation_metadata() or ()), 0, charge=False)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(limits.REQUEST_SECONDS):
                if isinstance(first := await context.read(), bytes):
                    return first
        raise ServiceError(Reason.MALFORMED_REQUEST, "the call sent no request")

    @contextlib.asynccontextmanager
    async def _admit(
        self, method: Method, request: bytes, context: Context
    ) -> AsyncIterator[_Admitted]:
        headers = dict(context.invocation_metadata() or ())
        with calls.Call(method.path, headers, public=True) as call:
            caller = self.admission.admit(method, headers, len(request))
            address = str(headers.get(ADDRESS_HEADER, ""))
            audit = AuditedCall(
                self.admission.audit_log, self.audit_reads, method, call, caller, address
            )
            try:
                async with self._check(method, request, audit) as admitted:
                    yield admitted
            except BaseException as error:
                audit.record(calls.reason_of(error))
                raise

    @contextlib.asynccontextmanager
    async def _check(
        self, method: Method, request: bytes, audit: AuditedCall
    ) -> AsyncIterator[_Admitted]:
        caller = audit.caller
        audit.request = message = await run_check(
            len(request), lambda: strict_binary.parse(method.request_type, request)
        )
        address = ("sandmesh-client-address", audit.address)
        if caller is None:
            yield _Admitted((address,), None, OpenCall(), audit, reads_without_following=False)
            return
        attachment = caller.identity if isinstance(caller.identity, Attachment) else None
        if attachment is not None and getattr(message, "session_id", "") != attachment.session_id:
            raise ServiceError(
                Reason.PERMISSION_DENIED, "the token is for another session", field="session_id"
            )
        # Again, since a revocation may have come while a large request was being checked.
        self.verifier.check_not_revoked(caller)
        reads_without_following = isinstance(message, ReadOutputRequest) and message.no_follow
        with self.open_calls.track(caller) as call:
            yield _Admitted(
                (caller.metadata, address), attachment, call, audit, reads_without_following
            )

    async def _send(self, method: Method, admitted: _Admitted, attempt: Attempt[T]) -> T:
        if method.descriptor.name == "ListAuditEntries":
            await self.admission.audit_log.flush()
        if admitted.attachment is None:
            answer = await self.backends.call_service(method.backend, attempt)
        else:
            answer = await self.backends.call_worker(
                admitted.attachment, attempt, confirm_route=admitted.reads_without_following
            )
        # Of a stream, its first event.
        first = answer[1] if isinstance(answer, tuple) else answer
        response = first if isinstance(first, bytes) else None
        if method.issues_token and response:
            with contextlib.suppress(ServiceError):
                token = AccessToken.FromString(response).access_token
                admitted.audit.caller = self.verifier.authenticate(f"Bearer {token}")
        admitted.audit.record("OK", response)
        return answer


async def _relay_events(
    method: Method, call: OpenCall, source: Any, event: object, context: Context
) -> None:
    call.release = source.cancel
    # One event at a time, so that a slow client slows its source.
    while isinstance(event, bytes):
        await context.write(event)
        last = event
        try:
            async with call.interruptible():
                event = await source.read()
        except (ServiceError, grpc.aio.AioRpcError) as error:
            source.cancel()
            await context.write(_error_event(method, last, error))
            return


async def _relay_requests(method: Method, call: OpenCall, context: Context, sink: Any) -> None:
    """Validates and forwards the client's later requests.

    gRPC shows a client that was cut off as one that has finished. So a method must not take the end
    of its requests for success: its last request says so.
    """
    try:
        while isinstance(request := await context.read(), bytes):
            # Not in a thread: these are mostly bytes, which cost nothing to check.
            strict_binary.parse(method.request_type, request)
            await sink.write(request)
        await sink.done_writing()
    except ServiceError as error:
        call.end(error)
    except (*_WRITE_AFTER_END, grpc.aio.BaseError):
        # One side has ended the call, and the answer says why.
        pass


def _error_event(method: Method, last: bytes, error: Exception) -> bytes:
    """Makes the event that ends a stream with an error.

    It is a copy of the last event, so that it keeps any field that says where to continue.
    """
    event: Any = method.response_type.FromString(last)
    event.error.CopyFrom(as_service_error(error, method.path).to_status())
    return bytes(event.SerializeToString())


def _handler(proxy: Proxy, method: Method) -> "grpc.RpcMethodHandler[Any, Any]":
    if method.streams_requests:
        relay = functools.partial(proxy.duplex, method)
        if method.streams:
            return grpc.stream_stream_rpc_method_handler(relay)
        return grpc.stream_unary_rpc_method_handler(relay)
    if method.streams:
        return grpc.unary_stream_rpc_method_handler(functools.partial(proxy.stream, method))
    return grpc.unary_unary_rpc_method_handler(functools.partial(proxy.unary, method))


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
