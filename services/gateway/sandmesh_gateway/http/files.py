"""The HTTP routes whose body is a file's bytes (`google.api.HttpBody`).

Envoy's transcoder could carry them, but it ends a download that has failed as if it were whole, and
knows nothing of `Range`. So they are transcoded here, and then relayed like any other call.
"""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator
from email.utils import formatdate
from typing import Any
from urllib.parse import parse_qsl, unquote

import h11
from google.protobuf import json_format

from sandmesh.v1.files_pb2 import ReadEvent, ReadFileRequest, ReadStart, WriteEvent
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import as_service_error
from sandmesh_gateway import limits
from sandmesh_gateway.http import strict_json
from sandmesh_gateway.http.replies import Reply
from sandmesh_gateway.http.routes import Route, Router
from sandmesh_gateway.methods import Plane
from sandmesh_gateway.rpc.proxy import Proxy

_READ_BYTES = 512 << 10
# Any other form of the header is ignored, as HTTP allows.
_RANGE = re.compile(r"bytes=([0-9]{0,18})-([0-9]{0,18})")
# How long the rest of a refused upload is read, so that Envoy gets the refusal and not a reset.
_LINGER_SECONDS = 2.0


class FileRoutes:
    """Serves uploads and downloads, by transcoding them to calls on the proxy."""

    def __init__(self, router: Router, proxy: Proxy) -> None:
        self._router = router
        self._proxy = proxy

    async def handle_connection(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        """Serves one request. A download that fails just stops, which every HTTP client notices."""
        with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
            call = _Transfer(reader, writer)
            if not await call.receive_head():
                return
            try:
                await self._relay(call)
            except ConnectionError:
                return
            except Exception as error:
                call.refuse(as_service_error(error, "a file's HTTP route"))
            await writer.drain()
            await call.linger()

    async def _relay(self, call: "_Transfer") -> None:
        path, _, query = call.target.partition("?")
        verb = "GET" if call.verb == "HEAD" else call.verb
        route, variables = self._router.match(Plane.DATA, verb, path)
        method = route.method
        self._proxy.admission.admit(method, call.headers, 0, charge=False)
        try:
            request = _request_of(route, variables, query)
        except ServiceError:
            self._proxy.admission.admit(method, call.headers, 0)
            raise
        if method.streams_requests:
            call.begin_upload(request)
        else:
            call.begin_download(request)
        later = call.requests() if method.streams_requests else None
        events = self._proxy.stream(method, call.headers, request.SerializeToString(), later)
        with contextlib.suppress(_ResponseComplete):
            async with contextlib.aclosing(events):
                async for event in events:
                    await call.write(event)
        raise ServiceError(Reason.UNAVAILABLE, "the transfer was cut; try again")


def _request_of(route: Route, variables: dict[str, str], query: str) -> Any:
    strict_json.check_request(route, variables, query, b"")
    request = route.method.request_type()
    for name, text in parse_qsl(query, keep_blank_values=True):
        if name == "finish" or "." in name:
            raise ServiceError(
                Reason.INVALID_FIELD, f"{name} cannot be a query parameter", field=name
            )
        fields = route.method.descriptor.input_type
        field = fields.fields_by_camelcase_name.get(name) or fields.fields_by_name[name]
        value = text == "true" if field.type == field.TYPE_BOOL else text
        json_format.ParseDict({name: value}, request)
    return json_format.ParseDict({name: unquote(text) for name, text in variables.items()}, request)


class _ResponseComplete(Exception):
    """The client has all that it asked for, though the stream has more."""


class _Transfer:
    """One upload or download, and its connection."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.verb = self.target = ""
        self.headers: dict[str, str] = {}
        self._reader = reader
        self._writer = writer
        self._http = h11.Connection(h11.SERVER, limits.MAX_HEADER_KIB << 11)
        self._upload: Any = None
        self._ranged = False
        self._media_type = "application/x-tar"

    async def receive_head(self) -> bool:
        if not isinstance(head := await self._next_event(), h11.Request):
            return False
        self.verb, self.target = head.method.decode(), head.target.decode()
        self.headers = {name.decode(): value.decode("latin-1") for name, value in head.headers}
        return True

    def begin_upload(self, request: Any) -> None:
        if "content-range" in self.headers:
            raise ServiceError(Reason.MALFORMED_REQUEST, "an upload cannot resume; send all of it")
        self._upload = type(request)

    def begin_download(self, request: Any) -> None:
        if not isinstance(request, ReadFileRequest):
            return
        self._media_type = "application/octet-stream"
        if (etag := self.headers.get("if-match", "*")) != "*":
            request.etag = etag.strip('"')
        found = _RANGE.fullmatch(self.headers.get("range", "").strip())
        # We cannot know beforehand whether `If-Range` holds, and the whole file is always right.
        if not found or "if-range" in self.headers or request.offset or request.HasField("length"):
            return
        first, last = found.groups()
        if first and (not last or int(last) >= int(first)):
            self._ranged, request.offset = True, int(first)
            if last:
                request.length = int(last) - int(first) + 1
        elif last and not first and int(last):
            self._ranged, request.offset = True, -int(last)

    async def requests(self) -> AsyncIterator[bytes]:
        while self._http.their_state is h11.SEND_BODY:
            yield await self._read()

    async def _read(self) -> bytes:
        request, chunks = self._upload(), []
        try:
            event = await self._next_event()
            while isinstance(event, h11.Data):
                chunks.append(event.data)
                event = self._http.next_event()
        except (OSError, h11.ProtocolError):
            raise ServiceError(Reason.MALFORMED_REQUEST, "the upload was cut off") from None
        request.body.data = b"".join(chunks)
        request.finish = isinstance(event, h11.EndOfMessage)
        return bytes(request.SerializeToString())

    async def write(self, data: bytes) -> None:
        if self._upload is not None:
            written = WriteEvent.FromString(data)
            if written.HasField("error"):
                self.refuse(ServiceError.from_status(written.error))
            elif written.HasField("result"):
                body = json_format.MessageToJson(
                    written, indent=None, always_print_fields_with_no_presence=True
                )
                self._answer(Reply(200, body.encode() + b"\n"))
            return
        event = ReadEvent.FromString(data)
        match event.WhichOneof("event"):
            case "start":
                self._start(event.start)
            case "body":
                self._send(h11.Data(event.body.data))
            case "end":
                self._send(h11.EndOfMessage())
        await self._writer.drain()

    def refuse(self, error: ServiceError) -> None:
        """Answers with an error, unless the response has begun."""
        reply = Reply.of(error)
        if self._ranged and error.reason is Reason.OUT_OF_RANGE:
            reply = Reply(416, reply.body)
        self._answer(reply)

    async def linger(self) -> None:
        if self._upload is None and self.verb in ("GET", "HEAD"):
            return
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LINGER_SECONDS):
                while await self._reader.read(_READ_BYTES):
                    pass

    def _start(self, start: ReadStart) -> None:
        status, headers = 200, [("content-type", self._media_type)]
        # The guest wrote these bytes, so a browser must not guess what they are.
        headers.append(("x-content-type-options", "nosniff"))
        if start.HasField("size"):
            headers += [
                ("content-length", str(start.size)),
                ("accept-ranges", "bytes"),
                ("etag", f'"{start.file.etag}"'),
                ("last-modified", formatdate(max(0, start.file.modify_time.seconds), usegmt=True)),
            ]
        if self._ranged:
            if not start.size:
                error = ServiceError(Reason.OUT_OF_RANGE, "the file has no bytes in that range")
                whole = ("content-range", f"bytes */{start.file.size}")
                self._answer(Reply(416, Reply.of(error).body, (whole,)))
                raise _ResponseComplete
            last = start.offset + start.size - 1
            headers.append(("content-range", f"bytes {start.offset}-{last}/{start.file.size}"))
            status = 206
        self._send(h11.Response(status_code=status, headers=[*headers, ("connection", "close")]))
        if self.verb == "HEAD":
            raise _ResponseComplete

    def _answer(self, reply: Reply) -> None:
        if self._http.our_state is h11.SEND_RESPONSE:
            headers = [*reply.all_headers, ("connection", "close")]
            self._send(h11.Response(status_code=reply.status, headers=headers))
            if self.verb != "HEAD":
                self._send(h11.Data(reply.body))
            self._send(h11.EndOfMessage())

    def _send(self, event: h11.Event) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError
        self._writer.write(self._http.send(event) or b"")

    async def _next_event(self) -> object:
        while (event := self._http.next_event()) is h11.NEED_DATA:
            self._http.receive_data(await self._reader.read(_READ_BYTES))
        return event
