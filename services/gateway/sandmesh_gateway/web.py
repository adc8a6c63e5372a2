"""Answers Envoy's checks of JSON and port requests, `/healthz`, `/openapi.json` and `/console`."""

import functools
import secrets
from importlib import resources

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.console import pages
from sandmesh_gateway.http import strict_json
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply
from sandmesh_gateway.http.routes import Router
from sandmesh_gateway.methods import Plane
from sandmesh_gateway.ports.authorize import PORT_PREFIX, PortAuthorizer
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER, Admission, run_check
from sandmesh_gateway.rpc.strict_binary import ValueBudget

# Envoy puts this before the path of a request that it wants checked. A 200 lets it through.
CHECK_PREFIX = "/check"
HEALTH_PATH = "/healthz"
OPENAPI_PATH = "/openapi.json"


class WebRoutes:
    """The handler of each plane's `web` socket."""

    def __init__(
        self,
        router: Router,
        admission: Admission,
        verifier: Verifier,
        port_authorizer: PortAuthorizer,
        console: pages.ConsolePages,
    ) -> None:
        self._console = console
        self._router = router
        self._admission = admission
        self._verifier = verifier
        self._port_authorizer = port_authorizer
        # Tells this gateway's answers from those of another that has the same port.
        self.instance = secrets.token_hex(8)

    async def handle(self, plane: Plane, exchange: Exchange) -> Reply:
        path = exchange.path
        if path == OPENAPI_PATH:
            return Reply(200, _openapi_document())
        if path == HEALTH_PATH:
            if not self._verifier.fresh:
                raise ServiceError(Reason.UNAVAILABLE, "the token service is unreachable")
            return Reply(200, b'{"status": "SERVING"}\n', (("sandmesh-instance", self.instance),))
        if path.startswith(pages.PREFIX):
            return await self._console.handle(exchange)
        if path.startswith(PORT_PREFIX):
            return await self._port_authorizer.handle(
                exchange.verb, exchange.target, exchange.headers
            )
        await self._check(plane, exchange)
        return Reply(200)

    async def _check(self, plane: Plane, exchange: Exchange) -> None:
        headers, query, body = exchange.headers, exchange.query, await exchange.body()
        path = exchange.path.removeprefix(CHECK_PREFIX)
        route, variables = self._router.match(plane, exchange.verb, path)
        # Admit first, so that no unauthenticated body is parsed. The proxy charges for the call.
        caller = await self._admission.admit(route.method, headers, len(body), charge=False)
        values = ValueBudget()
        try:
            await run_check(
                len(body) + len(query),
                lambda: strict_json.check_request(route, variables, query, body, values),
            )
        except ServiceError:
            await self._admission.admit(route.method, headers, len(body))
            raise
        finally:
            address = headers.get(ADDRESS_HEADER, "")
            self._admission.charge_check(route.method, caller, address, values.spent)


@functools.cache
def _openapi_document() -> bytes:
    return (resources.files("sandmesh_gateway") / "openapi.json").read_bytes()
