"""Native calls on one client's behalf, made through the same proxy as its own would be."""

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
# Asked before each call, since a request may outlast a token.
TokenSource = Callable[[], Awaitable[str]]
OnEvent = Callable[[Any], Awaitable[None]]

_PASSED_ON = (ADDRESS_HEADER, REQUEST_ID_HEADER, "traceparent", "user-agent")


@dataclass
class Origin:
    """The HTTP request that the calls are for."""

    proxy: Proxy
    methods: Mapping[str, Method]
    headers: Mapping[str, str]
    admitted: bool = False

    @property
    def address(self) -> str:
        return self.headers.get(ADDRESS_HEADER, "")


@dataclass
class Native:
    origin: Origin
    token: TokenSource | None = None
    # Added to every request, and not for its sender to choose.
    fixed: Mapping[str, str] = field(default_factory=dict)

    async def call(self, name: str, /, **fields: object) -> Any:
        method = self.origin.methods[name]
        request = self._request(method, fields)
        answer = await self._attempt(
            _Call(method), lambda context: self.origin.proxy.unary(method, request, context)
        )
        return method.response_type.FromString(answer)

    async def stream(self, name: str, on_event: OnEvent, /, **fields: object) -> None:
        method = self.origin.methods[name]
        request = self._request(method, fields)
        await self._attempt(
            _Call(method, on_event),
            lambda context: self.origin.proxy.stream(method, request, context),
        )

    async def write_file(
        self, content: AsyncIterator[bytes], on_event: OnEvent, /, **fields: object
    ) -> None:
        method = self.origin.methods["WriteFile"]
        await self._attempt(
            _Call(method, on_event, self._request(method, fields), content),
            lambda context: self.origin.proxy.duplex(method, None, context),
        )

    async def result(self, operation: Operation, into: M) -> M:
        """Waits for an operation, and raises if it failed."""
        patience = limits.PATIENCE_SECONDS
        while not operation.done:
            try:
                operation = await self.call("WaitOperation", name=operation.name)
            except ServiceError as error:
                if error.reason is not Reason.UNAVAILABLE or patience <= 0:
                    raise
                await asyncio.sleep(pause := error.retry_after or 1)
                patience -= pause
        if operation.HasField("error"):
            raise ServiceError.from_status(operation.error)
        operation.response.Unpack(into)
        return into

    def _request(self, method: Method, fields: Mapping[str, object]) -> bytes:
        return method.request_type(**fields, **self.fixed).SerializeToString()

    async def _attempt(self, call: "_Call", send: Callable[[Context], Awaitable[T]]) -> T:
        """A limit refuses a request whole, or delays it: it never leaves one half done."""
        origin, deadline = self.origin, time.monotonic() + limits.PATIENCE_SECONDS
        while True:
            headers = {name: origin.headers[name] for name in _PASSED_ON if name in origin.headers}
            if self.token is not None:
                headers["authorization"] = f"Bearer {await self.token()}"
            if not origin.admitted:
                origin.proxy.gate.admit(call.method, headers, 0, charge=False)
                origin.admitted = self.token is not None
            call.begin(headers)
            try:
                return await send(cast(Context, call))
            except ServiceError as error:
                pause = error.retry_after or 0
                too_late = call.answered or time.monotonic() + pause > deadline
                if error.reason is not Reason.RATE_LIMITED or too_late:
                    raise
            await asyncio.sleep(pause)


class _Call:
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
        if (piece := await anext(self._content, None)) is None:
            self._content = None
            return WriteFileRequest(finish=True).SerializeToString()
        return WriteFileRequest(body=HttpBody(data=piece)).SerializeToString()

    async def write(self, data: bytes) -> None:
        assert self._on_event is not None
        self.answered = True
        event: Any = self.method.response_type.FromString(data)
        if event.HasField("error"):
            raise ServiceError.from_status(event.error)
        await self._on_event(event)
