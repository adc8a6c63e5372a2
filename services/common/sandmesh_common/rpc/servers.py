"""Serves gRPC: on a Unix socket for each caller, or on one port with mutual TLS."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1 import health, health_pb2_grpc

from sandmesh_common.certificates import chain_pem, key_pem
from sandmesh_common.errors import StartupError
from sandmesh_common.rpc.calls import (
    KEEPALIVE_OPTIONS,
    MESSAGE_OPTIONS,
    ErrorInterceptor,
    Register,
    with_error_shape,
)
from sandmesh_common.rpc.guard import Guard
from sandmesh_common.rpc.identities import load_identity
from sandmesh_common.rpc.names import Service, socket_path
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_common.telemetry import probes
from sandmesh_common.tls_folder import Identity, Material

# After this, new calls need a new connection, while open ones go on. So a caller looks its peers
# up again and finds new replicas, and a CA that has left the bundle stops counting.
MAX_CONNECTION_SECONDS = 120
# Lets calls in progress end, and does not hold a stop up for the streams that never do.
_SOCKET_GRACE_SECONDS = 0.5
# By default, gRPC cancels calls at random once a thousand wait to be taken up, as they do while the
# event loop is busy. This is as many as the gateway has connections.
_MAX_PENDING_CALLS = 20_000
_BACKLOG_OPTIONS = [
    ("grpc.server.max_pending_requests", _MAX_PENDING_CALLS),
    ("grpc.server.max_pending_requests_hard_limit", 2 * _MAX_PENDING_CALLS),
]
_PORT_OPTIONS = [
    *MESSAGE_OPTIONS,
    *KEEPALIVE_OPTIONS,
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.max_connection_age_ms", MAX_CONNECTION_SECONDS * 1000),
    ("grpc.server_handshake_timeout_ms", 10_000),
    # Otherwise a second service could bind the same port, and take half of the connections.
    ("grpc.so_reuseport", 0),
]


def _new_server(options: Sequence[tuple[str, Any]], *, observed: bool = True) -> grpc.aio.Server:
    return grpc.aio.server(
        interceptors=[ErrorInterceptor(observed=observed)], options=[*_BACKLOG_OPTIONS, *options]
    )


@contextlib.asynccontextmanager
async def _running(server: grpc.aio.Server, grace: float | None) -> AsyncIterator[None]:
    await server.start()
    try:
        yield
    finally:
        await asyncio.shield(server.stop(grace))


@contextlib.asynccontextmanager
async def serve_socket(
    path: Path,
    register: Register,
    *,
    options: Sequence[tuple[str, Any]] = MESSAGE_OPTIONS,
    grace: float | None = _SOCKET_GRACE_SECONDS,
    observed: bool = True,
) -> AsyncIterator[None]:
    """Serves gRPC on a Unix socket. The caller protects it, by its folder or its umask."""
    server = _new_server(options, observed=observed)
    register(server)
    path.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{path}")
    async with _running(server, grace):
        yield


@contextlib.asynccontextmanager
async def serve_handlers(
    path: Path, services: Mapping[str, Mapping[str, "grpc.RpcMethodHandler[Any, Any]"]]
) -> AsyncIterator[None]:
    """Serves each service's methods on a Unix socket, at the least cost for each call.

    There is no interceptor, and so no telemetry: each handler gets its error shape once, here.
    """
    server = grpc.aio.server(options=[*_BACKLOG_OPTIONS, *MESSAGE_OPTIONS])
    for service, methods in services.items():
        shaped = {
            name: with_error_shape(handler, f"/{service}/{name}", contextlib.nullcontext())
            for name, handler in methods.items()
        }
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, shaped)])
    path.unlink(missing_ok=True)
    server.add_insecure_port(f"unix:{path}")
    async with _running(server, _SOCKET_GRACE_SECONDS):
        yield


def _serve_caller(
    settings: TransportSettings, service: Service, caller: Service, register: Register
) -> contextlib.AbstractAsyncContextManager[None]:
    # A service's umask closes its sockets, until the supervisor opens each to its caller.
    settings.make_run_dir("rpc", mode=0o711)
    return serve_socket(socket_path(settings, callee=service, caller=caller), register)


def _serve_port(
    settings: TransportSettings, callers: Mapping[Service, Register], identity: Identity
) -> contextlib.AbstractAsyncContextManager[None]:
    server = _new_server(_PORT_OPTIONS)
    server.add_generic_rpc_handlers([Guard(callers)])
    try:
        server.add_secure_port(settings.rpc_listen, _credentials(identity))
    except RuntimeError:
        raise StartupError(
            f"SANDMESH_RPC_LISTEN: cannot listen on {settings.rpc_listen};"
            " set it to a free port on a local address"
        ) from None
    return _running(server, settings.drain_seconds)


def _credentials(identity: Identity) -> grpc.ServerCredentials:
    def configure(material: Material) -> grpc.ServerCertificateConfiguration:
        pair = key_pem(material.key), chain_pem(material.chain)
        return grpc.ssl_server_certificate_configuration([pair], chain_pem(material.roots))

    served = identity.current

    def before_handshake() -> Any:
        nonlocal served
        if (material := identity.current) is served:
            return None
        served = material
        return configure(material)

    return grpc.dynamic_ssl_server_credentials(configure(served), before_handshake, True)


@contextlib.asynccontextmanager
async def serve_callers(
    settings: TransportSettings,
    service: Service,
    callers: Mapping[Service, Register],
    identity: Identity | None = None,
) -> AsyncIterator[None]:
    """Serves each caller what its function registers. Only a worker brings its own `identity`."""
    async with contextlib.AsyncExitStack() as servers:
        # The egress service is called only from its own machine.
        if settings.tls_folder and callers and service is not Service.EGRESS:
            identity = identity or load_identity(settings, service)
            await servers.enter_async_context(_serve_port(settings, callers, identity))
        else:
            for caller, register in callers.items():
                if caller is not Service.LOCAL:
                    socket = _serve_caller(settings, service, caller, register)
                    await servers.enter_async_context(socket)
        yield


@contextlib.asynccontextmanager
async def serve(
    settings: TransportSettings, service: Service, callers: Mapping[Service, Register]
) -> AsyncIterator[None]:
    """Serves the callers, and gRPC health on the supervisor's socket, which a fleet has too.

    Enter this only when the service is ready: a health answer means that it can do its job.
    """

    def register_local(server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
        if Service.LOCAL in callers:
            callers[Service.LOCAL](server)

    # Health comes last, once all else answers.
    async with (
        serve_callers(settings, service, callers),
        _serve_caller(settings, service, Service.LOCAL, register_local),
    ):
        with probes.ready():
            yield
