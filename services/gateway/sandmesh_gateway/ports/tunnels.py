"""Joins each of Envoy's upstream connections to one TCP connection in a guest.

Envoy opens it with `CONNECT key`, where the key is what the check of the request gave it. After
that the bytes are only passed on.
"""

import asyncio
import contextlib
import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import grpc

from sandmesh.v1.ports_pb2 import ConnectPortRequest, PortEvent
from sandmesh.v1.ports_pb2_grpc import PortSessionServiceStub
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.rpc import as_service_error
from sandmesh_gateway.auth.callers import Caller
from sandmesh_gateway.auth.open_calls import OpenCalls
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.lru import LruCache
from sandmesh_gateway.ports import limits, pages
from sandmesh_gateway.rpc.backends import Backends

_CONNECT = re.compile(rb"CONNECT (\w+):")
_CALL_ENDED = (asyncio.InvalidStateError, grpc.aio.AioRpcError, grpc.aio.BaseError)


class Exposure(StrEnum):
    """How a port is reached: with a session's token, or by a private or public preview."""

    API = "api"
    PRIVATE = "private"
    PUBLIC = "public"


@dataclass(frozen=True)
class Grant:
    """The permission to connect to one port, which `PortAuthorizer` gives to a request."""

    caller: Caller
    exposure: Exposure
    # When its connections are closed.
    end_time: float = math.inf

    @property
    def attachment(self) -> Attachment:
        assert isinstance(self.caller.identity, Attachment)
        return self.caller.identity


class Tunnels:
    """Serves Envoy's `CONNECT` requests, and relays each to the port that its grant names."""

    def __init__(self, backends: Backends, verifier: Verifier, open_calls: OpenCalls) -> None:
        self._backends = backends
        self._verifier = verifier
        self._open_calls = open_calls
        self._grants: LruCache[str, Grant] = LruCache(limits.MAX_GRANTS)
        self._counts: Counter[str] = Counter()

    def register(self, grant: Grant) -> str:
        """Remembers a grant, and returns the key that Envoy connects with.

        Envoy keeps a connection pool for each key, so the key covers everything that a connection's
        authority depends on.
        """
        facts = f"{grant.exposure} {grant.caller.key_id} ".encode() + grant.caller.metadata[1]
        key = hashlib.sha256(facts).hexdigest()[:48]
        self._grants.put(key, grant)
        return key

    async def handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        try:
            with contextlib.suppress(OSError, EOFError, asyncio.LimitOverrunError):
                found = _CONNECT.match(await reader.readuntil(b"\r\n\r\n"))
                if grant := found and self._grants.get(found[1].decode()):
                    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
                    # So that `drain` returns only when nothing is left to lose.
                    writer.transport.set_write_buffer_limits(0)
                    # A refusal takes the place of the first response, so it must follow a request.
                    if first := await reader.read(limits.CHUNK_BYTES):
                        await self._run_tunnel(grant, first, reader, writer)
        finally:
            writer.transport.abort()

    async def _run_tunnel(
        self, grant: Grant, first: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        connected = False
        try:
            async with contextlib.AsyncExitStack() as undo:
                undo.enter_context(self._count_tunnel(grant.attachment.sandbox_id))
                self._verifier.check_not_revoked(grant.caller)
                open_call = undo.enter_context(self._open_calls.track(grant.caller))
                if grant.end_time < math.inf:
                    expired = ServiceError(Reason.NOT_FOUND, "this preview has expired")
                    left = grant.end_time - time.time()
                    timer = asyncio.get_running_loop().call_later(left, open_call.end, expired)
                    undo.callback(timer.cancel)
                await undo.enter_async_context(open_call.interruptible())
                call = await self._dial(grant, undo)
                connected = True
                await _relay(call, first, reader, writer)
        except Exception as error:
            refusal = as_service_error(error, "a tunnel to a port")
            if not connected:
                await _refuse(refusal, grant, reader, writer)

    async def _dial(self, grant: Grant, undo: contextlib.AsyncExitStack) -> Any:
        async def attempt(channel: grpc.aio.Channel) -> Any:
            call = PortSessionServiceStub(channel).ConnectPort(metadata=(grant.caller.metadata,))
            undo.callback(call.cancel)
            with contextlib.suppress(*_CALL_ENDED):
                await call.write(ConnectPortRequest(session_id=grant.attachment.session_id))
            await call.read()
            return call

        return await self._backends.call_worker(grant.attachment, attempt)

    @contextlib.contextmanager
    def _count_tunnel(self, sandbox_id: str) -> Iterator[None]:
        if self._counts[sandbox_id] >= limits.MAX_TUNNELS_PER_SANDBOX:
            raise ServiceError(
                Reason.RATE_LIMITED,
                f"the sandbox has {limits.MAX_TUNNELS_PER_SANDBOX} connections to its ports open",
            )
        self._counts[sandbox_id] += 1
        try:
            yield
        finally:
            self._counts[sandbox_id] -= 1
            if not self._counts[sandbox_id]:
                del self._counts[sandbox_id]


async def _relay(
    call: Any, first: bytes, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    """Copies bytes both ways until either side ends. HTTP has no use for a half-close."""

    async def to_guest() -> None:
        data = first
        with contextlib.suppress(OSError, *_CALL_ENDED):
            while data:
                await call.write(ConnectPortRequest(data=data))
                data = await reader.read(limits.CHUNK_BYTES)
            await call.write(ConnectPortRequest(eof=True))
        # After the call has ended, its last events may still be on their way to a slow client.
        if not call.done():
            await asyncio.sleep(limits.LINGER_SECONDS)
            outgoing.cancel()

    async def from_guest() -> None:
        with contextlib.suppress(OSError, *_CALL_ENDED):
            while isinstance(event := await call.read(), PortEvent) and event.HasField("data"):
                writer.write(event.data)
                await writer.drain()

    async with asyncio.TaskGroup() as tasks:
        incoming, outgoing = tasks.create_task(to_guest()), tasks.create_task(from_guest())
        await asyncio.wait([outgoing])
        incoming.cancel()


async def _refuse(
    error: ServiceError, grant: Grant, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
) -> None:
    reply = pages.error_reply(error, for_browser=grant.exposure is not Exposure.API)
    head = "".join(f"{name}: {value}\r\n" for name, value in reply.all_headers)
    writer.write(f"HTTP/1.1 {reply.status} \r\n{head}connection: close\r\n\r\n".encode())
    writer.write(reply.body)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(limits.LINGER_SECONDS):
            while await reader.read(limits.CHUNK_BYTES):
                pass
