"""Makes native API calls for an E2B client, through the same proxy as any other call."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

from google.api.httpbody_pb2 import HttpBody
from google.longrunning.operations_pb2 import Operation
from google.protobuf.message import Message

from sandmesh.v1.files_pb2 import WriteFileRequest
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import Context
from sandmesh_common.telemetry.calls import REQUEST_ID_HEADER
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.methods import Method
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER
from sandmesh_gateway.rpc.proxy import Proxy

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
            _NativeContext(method),
            lambda context: self.incoming.proxy.unary(method, request, context),
        )
        return method.response_type.FromString(answer)

    async def stream(self, name: str, on_event: OnEvent, /, **fields: object) -> None:
        method = self.incoming.methods[name]
        request = self._request(method, fields)
        await self._with_retries(
            _NativeContext(method, on_event),
            lambda context: self.incoming.proxy.stream(method, request, context),
        )

    async def write_file(
        self, content: AsyncIterator[bytes], on_event: OnEvent, /, **fields: object
    ) -> None:
        method = self.incoming.methods["WriteFile"]
        await self._with_retries(
            _NativeContext(method, on_event, self._request(method, fields), content),
            lambda context: self.incoming.proxy.duplex(method, None, context),
        )

    async def wait_for(self, operation: Operation, into: M) -> M:
        """Waits for an operation, and raises if it failed."""
        retry_seconds = limits.RETRY_SECONDS
        while not operation.done:
            try:
                operation = await self.call("WaitOperation", name=operation.name)
            except ServiceError as error:
                if error.reason is not Reason.UNAVAILABLE or retry_seconds <= 0:
                    raise
                await asyncio.sleep(delay := error.retry_after or 1)
                retry_seconds -= delay
        if operation.HasField("error"):
            raise ServiceError.from_status(operation.error)
        operation.response.Unpack(into)
        return into

    def _request(self, method: Method, fields: Mapping[str, object]) -> bytes:
        request: Any = method.request_type(**fields, **self.fixed)
        if "wait" in request.DESCRIPTOR.fields_by_name:
            request.wait.FromSeconds(limits.OPERATION_WAIT_SECONDS)
        return bytes(request.SerializeToString())

    async def _with_retries(
        self, call: "_NativeContext", send: Callable[[Context], Awaitable[T]]
    ) -> T:
        """Sends a call, and retries it while it is rate limited.

        So a limit refuses an E2B request whole, or delays it: it never leaves one half done.
        """
        incoming, deadline = self.incoming, time.monotonic() + limits.RETRY_SECONDS
        while True:
            headers = {
                name: incoming.headers[name]
                for name in _FORWARDED_HEADERS
                if name in incoming.headers
            }
            if self.token is not None:
                headers["authorization"] = f"Bearer {await self.token()}"
            if not incoming.admitted:
                incoming.proxy.admission.admit(call.method, headers, 0, charge=False)
                incoming.admitted = self.token is not None
            call.begin(headers)
            try:
                return await send(cast(Context, call))
            except ServiceError as error:
                delay = error.retry_after or 0
                too_late = call.answered or time.monotonic() + delay > deadline
                if error.reason is not Reason.RATE_LIMITED or too_late:
                    raise
            await asyncio.sleep(delay)


class _NativeContext:
    """The gRPC context that the proxy reads from and writes to."""

    def __init__(
        self,
        method: Method,
        on_event: OnEvent | None = None,
        first: bytes = b"",
        content: AsyncIterator[bytes] | None = None,
    ) -> None:
        self.method = method
        self.answered = False
        self._on_event = on_event
        self._first = first
        self._content = content

    def begin(self, headers: Mapping[str, str]) -> None:
        self._headers, self._sent_first = headers, False

    def invocation_metadata(self) -> Iterable[tuple[str, str]]:
        return self._headers.items()

    async def read(self) -> bytes | None:
        if not self._sent_first:
            self._sent_first = True
            return self._first
        if self._content is None:
            return None
        if (chunk := await anext(self._content, None)) is None:
            self._content = None
            return WriteFileRequest(finish=True).SerializeToString()
        return WriteFileRequest(body=HttpBody(data=chunk)).SerializeToString()

    async def write(self, data: bytes) -> None:
        assert self._on_event is not None
        self.answered = True
        event: Any = self.method.response_type.FromString(data)
        if event.HasField("error"):
            raise ServiceError.from_status(event.error)
        await self._on_event(event)
