"""The HTTP server behind Envoy: the check of each JSON request, `/healthz` and `/openapi.json`."""

import asyncio
import contextlib
import functools
import secrets
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import h11

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import as_service_error
from sandmesh_gateway import limits
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.http import strict_json, unix_server
from sandmesh_gateway.http.replies import Reply
from sandmesh_gateway.http.routes import Router
from sandmesh_gateway.methods import Plane
from sandmesh_gateway.ports.authorize import PORT_PREFIX, PortAuthorizer
from sandmesh_gateway.rpc.admission import Admission, run_check

# Envoy puts this before the path of a request that it wants checked. A 200 lets it through.
CHECK_PREFIX = "/check"
HEALTH_PATH = "/healthz"
OPENAPI_PATH = "/openapi.json"
_READ_BYTES = 256 << 10


class WebServer:
    """Answers Envoy's checks of JSON and port requests, and serves the two static paths."""

    def __init__(
        self,
        router: Router,
        admission: Admission,
        verifier: Verifier,
        port_authorizer: PortAuthorizer,
    ) -> None:
        self._router = router
        self._admission = admission
        self._verifier = verifier
        self._port_authorizer = port_authorizer
        # Tells this gateway's answers from those of another that has the same port.
        self.instance = secrets.token_hex(8)

    def serve(self, plane: Plane, path: Path) -> contextlib.AbstractAsyncContextManager[None]:
        return unix_server.serve(path, functools.partial(self._handle_connection, plane))

    async def _handle_connection(
        self, plane: Plane, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=limits.MAX_HEADER_KIB << 11)
        with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
            while received := await _receive(http, reader):
                request, body = received
                try:
                    reply = await self._answer(plane, request, body)
                except Exception as error:
                    reply = Reply.of(as_service_error(error, "an HTTP request's check"))
                if writer.is_closing():
                    return
                writer.write(_encode(http, request, reply))
                await writer.drain()
                http.start_next_cycle()

    async def _answer(self, plane: Plane, request: h11.Request, body: bytes) -> Reply:
        path, _, query = request.target.decode().partition("?")
        if path == OPENAPI_PATH:
            return Reply(200, _openapi_document())
        if path == HEALTH_PATH:
            if not self._verifier.fresh:
                raise ServiceError(Reason.UNAVAILABLE, "the token service is unreachable")
            return Reply(200, b'{"status": "SERVING"}\n', (("sandmesh-instance", self.instance),))
        headers = _headers_of(request)
        if path.startswith(PORT_PREFIX):
            return await self._port_authorizer.handle(
                request.method.decode(), request.target.decode(), headers
            )
        path = path.removeprefix(CHECK_PREFIX)
        await self._check(plane, request.method.decode(), path, query, headers, body)
        return Reply(200)

    async def _check(
        self,
        plane: Plane,
        http_method: str,
        path: str,
        query: str,
        headers: Mapping[str, str],
        body: bytes,
    ) -> None:
        route, variables = self._router.match(plane, http_method, path)
        # Admit first, so that no unauthenticated body is parsed. The proxy charges for the call.
        self._admission.admit(route.method, headers, len(body), charge=False)
        try:
            await run_check(
                len(body) + len(query),
                lambda: strict_json.check_request(route, variables, query, body),
            )
        except ServiceError:
            self._admission.admit(route.method, headers, len(body))
            raise


def _headers_of(request: h11.Request) -> dict[str, str]:
    headers = {name.decode(): value.decode("latin-1") for name, value in request.headers}
    cookies = b"; ".join(value for name, value in request.headers if name == b"cookie")
    return headers | {"cookie": cookies.decode("latin-1")}


@functools.cache
def _openapi_document() -> bytes:
    return (resources.files("sandmesh_gateway") / "openapi.json").read_bytes()


async def _receive(
    http: h11.Connection, reader: asyncio.StreamReader
) -> tuple[h11.Request, bytes] | None:
    request, body = None, bytearray()
    while len(body) <= limits.MAX_REQUEST_BYTES:
        event = http.next_event()
        if event is h11.NEED_DATA:
            http.receive_data(await reader.read(_READ_BYTES))
        elif isinstance(event, h11.Request):
            request = event
        elif isinstance(event, h11.Data):
            body += event.data
        elif isinstance(event, h11.EndOfMessage) and request is not None:
            return request, bytes(body)
        else:
            break
    return None


def _encode(http: h11.Connection, request: h11.Request, reply: Reply) -> bytes:
    headers = [(name.encode(), value.encode("latin-1")) for name, value in reply.all_headers]
    head = http.send(h11.Response(status_code=reply.status, headers=headers))
    body = b"" if request.method == b"HEAD" else http.send(h11.Data(reply.body))
    return head + body + http.send(h11.EndOfMessage())
