"""The resolver's sockets. The firewall redirects every slot's port 53 to them."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import structlog

from sandmesh_egress import limits
from sandmesh_egress.kernel.packets import enlarge_buffer
from sandmesh_egress.resolver.answers import Resolve, reply_to
from sandmesh_egress.sandboxes.registry import Registry
from sandmesh_egress.sandboxes.sandbox import Sandbox

log = structlog.get_logger()


class _Server(asyncio.DatagramProtocol):
    def __init__(self, registry: Registry, resolve: Resolve, rate: int) -> None:
        self._registry = registry
        self._resolve = resolve
        self._rate = rate
        self.transport: asyncio.DatagramTransport | None = None
        self.tasks: set[asyncio.Task[None]] = set()

    def datagram_received(self, data: bytes, addr: tuple[str | Any, int]) -> None:
        # The firewall has limited their rate.
        if sandbox := self._registry.get(addr[0]):
            self._spawn(self._serve_datagram(data[: limits.MAX_QUERY_BYTES + 1], addr, sandbox))

    def connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        peer = writer.get_extra_info("peername")
        sandbox = self._registry.get(peer[0]) if peer else None
        if sandbox is None or sandbox.dns_connections >= limits.MAX_DNS_CONNECTIONS_PER_SANDBOX:
            writer.transport.abort()
            return
        sandbox.dns_connections += 1
        self._spawn(self._serve_stream(reader, writer, sandbox))

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self.tasks.add(task)
        task.add_done_callback(self.tasks.discard)

    async def _reply(self, packet: bytes, sandbox: Sandbox, *, tcp: bool) -> bytes | None:
        try:
            reply = await reply_to(packet, sandbox, self._resolve, tcp=tcp)
        except Exception as error:
            log.error("cannot answer a query", sandbox_id=sandbox.id, exc_info=error)
            return None
        # By now the slot may be another sandbox's.
        return reply if self._registry.get(sandbox.source) is sandbox else None

    async def _serve_datagram(self, packet: bytes, peer: tuple[str, int], sandbox: Sandbox) -> None:
        reply = await self._reply(packet, sandbox, tcp=False)
        if reply and self.transport:
            self.transport.sendto(reply, peer)

    async def _serve_stream(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, sandbox: Sandbox
    ) -> None:
        try:
            with contextlib.suppress(OSError, asyncio.IncompleteReadError):
                while await self._serve_one(reader, writer, sandbox):
                    pass
        finally:
            sandbox.dns_connections -= 1
            writer.transport.abort()

    async def _serve_one(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, sandbox: Sandbox
    ) -> bool:
        async with asyncio.timeout(limits.DNS_CONNECTION_IDLE_SECONDS):
            await writer.drain()
            length = int.from_bytes(await reader.readexactly(2))
            if length > limits.MAX_QUERY_BYTES:
                return False
            packet = await reader.readexactly(length)
        # One packet can hold many queries, so the firewall cannot count these.
        now = time.monotonic()
        due = max(sandbox.next_tcp_query, now - limits.BURST_SECONDS) + 1 / self._rate
        sandbox.next_tcp_query = due
        await asyncio.sleep(max(due - now, 0))
        reply = await self._reply(packet, sandbox, tcp=True)
        if reply is None or writer.is_closing():
            return False
        writer.write(len(reply).to_bytes(2) + reply)
        return True


@contextlib.asynccontextmanager
async def serve_dns(
    address: str, registry: Registry, resolve: Resolve, rate: int
) -> AsyncIterator[tuple[int, int]]:
    """Serves DNS on `address`. Yields the UDP port and the TCP port."""
    server = _Server(registry, resolve, rate)
    datagrams = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
    enlarge_buffer(datagrams)
    datagrams.bind((address, 0))
    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_datagram_endpoint(lambda: server, sock=datagrams)
    server.transport = transport
    streams = await asyncio.start_server(server.connected, address, 0, limit=limits.MAX_QUERY_BYTES)
    try:
        yield datagrams.getsockname()[1], streams.sockets[0].getsockname()[1]
    finally:
        streams.close()
        transport.close()
        for task in server.tasks:
            task.cancel()
        await asyncio.gather(*server.tasks, return_exceptions=True)
