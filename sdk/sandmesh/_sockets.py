"""Socket helpers for the local end of a forwarded port."""

import contextlib
import os
import socket
import struct

from sandmesh import _limits
from sandmesh.errors import ConfigurationError, InvalidArgumentError

_RESET_ON_CLOSE = struct.pack("hh" if os.name == "nt" else "ii", 1, 0)


def check_port(port: int, field: str, least: int = 1) -> None:
    if not isinstance(port, int) or not least <= port <= 65535:
        raise InvalidArgumentError(f"{field} must be from {least} to 65535", field=field)


def listen(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    try:
        return socket.create_server(
            (address, port), family=family, backlog=_limits.MAX_FORWARDED_CONNECTIONS
        )
    except OSError as error:
        cause = str(error.strerror).partition(" (")[0]
        raise ConfigurationError(
            f"cannot listen on port {port} of {address} ({cause}); choose another",
            reason="CANNOT_LISTEN",
        ) from None


def reset(connection: socket.socket) -> None:
    """Wakes a socket's reader and makes its close a TCP reset, so no peer sees a clean end."""
    with contextlib.suppress(OSError):
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE)
        connection.shutdown(socket.SHUT_RD)


def was_reset(connection: socket.socket) -> bool:
    """Whether an empty read came from `reset`, and not from the other end."""
    linger = connection.getsockopt(socket.SOL_SOCKET, socket.SO_LINGER, len(_RESET_ON_CLOSE))
    return any(linger)
