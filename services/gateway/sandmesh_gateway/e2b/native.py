"""Makes native API calls for an E2B client, through the same proxy as any other call."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from google.longrunning.operations_pb2 import Operation
from google.protobuf.message import Message

from sandmesh._backoff import Backoff
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.telemetry.calls import REQUEST_ID_HEADER
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.http.files import upload_requests
from sandmesh_gateway.methods import Method
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER
from sandmesh_gateway.rpc.proxy import Headers, Proxy

T = TypeVar("T")
M = TypeVar("M", bound=Message)
# Called before each native call, since a request may outlast a token.
TokenSource = Callable[[], Awaitable[str]]
OnEvent = Callable[[Any], Awaitable[None]]

_FORWARDED_HEADERS = (ADDRESS_HEADER, REQUEST_ID_HEADER, "traceparent", "user-agent")


@dataclass
class ClientRequest:
    """The E2B request that the native calls are made for."""

    proxy: Proxy
    methods: Mapping[str, Method]
    headers: Mapping[str, str]
    admitted: bool = False

    @property
    def address(self) -> str:
        return self.headers.get(ADDRESS_HEADER, "")


@dataclass
class NativeClient:
    """Calls the native API by method name, with one credential."""

    incoming: ClientRequest
    token: TokenSource | None = None
    # Added to every request, and not for its sender to choose.
    fixed: Mapping[str, str] = field(default_factory=dict)

    async def call(self, name: str, /, **fields: object) -> Any:
        method = self.incoming.methods[name]
        request = self._request(method, fields)
        answer = await self._with_retries(
            method, lambda headers: self.incoming.proxy.call(method, headers, request)
        )
        return method.response_type.FromString(answer)

    async def stream(
        self,
        name: str,
        on_event: OnEvent,
        later: AsyncIterator[bytes] | None = None,
        /,
        **fields: object,
    ) -> None:
        """Passes each event to `on_event`, and raises one that is an error."""
        method = self.incoming.methods[name]
        request = self._request(method, fields)

        async def begin(headers: Headers) -> tuple[AsyncGenerator[bytes, None], bytes | None]:
            events = self.incoming.proxy.stream(method, headers, request, later)
            return events, await anext(events, None)

        events, data = await self._with_retries(method, begin)
        async with contextlib.aclosing(events):
            while data is not None:
                event: Any = method.response_type.FromString(data)
                if event.HasField("error"):
                    raise ServiceError.from_status(event.error)
                await on_event(event)
                data = await anext(events, None)

    async def write_file(
        self, content: AsyncIterator[bytes], on_event: OnEvent, /, **fields: object
    ) -> None:
        later = upload_requests(self.incoming.methods["WriteFile"], content)
        await self.stream("WriteFile", on_event, later, **fields)

    async def wait_for(self, operation: Operation, into: M) -> M:
        """Waits for an operation, and raises if it failed."""
        retry_seconds, backoff = limits.RETRY_SECONDS, Backoff(*limits.BACKOFF_SECONDS)
        while not operation.done:
            try:
                operation = await self.call("WaitOperation", name=operation.name)
            except ServiceError as error:
                if error.reason is not Reason.UNAVAILABLE or retry_seconds <= 0:
                    raise
                await asyncio.sleep(delay := backoff.next_delay(at_least=error.retry_after))
                retry_seconds -= delay
        if operation.HasField("error"):
            raise ServiceError.from_status(operation.error)
        operation.response.Unpack(into)
        return into

    def _request(self, method: Method, fields: Mapping[str, object]) -> bytes:
        request: Any = method.request_type(**fields, **self.fixed)
        if "wait" in request.DESCRIPTOR.fields_by_name and "wait" not in fields:
            request.wait.FromSeconds(limits.OPERATION_WAIT_SECONDS)
        return bytes(request.SerializeToString())

    async def _with_retries(self, method: Method, send: Callable[[Headers], Awaitable[T]]) -> T:
        """Sends a call, and retries it while it is rate limited.

        So a limit refuses an E2B request whole, or delays it: it never leaves one half done.
        """
        incoming, backoff = self.incoming, Backoff(*limits.BACKOFF_SECONDS)
        while True:
            headers = {
                name: incoming.headers[name]
                for name in _FORWARDED_HEADERS
                if name in incoming.headers
            }
            if self.token is not None:
                headers["authorization"] = f"Bearer {await self.token()}"
            if not incoming.admitted:
                await incoming.proxy.admission.admit(method, headers, 0, charge=False)
                incoming.admitted = self.token is not None
            try:
                return await send(headers)
            except ServiceError as error:
                delay = backoff.next_delay_within(limits.RETRY_SECONDS, at_least=error.retry_after)
                # Without a token it is the exchange of a key, which may be one of a flood.
                if error.reason is not Reason.RATE_LIMITED or delay is None or not self.token:
                    raise
            await asyncio.sleep(delay)
