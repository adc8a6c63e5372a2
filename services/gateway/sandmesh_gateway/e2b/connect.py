"""The Connect protocol with JSON bodies, as far as E2B clients use it."""

import asyncio
import base64
import json
import re
import struct
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass

from sandmesh.v1.sandboxes_pb2 import State
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import as_service_error
from sandmesh_gateway.e2b import errors
from sandmesh_gateway.e2b.bodies import B, parse
from sandmesh_gateway.e2b.credentials import SandboxAccess
from sandmesh_gateway.http.exchange import Exchange, too_large
from sandmesh_gateway.http.replies import Reply, json_reply
from sandmesh_gateway.limits import MAX_REQUEST_BYTES

_UNARY, _STREAM = "application/json", "application/connect+json"
# Flags, then the length of the message.
_ENVELOPE = struct.Struct(">BI")
_END_OF_STREAM = 2
# Without "was not found", at which clients blame the sandbox's timeout and ask no further.
_KILLED = "the sandbox was killed or reached its end of life during this call"


async def messages(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Splits a stream of bytes into Connect's length-prefixed messages."""
    buffer = bytearray()
    async for chunk in chunks:
        buffer += chunk
        while len(buffer) >= _ENVELOPE.size:
            flags, length = _ENVELOPE.unpack_from(buffer)
            if flags:
                raise errors.unsupported("compressed messages")
            if length > MAX_REQUEST_BYTES:
                raise too_large()
            if len(buffer) < (end := _ENVELOPE.size + length):
                break
            yield bytes(buffer[_ENVELOPE.size : end])
            del buffer[:end]
            # Yield to the event loop: a chunk may hold a great many messages that never block.
            await asyncio.sleep(0)
    if buffer:
        raise ServiceError(Reason.MALFORMED_REQUEST, "the last message was cut off")


def user_of(headers: Mapping[str, str]) -> str:
    """The guest's user, which clients send as a Basic credential with no password."""
    if "authorization" not in headers:
        return ""
    scheme, _, credential = headers["authorization"].partition(" ")
    try:
        if scheme.lower() == "basic":
            return base64.b64decode(credential, validate=True).decode().partition(":")[0]
    except ValueError:
        pass
    raise errors.invalid("`Authorization` may only name the user, as a Basic credential")


def timeout_ms(headers: Mapping[str, str]) -> int | None:
    text = headers.get("connect-timeout-ms", "0")
    if not re.fullmatch(r"[0-9]{1,10}", text):
        raise errors.invalid("`Connect-Timeout-Ms` must be a number of at most 10 digits")
    return int(text) or None


def timed_out() -> ServiceError:
    return ServiceError(Reason.DEADLINE_EXCEEDED, "the call's timeout has passed")


@dataclass(frozen=True)
class Call:
    """One authenticated Connect call: reads its requests, and sends its stream's messages."""

    access: SandboxAccess
    exchange: Exchange
    user: str
    timeout_ms: int | None

    async def request(self, kind: type[B]) -> B:
        if self.exchange.media_type == _UNARY:
            return parse(kind, await self.exchange.body())
        only = None
        async for message in self.requests(kind):
            if only is not None:
                raise ServiceError(Reason.MALFORMED_REQUEST, "this call takes one message")
            only = message
        if only is None:
            raise ServiceError(Reason.MALFORMED_REQUEST, "the call sent no message")
        return only

    async def requests(self, kind: type[B]) -> AsyncIterator[B]:
        async for message in messages(self.exchange.chunks()):
            yield parse(kind, message)

    async def send(self, message: object) -> None:
        await _send(self.exchange, 0, message)


@dataclass(frozen=True)
class Procedure:
    """The handler of one Connect method, and the framing of its answer or error."""

    # Returns the response, unless it has streamed its responses.
    run: Callable[[Call], Awaitable[object]]
    streams: bool = False

    async def serve(
        self, exchange: Exchange, authenticate: Callable[[], Awaitable[SandboxAccess]]
    ) -> Reply | None:
        access = None
        try:
            answer = await self._answer(exchange, access := await authenticate())
        except ConnectionError:
            raise
        except Exception as failure:
            error = as_service_error(failure, exchange.path)
            if exchange.media_type != _STREAM:
                return errors.connect_reply(error)
            if access and exchange.response.prepared and await _was_killed(access, error):
                error = ServiceError(Reason.UNAVAILABLE, _KILLED)
            await _send(exchange, _END_OF_STREAM, {"error": errors.connect_error(error)})
        else:
            if not self.streams:
                return json_reply(200, answer)
            await _send(exchange, _END_OF_STREAM, {})
        return None

    async def _answer(self, exchange: Exchange, access: SandboxAccess) -> object:
        headers, expected = exchange.headers, _STREAM if self.streams else _UNARY
        if exchange.media_type != expected:
            raise errors.unsupported("this content type", f"send {expected}")
        if headers.get("content-encoding", "identity") != "identity":
            raise errors.unsupported("compressed messages")
        call = Call(access, exchange, user_of(headers), timeout_ms(headers))
        try:
            async with asyncio.timeout(call.timeout_ms and call.timeout_ms / 1000):
                return await self.run(call)
        except TimeoutError:
            raise timed_out() from None


async def _was_killed(access: SandboxAccess, error: ServiceError) -> bool:
    """Whether a stream failed because its sandbox was deleted, which can take many forms."""
    if error.reason is Reason.DEADLINE_EXCEEDED:
        return False
    try:
        sandbox = await access.native.call("GetSandbox")
    except ServiceError as failure:
        return errors.is_not_running(failure)
    return bool(sandbox.state == State.STATE_DELETED)


async def _send(exchange: Exchange, flags: int, message: object) -> None:
    if not exchange.response.prepared:
        await exchange.begin(200, [("content-type", _STREAM)])
    data = json.dumps(message).encode()
    await exchange.write(_ENVELOPE.pack(flags, len(data)) + data)
