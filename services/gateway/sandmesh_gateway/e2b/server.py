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
from sandmesh_gateway.e2b.credentials import Account, Credentials, Guest
from sandmesh_gateway.e2b.exchange import Exchange
from sandmesh_gateway.e2b.native import Origin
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


class E2b:
    def __init__(self, proxy: Proxy, methods: Iterable[Method], rates: RateLimiter) -> None:
        self._proxy = proxy
        self._methods = {method.descriptor.name: method for method in methods}
        self._credentials = Credentials(proxy, rates)

    def serve(self, plane: Plane, folder: Path) -> contextlib.AbstractAsyncContextManager[None]:
        converse = functools.partial(self._converse, plane)
        return unix_server.serve(endpoints.socket(folder, plane), converse)

    async def _converse(
        self, plane: Plane, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        with contextlib.closing(writer), contextlib.suppress(OSError, h11.ProtocolError):
            exchange = Exchange(reader, writer)
            if not await exchange.receive_head():
                return
            async with asyncio.TaskGroup() as tasks:
                answering = tasks.create_task(self._answer(plane, exchange))
                watching = tasks.create_task(exchange.until_abandoned())
                answering.add_done_callback(lambda _: watching.cancel())
                watching.add_done_callback(lambda _: answering.cancel())
            await exchange.linger()

    async def _answer(self, plane: Plane, exchange: Exchange) -> None:
        origin = Origin(self._proxy, self._methods, exchange.headers)
        manages = plane is Plane.MANAGEMENT
        with contextlib.suppress(ConnectionError, h11.ProtocolError):
            try:
                await (self._manage if manages else self._reach)(origin, exchange)
            except ConnectionError:
                return
            except Exception as failure:
                error = as_service_error(failure, "a request of the E2B API")
                if not exchange.answering:
                    exchange.answer((errors.api_reply if manages else errors.guest_reply)(error))

    async def _manage(self, origin: Origin, exchange: Exchange) -> None:
        asked = f"{exchange.verb} {exchange.path.removeprefix(endpoints.PREFIX)}"
        account = await self._credentials.account(origin, exchange.headers.get("x-api-key", ""))
        for pattern, route in _ROUTES.items():
            if found := re.fullmatch(pattern, asked):
                exchange.answer(await route(account, exchange, unquote(found[1])))
                return
        raise _no_route(asked)

    async def _reach(self, origin: Origin, exchange: Exchange) -> None:
        headers, asked = exchange.headers, f"{exchange.verb} {exchange.path}"
        sandbox_id, token = (
            headers.get(endpoints.SANDBOX_HEADER, ""),
            headers.get("x-access-token", ""),
        )
        if headers.get("e2b-sandbox-port", limits.AGENT_PORT) != limits.AGENT_PORT:
            raise errors.unsupported("reaching a port this way", "use a preview or a port session")
        authenticate = functools.partial(self._credentials.guest, origin, sandbox_id, token)
        if exchange.verb == "POST" and exchange.path in _PROCEDURES:
            await _PROCEDURES[exchange.path].serve(exchange, authenticate)
        elif exchange.path == "/files" and exchange.verb in _TRANSFERS:
            operation, transfer = _TRANSFERS[exchange.verb]
            target = parse_query(transfers.Target, exchange.query())
            if target.signature and not token:
                signature = transfers.signature_of(target, operation)
                guest = await self._credentials.signer(origin, sandbox_id, signature)
            else:
                guest = await authenticate()
            await transfer(guest, exchange, target)
        elif asked == "GET /health":
            exchange.answer(await _health(await authenticate()))
        else:
            raise _no_route(asked)


async def _health(guest: Guest) -> Reply:
    sandbox = await guest.native.call("GetSandbox")
    if sandbox.state != State.STATE_RUNNING:
        state = State.Name(sandbox.state).removeprefix("STATE_").lower()
        raise ServiceError(Reason.WRONG_STATE, f"sandbox {sandbox.id} is {state}")
    return sandboxes.DONE


def _no_route(asked: str) -> ServiceError:
    return errors.unsupported(f"{asked[:200]!r} of the E2B API", "docs/e2b.md lists what it does")
