"""Lets a fleet's gateway finish its calls before it stops, through Envoy's admin socket."""

import asyncio
import contextlib
from pathlib import Path

from sandmesh_gateway.envoy.parts import Config
from sandmesh_gateway.methods import Plane

_POLL_SECONDS = 0.05
_OPEN_REQUESTS = f"/stats?filter=^http.({'|'.join(Plane)}).downstream_rq_active$"


def admin_socket(folder: Path) -> Path:
    """In a folder of its own, the only one in which Envoy can make a file."""
    return folder / "admin" / "admin.sock"


def admin(folder: Path) -> Config:
    return {
        "address": {"pipe": {"path": str(admin_socket(folder))}},
        "allow_paths": [{"prefix": "/drain_listeners"}, {"prefix": "/stats"}],
        "ignore_global_conn_limit": True,
    }


async def drain(folder: Path, seconds: float) -> None:
    """Streams that outlast `seconds` are cut, and their clients attach again elsewhere."""
    with contextlib.suppress(OSError):
        async with asyncio.timeout(seconds):
            # The first ends each connection with its next answer. The second closes the ports.
            await _ask(folder, "POST /drain_listeners?graceful")
            await _ask(folder, "POST /drain_listeners")
            while True:
                # First, for a request that was on its way, and last, for an answer that is.
                await asyncio.sleep(_POLL_SECONDS)
                lines = (await _ask(folder, f"GET {_OPEN_REQUESTS}")).splitlines()
                counts = [line.split()[-1] for line in lines if line.startswith(b"http.")]
                if counts == [b"0"] * len(Plane):
                    break
            await asyncio.sleep(_POLL_SECONDS)


async def _ask(folder: Path, request: str) -> bytes:
    reader, writer = await asyncio.open_unix_connection(admin_socket(folder))
    with contextlib.closing(writer):
        writer.write(f"{request} HTTP/1.1\r\nhost: admin\r\nconnection: close\r\n\r\n".encode())
        return await reader.read()
