"""Lets a fleet's gateway finish its calls before it stops, through Envoy's admin socket."""

import asyncio
import contextlib
from pathlib import Path

from sandmesh_gateway.envoy.parts import Config
from sandmesh_gateway.methods import Plane

_POLL_SECONDS = 0.05
_OPEN_REQUESTS = f"/stats?filter=^http.({'|'.join(Plane)}).downstream_rq_active$"


def admin_socket(folder: Path) -> Path:
    """The path of Envoy's admin socket, in the only folder in which Envoy can make a file."""
    return folder / "admin" / "admin.sock"


def admin(folder: Path) -> Config:
    """The configuration of Envoy's admin interface, with only the paths that draining needs."""
    return {
        "address": {"pipe": {"path": str(admin_socket(folder))}},
        "allow_paths": [{"prefix": "/drain_listeners"}, {"prefix": "/stats"}],
        "ignore_global_conn_limit": True,
    }


async def drain(folder: Path, seconds: float) -> None:
    """Closes the listeners, and waits up to `seconds` for the open requests to finish.

    Streams that last longer are cut, and their clients attach again elsewhere.
    """
    with contextlib.suppress(OSError):
        async with asyncio.timeout(seconds):
            # The first ends each connection with its next answer. The second closes the ports.
            await _admin_request(folder, "POST /drain_listeners?graceful")
            await _admin_request(folder, "POST /drain_listeners")
            while True:
                # Sleep before counting, for a request in transit, and after, for a response.
                await asyncio.sleep(_POLL_SECONDS)
                lines = (await _admin_request(folder, f"GET {_OPEN_REQUESTS}")).splitlines()
                counts = [line.split()[-1] for line in lines if line.startswith(b"http.")]
                if counts == [b"0"] * len(Plane):
                    break
            await asyncio.sleep(_POLL_SECONDS)


async def _admin_request(folder: Path, request: str) -> bytes:
    reader, writer = await asyncio.open_unix_connection(admin_socket(folder))
    with contextlib.closing(writer):
        writer.write(f"{request} HTTP/1.1\r\nhost: admin\r\nconnection: close\r\n\r\n".encode())
        return await reader.read()
