"""Serves the E2B API behind Envoy: finds each request's route and its credential."""

import asyncio
import contextlib
import functools
import re
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path
from urllib.parse import unquote

import h11

from sandmesh.v1.sandboxes_pb2 import State
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import as_service_error
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.e2b import (
    endpoints,
    errors,
    filesystem,
    limits,
    listings,
    processes,
    sandboxes,
    snapshots,
    transfers,
)
from sandmesh_gateway.e2b.bodies import parse_query
from sandmesh_gateway.e2b.credentials import Account, Credentials, SandboxAccess
from sandmesh_gateway.e2b.exchange import Exchange
from sandmesh_gateway.e2b.native import ClientRequest
from sandmesh_gateway.http import unix_server
from sandmesh_gateway.http.replies import Reply
from sandmesh_gateway.methods import Method, Plane
from sandmesh_gateway.rpc.proxy import Proxy

# Each is given the id in its path, if it has one.
_ROUTES: dict[str, Callable[[Account, Exchange, str], Awaitable[Reply]]] = {
    "POST (?:/v2)?/sandboxes()": sandboxes.create,
    "GET /v2/sandboxes()": listings.sandboxes,
    "GET /sandboxes/(?!metrics$)([^/]+)": sandboxes.get,
    "DELETE /sandboxes/([^/]+)": sandboxes.kill,
    "POST (?:/v2)?/sandboxes/([^/]+)/connect": sandboxes.connect,
    "POST /sandboxes/([^/]+)/timeout": sandboxes.set_timeout,
    "POST /sandboxes/([^/]+)/pause": sandboxes.pause,
    "POST /sandboxes/([^/]+)/fork": sandboxes.fork,
    "PUT /sandboxes/([^/]+)/network": sandboxes.set_network,
    "GET /sandboxes/([^/]+)/metrics": listings.metrics,
    "POST /sandboxes/([^/]+)/snapshots": snapshots.create,
    "GET /snapshots()": snapshots.find,
    "DELETE /templates/(?!tags$)([^/]+)": snapshots.delete,
}
_PROCEDURES = processes.PROCEDURES | filesystem.PROCEDURES
_TRANSFERS = {"GET": ("read", transfers.download), "POST": ("write", transfers.upload)}


class E2bServer:
    """Serves the E2B API on a Unix socket for each plane."""

    def __init__(self, proxy: Proxy, methods: Iterable[Method], rate_limiter: RateLimiter) -> None:
        self._proxy = proxy
        self._methods = {method.descriptor.name: method for method in methods}
        self._credentials = Credentials(proxy, rate_limiter)

    def serve(self, plane: Plane, folder: Path) -> contextlib.AbstractAsyncContextManager[None]:
        handle_connection = functools.partial(self._handle_connection, plane)
        return unix_server.serve(endpoints.socket(folder, plane), handle_connection)

    async def _handle_connection(
        self, plane: Plane, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
            exchange = Exchange(reader, writer)
            if not await exchange.receive_head():
                return
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(plane, exchange))
                watching = tasks.create_task(exchange.until_disconnected())
                answering.add_done_callback(lambda _: watching.cancel())
                watching.add_done_callback(lambda _: answering.cancel())
            await exchange.linger()

    async def _answer(self, plane: Plane, exchange: Exchange) -> None:
        incoming = ClientRequest(self._proxy, self._methods, exchange.headers)
        is_management = plane is Plane.MANAGEMENT
        with contextlib.suppress(ConnectionError, h11.ProtocolError):
            try:
                await (self._handle_management if is_management else self._handle_data)(
                    incoming, exchange
                )
            except ConnectionError:
                return
            except Exception as failure:
                error = as_service_error(failure, "a request of the E2B API")
                if not exchange.answering:
                    exchange.answer(
                        (errors.api_reply if is_management else errors.sandbox_reply)(error)
                    )

    async def _handle_management(self, incoming: ClientRequest, exchange: Exchange) -> None:
        request_line = f"{exchange.verb} {exchange.path.removeprefix(endpoints.PREFIX)}"
        account = await self._credentials.account(incoming, exchange.headers.get("x-api-key", ""))
        for pattern, route in _ROUTES.items():
            if found := re.fullmatch(pattern, request_line):
                exchange.answer(await route(account, exchange, unquote(found[1])))
                return
        raise _no_route(request_line)

    async def _handle_data(self, incoming: ClientRequest, exchange: Exchange) -> None:
        headers, request_line = exchange.headers, f"{exchange.verb} {exchange.path}"
        sandbox_id, token = (
            headers.get(endpoints.SANDBOX_HEADER, ""),
            headers.get("x-access-token", ""),
        )
        if headers.get("e2b-sandbox-port", limits.AGENT_PORT) != limits.AGENT_PORT:
            raise errors.unsupported("reaching a port this way", "use a preview or a port session")
        authenticate = functools.partial(
            self._credentials.access_by_token, incoming, sandbox_id, token
        )
        if exchange.verb == "POST" and exchange.path in _PROCEDURES:
            await _PROCEDURES[exchange.path].serve(exchange, authenticate)
        elif exchange.path == "/files" and exchange.verb in _TRANSFERS:
            operation, transfer = _TRANSFERS[exchange.verb]
            target = parse_query(transfers.Target, exchange.query())
            if target.signature and not token:
                signature = transfers.signature_of(target, operation)
                access = await self._credentials.access_by_signature(
                    incoming, sandbox_id, signature
                )
            else:
                access = await authenticate()
            await transfer(access, exchange, target)
        elif request_line == "GET /health":
            exchange.answer(await _health(await authenticate()))
        else:
            raise _no_route(request_line)


async def _health(access: SandboxAccess) -> Reply:
    sandbox = await access.native.call("GetSandbox")
    if sandbox.state != State.STATE_RUNNING:
        state = State.Name(sandbox.state).removeprefix("STATE_").lower()
        raise ServiceError(Reason.WRONG_STATE, f"sandbox {sandbox.id} is {state}")
    return sandboxes.NO_CONTENT


def _no_route(request_line: str) -> ServiceError:
    return errors.unsupported(
        f"{request_line[:200]!r} of the E2B API", "docs/e2b.md lists what it does"
    )
