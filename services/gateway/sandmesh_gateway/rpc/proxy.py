"""Relays any public method: admits the caller, checks the request, and passes bytes along.

It knows nothing of the client's protocol. Requests, answers and events are serialized protobuf.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import grpc

from sandmesh.v1.permissions_pb2 import SESSION_KIND_SANDBOX
from sandmesh.v1.processes_pb2 import ReadOutputRequest
from sandmesh.v1.tokens_pb2 import AccessToken
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.rpc import ACCEPTED_KEY, Service, as_service_error
from sandmesh_common.rpc.api_levels import with_level
from sandmesh_common.telemetry import calls
from sandmesh_gateway.audit.calls import AuditedCall
from sandmesh_gateway.auth import budgets
from sandmesh_gateway.auth.open_calls import OpenCall, OpenCalls
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.methods import Method
from sandmesh_gateway.rpc import last_events, new_fields, strict_binary
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER, Admission, run_check
from sandmesh_gateway.rpc.backends import Attempt, Backends
from sandmesh_gateway.rpc.client_urls import ClientUrls

T = TypeVar("T")
# The client's headers, with names in lower case.
Headers = Mapping[str, Any]

_WRITE_AFTER_END = (asyncio.InvalidStateError, grpc.aio.AioRpcError)


@dataclass(slots=True)
class _Admitted:
    """A call that has passed admission and validation."""

    # The only headers that the backend gets. None of the client's own are forwarded.
    metadata: tuple[tuple[str, str | bytes], ...]
    attachment: Attachment | None
    call: OpenCall
    audit: AuditedCall
    # It reads the output so far, which a worker gives even for a parked sandbox.
    reads_without_following: bool
    new_field: new_fields.NewField


@dataclass(frozen=True)
class Proxy:
    """Relays calls to the service that answers them. A refusal is a `ServiceError`."""

    admission: Admission
    verifier: Verifier
    open_calls: OpenCalls
    backends: Backends
    urls: ClientUrls
    audit_reads: bool

    async def call(self, method: Method, headers: Headers, request: bytes) -> bytes:
        """Relays a method that takes one request and gives one answer."""
        with contextlib.ExitStack() as undo:
            admitted = await self._admit(method, headers, request, undo)
            request = _with_request_id(method, admitted, request)

            def attempt(channel: grpc.aio.Channel) -> Awaitable[bytes]:
                answer: Awaitable[bytes] = _stub(channel, method, admitted)(
                    request, metadata=admitted.metadata
                )
                return answer

            if method.backend is Service.TOKENS:
                # Logging out revokes the very call that does it, which must still be answered.
                answer = await self._send(method, admitted, attempt)
            else:
                async with admitted.call.interruptible():
                    answer = await self._send(method, admitted, attempt)
            return self.urls.rewrite(method, headers, answer)

    async def stream(
        self,
        method: Method,
        headers: Headers,
        request: bytes,
        later: AsyncIterator[bytes] | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """Yields a method's events. Close it to cancel the call.

        A failure before the first event is raised, and one after it is the last event. Each event
        is read only when the caller asks for it, so that a slow client slows its source. A method
        that streams requests takes those after its first from `later`.
        """
        async with contextlib.AsyncExitStack() as undo:
            admitted = await self._admit(method, headers, request, undo)
            source, event = await self._open(method, admitted, request, later, undo)
            last = b""

            @undo.callback
            def record_ending() -> None:
                reason = last_events.reason_in(method, admitted.audit.request, last)
                admitted.audit.call.final_reason = reason

            while isinstance(event, bytes):
                last = event
                yield event
                try:
                    async with admitted.call.interruptible():
                        event = await source.read()
                except (ServiceError, grpc.aio.AioRpcError) as error:
                    source.cancel()
                    # If the service has already said how the stream ended, that stands.
                    if not last_events.reason_in(method, admitted.audit.request, last):
                        last = last_events.error_event(method, last, error)
                        yield last
                    return

    async def upload(
        self,
        method: Method,
        headers: Headers,
        request: bytes,
        later: AsyncIterator[bytes],
        on_accepted: Callable[[], Awaitable[None]],
    ) -> bytes:
        """Relays a method that streams requests and gives one answer."""
        async with contextlib.AsyncExitStack() as undo:
            admitted = await self._admit(method, headers, request, undo)
            source, early = await self._open(method, admitted, request, later, undo)
            await on_accepted()
            async with admitted.call.interruptible():
                answer: bytes = await source.read() if early is None else early
                # Read to the end, which raises if the service failed after all.
                await source.read()
        return answer

    async def _admit(
        self,
        method: Method,
        headers: Headers,
        request: bytes,
        undo: contextlib.ExitStack | contextlib.AsyncExitStack,
    ) -> _Admitted:
        """Admits and checks a call, which is counted, audited and revocable until `undo` closes."""
        call = undo.enter_context(calls.Call(method.path, headers, public=True))
        caller = await self.admission.admit(method, headers, len(request))
        address = str(headers.get(ADDRESS_HEADER, ""))
        audit = AuditedCall(
            self.admission.audit_log, self.audit_reads, method, call, caller, address
        )
        # For a call that ends before its first answer. Any other has its entry by then.
        undo.push(lambda _, error, __: audit.record(calls.reason_of(error)))
        values = strict_binary.ValueBudget()
        try:
            audit.request = message = await run_check(
                len(request), lambda: strict_binary.parse(method.request_type, request, values)
            )
        finally:
            self._charge(audit, budgets.size_cost(method, size=0, values=values.spent))
        new_field = new_fields.NewField()
        if method.backend is Service.CONTROLLER:
            new_field = await run_check(len(request), lambda: new_fields.newest_in(message))
        origin = ("sandmesh-client-address", address)
        if caller is None:
            return _Admitted(
                (origin,),
                None,
                OpenCall(),
                audit,
                reads_without_following=False,
                new_field=new_field,
            )
        attachment = caller.identity if isinstance(caller.identity, Attachment) else None
        if attachment is not None and getattr(message, "session_id", "") != attachment.session_id:
            raise ServiceError(
                Reason.PERMISSION_DENIED, "the token is for another session", field="session_id"
            )
        # Again, since a revocation may have come while a large request was being checked.
        self.verifier.check_not_revoked(caller)
        reads_without_following = isinstance(message, ReadOutputRequest) and message.no_follow
        open_call = undo.enter_context(self.open_calls.track(caller))
        return _Admitted(
            (caller.metadata, origin),
            attachment,
            open_call,
            audit,
            reads_without_following,
            new_field,
        )

    async def _open(
        self,
        method: Method,
        admitted: _Admitted,
        request: bytes,
        later: AsyncIterator[bytes] | None,
        undo: contextlib.AsyncExitStack,
    ) -> tuple[Any, Any]:
        """Starts a streaming call, and returns it and its first event once it has been accepted.

        A service accepts by its first event or, if it answers only once, by the header
        `ACCEPTED_KEY`. `later` is not read until then, so that a wake loses none of its requests.
        """
        request = _with_request_id(method, admitted, request)

        async def attempt(channel: grpc.aio.Channel) -> tuple[Any, Any]:
            requests = () if method.streams_requests else (request,)
            call = _stub(channel, method, admitted)(*requests, metadata=admitted.metadata)
            undo.callback(call.cancel)
            if method.streams_requests:
                with contextlib.suppress(*_WRITE_AFTER_END):
                    await call.write(request)
                if not method.streams and (await call.initial_metadata()).get(ACCEPTED_KEY):
                    return call, None
            return call, await call.read()

        async with admitted.call.interruptible():
            source, event = await self._send(method, admitted, attempt)
        admitted.call.release = source.cancel
        if later is not None:
            uploading = asyncio.create_task(_relay_requests(method, admitted.call, later, source))
            undo.push_async_callback(asyncio.wait, [uploading])
            undo.callback(uploading.cancel)
        return source, event

    async def _send(self, method: Method, admitted: _Admitted, attempt: Attempt[T]) -> T:
        if method.handling.reads_audit_log:
            await self.admission.audit_log.flush()
        admitted.audit.record_start()
        if admitted.attachment is None:
            try:
                answer = await self.backends.call_service(method.backend, attempt)
            except ServiceError as error:
                if admitted.new_field.level and error.reason is Reason.UNSUPPORTED:
                    raise admitted.new_field.refusal() from None
                if method.handling.issues_token:
                    await self.admission.refuse(error, f"{method.path}/{admitted.audit.address}")
                raise
        else:
            answer = await self.backends.call_worker(
                admitted.attachment,
                attempt,
                confirm_route=admitted.reads_without_following,
                needs_guest=method.permission.session == SESSION_KIND_SANDBOX,
            )
        # Of a stream, its first event.
        first = answer[1] if isinstance(answer, tuple) else answer
        response = first if isinstance(first, bytes) else None
        self._charge(admitted.audit, budgets.size_cost(method, size=len(response or b"")))
        if method.handling.issues_token and response:
            with contextlib.suppress(ServiceError):
                token = AccessToken.FromString(response).access_token
                admitted.audit.caller = self.verifier.authenticate(f"Bearer {token}")
        await admitted.audit.record_answer(response)
        return answer

    def _charge(self, call: AuditedCall, cost: float) -> None:
        if cost:
            account = budgets.account_of(call.method, call.caller, call.address)
            self.admission.costs.spend(account, cost)


def _with_request_id(method: Method, admitted: _Admitted, request: bytes) -> bytes:
    """Gives a data-plane request an id if it lacks one, since a wake or a move sends it again."""
    if admitted.attachment is None or getattr(admitted.audit.request, "request_id", None) != "":
        return request
    addition: dict[str, Any] = {"request_id": new_id("req")}
    return request + method.request_type(**addition).SerializeToString()


def _stub(channel: grpc.aio.Channel, method: Method, admitted: _Admitted) -> Any:
    """gRPC's callable for a method on a channel."""
    path = with_level(method.path, admitted.new_field.level)
    if method.streams_requests:
        return channel.stream_stream(path)
    return channel.unary_stream(path) if method.streams else channel.unary_unary(path)


async def _relay_requests(
    method: Method, call: OpenCall, requests: AsyncIterator[bytes], sink: Any
) -> None:
    """Validates and forwards the client's later requests.

    gRPC shows a client that was cut off as one that has finished. So a method must not take the end
    of its requests for success: its last request says so.
    """
    try:
        async for request in requests:
            # Not in a thread: these are mostly bytes, which cost nothing to check.
            strict_binary.parse(method.request_type, request)
            await sink.write(request)
        await sink.done_writing()
    except (*_WRITE_AFTER_END, grpc.aio.BaseError):
        # One side has ended the call, and the answer says why.
        pass
    except Exception as error:
        call.end(as_service_error(error, method.path))
