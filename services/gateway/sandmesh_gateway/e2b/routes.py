"""Finds the route and the credential of each request of the E2B API."""

import contextlib
import functools
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from pathlib import Path
from urllib.parse import unquote

from sandmesh.v1.sandboxes_pb2 import State
from sandmesh_common.e2b_hosts import (
    AGENT_PORT,
    INTERPRETER_PORT,
    SANDBOX_TOKEN_HEADER,
    TRAFFIC_TOKEN_HEADER,
)
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import from_dns_label
from sandmesh_common.settings.gateway import GatewaySettings
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.e2b import (
    endpoints,
    errors,
    filesystem,
    interpreter,
    listings,
    metrics,
    network_updates,
    processes,
    sandboxes,
    snapshots,
    transfers,
    views,
)
from sandmesh_gateway.e2b.bodies import parse_query
from sandmesh_gateway.e2b.credentials import Account, Credentials, SandboxAccess
from sandmesh_gateway.e2b.native import ClientRequest
from sandmesh_gateway.e2b.templates import builds, catalog, files
from sandmesh_gateway.http import server
from sandmesh_gateway.http.exchange import Exchange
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
    "PUT /sandboxes/([^/]+)/network": network_updates.replace,
    "GET /sandboxes/([^/]+)/metrics": metrics.series,
    "GET /sandboxes/metrics()": metrics.latest,
    "POST /sandboxes/([^/]+)/snapshots": snapshots.create,
    "GET /snapshots()": snapshots.find,
    "POST /v3/templates()": builds.reserve,
    "GET /templates/[^/]+/files/([^/]+)": files.link,
    "POST /v2/templates/[^/]+/builds/([^/]+)": builds.begin,
    "GET /templates/[^/]+/builds/([^/]+)/status": builds.status,
    "GET /v2/templates()": catalog.find,
    "GET /v2/templates/([^/]+)": catalog.get,
    "GET /templates/aliases/([^/]+)": catalog.exists,
    "GET /templates/([^/]+)/builds": catalog.builds,
    "GET /templates/([^/]+)/tags": catalog.tags,
    "POST /templates/tags()": catalog.assign_tags,
    "DELETE /templates/tags()": catalog.remove_tags,
    "DELETE /templates/([^/]+)": catalog.delete,
}
# It has a signed URL in place of a key.
_BUILD_UPLOAD = f"PUT {endpoints.BUILD_FILES_PATH}"
_PROCEDURES = processes.PROCEDURES | filesystem.PROCEDURES
_Transfer = Callable[[SandboxAccess, Exchange, transfers.Target], Awaitable[Reply | None]]
_TRANSFERS: dict[str, tuple[str, _Transfer]] = {
    "GET": ("read", transfers.download),
    "POST": ("write", transfers.upload),
}


