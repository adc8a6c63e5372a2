"""Wires the gateway's parts together, and runs them."""

import asyncio
import contextlib
import functools
from pathlib import Path

import grpc
import structlog

from sandmesh_common import rpc
from sandmesh_common.rpc import Service
from sandmesh_common.settings.services import GatewayServiceSettings
from sandmesh_gateway import limits
from sandmesh_gateway.audit.log import AuditLog
from sandmesh_gateway.audit.spool import Spool
from sandmesh_gateway.auth.budgets import Budgets
from sandmesh_gateway.auth.freshness import Freshness
from sandmesh_gateway.auth.open_calls import OpenCalls
from sandmesh_gateway.auth.rate_limits import RateLimiter
from sandmesh_gateway.auth.verifier import Verifier
from sandmesh_gateway.console.pages import ConsolePages
from sandmesh_gateway.e2b.routes import E2bRoutes
from sandmesh_gateway.envoy import config
from sandmesh_gateway.envoy.ports import tunnel_socket
from sandmesh_gateway.envoy.process import EnvoyProcess
from sandmesh_gateway.http import server as http_server
from sandmesh_gateway.http.files import FileRoutes
from sandmesh_gateway.http.routes import Router
from sandmesh_gateway.methods import Plane, load_methods, public_files, service_names
from sandmesh_gateway.ports import unix_server
from sandmesh_gateway.ports.authorize import PortAuthorizer
from sandmesh_gateway.ports.previews import Previews
from sandmesh_gateway.ports.tunnels import Tunnels
from sandmesh_gateway.rpc.admission import Admission
from sandmesh_gateway.rpc.backends import Backends
from sandmesh_gateway.rpc.client_urls import ClientUrls
from sandmesh_gateway.rpc.discovery import Discovery
from sandmesh_gateway.rpc.grpc_adapter import PlaneHandler
from sandmesh_gateway.rpc.proxy import Proxy
from sandmesh_gateway.web import WebRoutes

log = structlog.get_logger()

_SERVER_OPTIONS = [
    ("grpc.max_receive_message_length", limits.MAX_REQUEST_BYTES),
    # Envoy has bounded the headers already, and gRPC would refuse them without our error shape.
    ("grpc.max_metadata_size", limits.MAX_HEADER_KIB << 11),
    ("grpc.absolute_max_metadata_size", limits.MAX_HEADER_KIB << 12),
]


async def main(settings: GatewayServiceSettings) -> None:
    files = public_files()
    methods = load_methods(files)
    envoy = EnvoyProcess(settings)
    await envoy.check_ports()

    open_calls = OpenCalls(settings.max_open_calls)
    freshness = Freshness(settings.revocation_stale_seconds, settings.database_failover_seconds)
    verifier = Verifier(open_calls, freshness)
    rate_limiter = RateLimiter(settings.requests_per_second)
    audit_log = AuditLog(
        Spool(settings.home / "gateway" / "audit.db"), settings.audit_commit_seconds
    )

    def exempt_project() -> str:
        """The project with no budget: by default the only one, since it can slow no other."""
        return "" if settings.cost_per_second else verifier.sole_project_id

    admission = Admission(
        verifier,
        rate_limiter,
        audit_log,
        costs=Budgets(settings.project_budget, exempt_project),
        bad_tokens=Budgets(settings.bad_tokens_per_second),
    )
    backends = Backends(settings)
    urls = ClientUrls(settings)
    proxy = Proxy(admission, verifier, open_calls, backends, urls, settings.audit_reads)
    tunnels = Tunnels(backends, verifier, open_calls)
    port_authorizer = PortAuthorizer(
        settings,
        Previews(backends, verifier, rate_limiter, admission.costs),
        tunnels,
        admission,
        rate_limiter,
    )
    router = Router(methods)
    file_routes = FileRoutes(router, proxy)
    web = WebRoutes(router, admission, verifier, port_authorizer, ConsolePages(settings))
    e2b = E2bRoutes(settings, proxy, methods, rate_limiter)
    discoveries = {plane: Discovery(files, service_names(methods, plane)) for plane in Plane}

    async def set_serving(serving: bool) -> None:
        for discovery in discoveries.values():
            await discovery.set_serving(serving)

    await set_serving(False)
    async with contextlib.AsyncExitStack() as running:
        running.push_async_callback(backends.close)
        await running.enter_async_context(audit_log.sending(backends.channel(Service.TOKENS)))
        for plane in Plane:
            handler = PlaneHandler(proxy, methods, plane)
            socket = config.grpc_socket(envoy.folder, plane)
            await running.enter_async_context(_serve_grpc(socket, discoveries[plane], handler))
            socket = config.web_socket(envoy.folder, plane)
            handle = functools.partial(web.handle, plane)
            await running.enter_async_context(http_server.serve(socket, handle))
            await running.enter_async_context(e2b.serve(plane, envoy.folder))
        socket = tunnel_socket(envoy.folder)
        await running.enter_async_context(unix_server.serve(socket, tunnels.handle_connection))
        socket = config.files_socket(envoy.folder)
        await running.enter_async_context(http_server.serve(socket, file_routes.handle))
        tasks = await running.enter_async_context(asyncio.TaskGroup())
        tasks.create_task(verifier.watch_authority(backends.authority))
        tasks.create_task(verifier.watch_freshness(set_serving))
        tasks.create_task(envoy.run(files, methods))
        await verifier.loaded.wait()
        await envoy.wait_until_serving(web.instance)
        # Before the tasks end, and after the gateway has stopped saying that it is ready.
        running.push_async_callback(envoy.drain)
        async with rpc.serve(settings, Service.GATEWAY, {}):
            log.info("serving", management=settings.listen, data=settings.data_listen)
            await asyncio.Future()


def _serve_grpc(
    path: Path, discovery: Discovery, handler: PlaneHandler
) -> contextlib.AbstractAsyncContextManager[None]:
    def register(server: grpc.aio.Server) -> None:
        discovery.register(server)
        # Last, since it answers every name.
        server.add_generic_rpc_handlers([handler])

    return rpc.serve_socket(path, register, options=_SERVER_OPTIONS, grace=None, observed=False)
