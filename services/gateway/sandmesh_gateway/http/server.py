"""The HTTP server behind Envoy: aiohttp, on a Unix socket for each handler."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path

from aiohttp import web

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import as_service_error
from sandmesh_gateway import limits
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply

# Returns the whole response, or None once it has streamed one. It is cancelled if its client goes.
Handler = Callable[[Exchange], Awaitable[Reply | None]]


@contextlib.asynccontextmanager
async def serve(
    path: Path, handler: Handler, error_reply: Callable[[ServiceError], Reply] = Reply.of
) -> AsyncIterator[None]:
    """Serves HTTP on a socket. Leaving the block cuts off the requests in progress."""

    async def handle(request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request)
        try:
            if reply := await handler(exchange):
                return _response(reply)
            await exchange.end()
            return exchange.response
        except ConnectionError:
            pass
        except Exception as failure:
            error = as_service_error(failure, f"an HTTP request on {path.name}")
            if not exchange.response.prepared:
                return _response(error_reply(error))
        # A response that fails midway just stops, which every HTTP client notices.
        if request.transport is not None:
            request.transport.close()
        return exchange.response

    class Connection(web.RequestHandler):
        def handle_error(self, *_: object, **__: object) -> web.StreamResponse:
            """Refuses what aiohttp cannot parse. It would log the line, which may be a secret."""
            error = ServiceError(
                Reason.MALFORMED_REQUEST, "the request's method, URL or headers are not valid"
            )
            response = _response(error_reply(error))
            response.force_close()
            return response

    def connect() -> Connection:
        return Connection(
            server,
            loop=loop,
            access_log=None,  # type: ignore[arg-type]
            # A handler that takes a compressed body unpacks it itself, in bounded pieces.
            auto_decompress=False,
            # Envoy has bounded the headers already, and adds a few of its own.
            max_line_size=limits.MAX_HEADER_KIB << 11,
            max_field_size=limits.MAX_HEADER_KIB << 11,
            # Longer than Envoy's, so that it never reuses a connection that is just being closed.
            keepalive_timeout=2 * limits.IDLE_CONNECTION_SECONDS,
            lingering_time=limits.LINGER_SECONDS,
        )

    loop, server = asyncio.get_running_loop(), web.Server(handle, handler_cancellation=True)
    path.unlink(missing_ok=True)
    listener = await loop.create_unix_server(connect, str(path), backlog=limits.SOCKET_BACKLOG)
    try:
        yield
    finally:
        listener.close()
        # This cancels their handlers, for which `shutdown` would only wait.
        for connection in server.connections:
            if connection.transport is not None:
                connection.transport.abort()
        await server.shutdown(limits.HTTP_SHUTDOWN_SECONDS)


def _response(reply: Reply) -> web.Response:
    headers = reply.headers if reply.status == 204 else reply.all_headers
    return web.Response(status=reply.status, body=reply.body, headers=headers)