class E2bRoutes:
    """The handlers of the E2B API, one for each plane."""

    def __init__(
        self,
        settings: GatewaySettings,
        proxy: Proxy,
        methods: Iterable[Method],
        rate_limiter: RateLimiter,
    ) -> None:
        self._site = settings.e2b_site
        self._proxy = proxy
        self._methods = {method.descriptor.name: method for method in methods}
        self._credentials = Credentials(settings, proxy, rate_limiter)

    def serve(self, plane: Plane, folder: Path) -> contextlib.AbstractAsyncContextManager[None]:
        socket = endpoints.socket(folder, plane)
        if plane is Plane.MANAGEMENT:
            return server.serve(socket, self._handle_management, errors.api_reply)
        return server.serve(socket, self._handle_data, errors.sandbox_reply)

    async def _handle_management(self, exchange: Exchange) -> Reply:
        incoming = ClientRequest(self._proxy, self._methods, exchange.headers)
        request_line = f"{exchange.verb} {exchange.path.removeprefix(endpoints.PREFIX)}"
        if f"{exchange.verb} {exchange.path}" == _BUILD_UPLOAD:
            return await files.receive(self._credentials, incoming, exchange)
        account = await self._credentials.account(incoming, exchange.headers.get("x-api-key", ""))
        for pattern, route in _ROUTES.items():
            if found := re.fullmatch(pattern, request_line):
                return await route(account, exchange, from_dns_label(unquote(found[1])))
        raise _no_route(request_line)

    async def _handle_data(self, exchange: Exchange) -> Reply | None:
        incoming = ClientRequest(self._proxy, self._methods, exchange.headers)
        headers, request_line = exchange.headers, f"{exchange.verb} {exchange.path}"
        sandbox_id, port = self._target_of(headers)
        token = headers.get(SANDBOX_TOKEN_HEADER, "")
        if port == str(INTERPRETER_PORT):
            return await self._handle_interpreter(incoming, exchange, sandbox_id, token)
        if port != str(AGENT_PORT):
            raise errors.unsupported("reaching a port this way", "use the host from `get_host`")
        authenticate = functools.partial(
            self._credentials.access_by_token, incoming, sandbox_id, token
        )
        if exchange.verb == "POST" and exchange.path in _PROCEDURES:
            return await _PROCEDURES[exchange.path].serve(exchange, authenticate)
        if exchange.path == "/files" and exchange.verb in _TRANSFERS:
            operation, transfer = _TRANSFERS[exchange.verb]
            target = parse_query(transfers.Target, exchange.query)
            if target.signature and not token:
                signature = transfers.signature_of(target, operation)
                access = await self._credentials.access_by_signature(
                    incoming, sandbox_id, signature
                )
            else:
                access = await authenticate()
            return await transfer(access, exchange, target)
        if request_line == _BUILD_UPLOAD:
            return await files.receive(self._credentials, incoming, exchange)
        if request_line == "GET /health":
            return await _health(await authenticate())
        raise _no_route(request_line)

    async def _handle_interpreter(
        self, incoming: ClientRequest, exchange: Exchange, sandbox_id: str, token: str
    ) -> Reply | None:
        credentials, request_line = self._credentials, f"{exchange.verb} {exchange.path}"
        traffic_token = exchange.headers.get(TRAFFIC_TOKEN_HEADER, "")
        is_for_contexts = exchange.path.startswith("/contexts")
        # For these routes, current clients send no other.
        if is_for_contexts and traffic_token and not token:
            access = await credentials.access_by_traffic_token(incoming, sandbox_id, traffic_token)
        else:
            access = await credentials.access_by_token(incoming, sandbox_id, token)
        if is_for_contexts:
            return await interpreter.manage_contexts(access, exchange)
        if request_line == "POST /execute":
            await interpreter.execute(access, exchange)
            return None
        if request_line == "GET /health":
            return await _health(access)
        raise _no_route(request_line)

    def _target_of(self, headers: Mapping[str, str]) -> tuple[str, str]:
        """The sandbox and the port that a request names: by its host, or else by its headers."""
        if target := self._site and self._site.target_of(headers.get("host", "")):
            return target[0], str(target[1])
        sandbox_id = from_dns_label(headers.get(endpoints.SANDBOX_HEADER, ""))
        return sandbox_id, headers.get("e2b-sandbox-port", str(AGENT_PORT))


async def _health(access: SandboxAccess) -> Reply:
    sandbox = await access.native.call("GetSandbox")
    if (current := views.state_of(sandbox)) != State.STATE_RUNNING:
        state = State.Name(current).removeprefix("STATE_").lower()
        raise ServiceError(Reason.WRONG_STATE, f"sandbox {sandbox.id} is {state}")
    return sandboxes.NO_CONTENT


def _no_route(request_line: str) -> ServiceError:
    if found := re.match(r"\w+ /(volumes|secrets)\b", request_line):
        return errors.unsupported_feature(found[1])
    return errors.unsupported(
        f"{request_line[:200]!r} of the E2B API", "docs/e2b.md lists what it does"
    )
