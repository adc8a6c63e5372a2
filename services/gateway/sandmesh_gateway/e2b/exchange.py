"""One HTTP request from Envoy, and its answer. Either may be a stream."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Iterable
from urllib.parse import parse_qsl

import h11

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.http.replies import Reply
from sandmesh_gateway.limits import MAX_HEADER_KIB, MAX_REQUEST_BYTES


def json_reply(status: int, body: object, *headers: tuple[str, str]) -> Reply:
    return Reply(status, json.dumps(body).encode(), headers)


def too_large() -> ServiceError:
    return ServiceError(
        Reason.LIMIT_EXCEEDED, f"a request may be at most {MAX_REQUEST_BYTES >> 20} MiB"
    )


class Exchange:
    """Reads one request from a connection, and writes its response."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.verb = self.path = self._query = ""
        self.headers: dict[str, str] = {}
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER, MAX_HEADER_KIB << 11)
        self._received = asyncio.Event()

    async def receive_head(self) -> bool:
        if not isinstance(head := await self._next_event(), h11.Request):
            return False
        self.verb = head.method.decode()
        self.path, _, self._query = head.target.decode("latin-1").partition("?")
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        length = self.headers.get("content-length", "0")
        if length == "0" and "transfer-encoding" not in self.headers:
            await self.body()
        return True

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def answering(self) -> bool:
        return self._http.our_state is not h11.SEND_RESPONSE

    def query(self) -> dict[str, str]:
        """Parses the query. Only `state` may repeat, and its values are joined with commas."""
        try:
            pairs = parse_qsl(self._query, errors="strict")
        except UnicodeError:
            raise ServiceError(Reason.MALFORMED_REQUEST, "the query is not UTF-8") from None
        found: dict[str, str] = {}
        for name, value in pairs:
            if name in found and name != "state":
                raise ServiceError(Reason.INVALID_FIELD, f"{name[:80]!r} is given twice")
            found[name] = f"{found[name]},{value}" if name in found else value
        return found

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yields the body, and raises if it is cut off."""
        while self._http.their_state is h11.SEND_BODY:
            parts = []
            try:
                event = await self._next_event()
                while isinstance(event, h11.Data):
                    parts.append(event.data)
                    event = self._http.next_event()
            except (OSError, h11.ProtocolError):
                raise ServiceError(Reason.MALFORMED_REQUEST, "the request was cut off") from None
            if isinstance(event, h11.EndOfMessage):
                self._received.set()
            if parts:
                yield b"".join(parts)

    async def body(self) -> bytes:
        body = bytearray()
        async for chunk in self.chunks():
            body += chunk
            if len(body) > MAX_REQUEST_BYTES:
                raise too_large()
        return bytes(body)

    async def until_disconnected(self) -> None:
        """Returns when the client has gone. Until the body has been read, reading it notices."""
        await self._received.wait()
        with contextlib.suppress(OSError):
            await self._reader.read(1)

    def begin(self, status: int, headers: Iterable[tuple[str, str]]) -> None:
        self._send(h11.Response(status_code=status, headers=[*headers, ("connection", "close")]))

    async def write(self, data: bytes) -> None:
        self._send(h11.Data(data))
        await self._writer.drain()

    def end(self) -> None:
        self._send(h11.EndOfMessage())

    def answer(self, reply: Reply) -> None:
        self.begin(reply.status, reply.all_headers if reply.status != 204 else reply.headers)
        if reply.body and self.verb != "HEAD":
            self._send(h11.Data(reply.body))
        self.end()

    async def linger(self) -> None:
        if not self._received.is_set():
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(limits.LINGER_SECONDS):
                    while await self._reader.read(limits.CHUNK_BYTES):
                        pass

    def _send(self, event: h11.Event) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(self._http.send(event) or b"")

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(limits.CHUNK_BYTES))
        return event
