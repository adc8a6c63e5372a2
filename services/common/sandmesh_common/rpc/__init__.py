"""Calls between services.

On one machine, a service listens on one Unix socket for each of its callers, to which only that
caller's user can connect. In a fleet it has one port with mutual TLS, and the caller's certificate
takes the place of the socket. Either way, a caller is offered only what it may use.
"""

from sandmesh_common.rpc.calls import (
    ACCEPTED_KEY,
    ATTACHMENT_KEY,
    MAX_INTERNAL_MESSAGE_BYTES,
    PRINCIPAL_KEY,
    Context,
    ErrorInterceptor,
    Register,
    abort,
    as_service_error,
    read_metadata,
)
from sandmesh_common.rpc.channels import Dialer, connect
from sandmesh_common.rpc.handlers import at_any_level
from sandmesh_common.rpc.names import Service, address, socket_path
from sandmesh_common.rpc.pool import ChannelPool
from sandmesh_common.rpc.servers import serve, serve_callers, serve_handlers, serve_socket

__all__ = [
    "ACCEPTED_KEY",
    "ATTACHMENT_KEY",
    "MAX_INTERNAL_MESSAGE_BYTES",
    "PRINCIPAL_KEY",
    "ChannelPool",
    "Context",
    "Dialer",
    "ErrorInterceptor",
    "Register",
    "Service",
    "abort",
    "address",
    "as_service_error",
    "at_any_level",
    "connect",
    "read_metadata",
    "serve",
    "serve_callers",
    "serve_handlers",
    "serve_socket",
    "socket_path",
]
