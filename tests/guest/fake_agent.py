"""An agent that a test plays by hand, for faults and orders of events that no real one offers."""

import asyncio
import socket

from sandmesh_guest import framing
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker.guest import AgentClient, Processes
from tests.guest.commands import command


def frame(**body) -> bytes:
    return framing.encode(wire.GuestFrame(**body).SerializeToString())


class FakeAgent:
    """The far end of an `AgentClient`, which a test plays by hand."""

    def __init__(self, folder):
        self.processes = Processes(folder, "sbx_a")
        self.guest = AgentClient(self._connect, self.processes)
        self.task = asyncio.create_task(self.guest.run())
        self.connections = asyncio.Queue()
        self.socket = None

    async def _connect(self):
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self.connections.put_nowait(ours)
        return await asyncio.open_connection(sock=theirs)

    async def accept(self) -> None:
        if self.socket:
            self.socket.close()
        self.socket, self.decoder = await self.connections.get(), framing.Decoder()

    async def greet(self, stale=b"", version=framing.VERSION, **fields) -> wire.Hello:
        await self.accept()
        hello = (await self.receive()).hello
        welcome = wire.Welcome(version=version, nonce=hello.nonce, **fields)
        await self.send(stale + framing.MARKER + frame(welcome=welcome))
        return hello

    async def receive(self) -> wire.HostFrame:
        while (payload := self.decoder.take()) is None:
            data = await asyncio.get_running_loop().sock_recv(self.socket, 1 << 16)
            assert data
            self.decoder.feed(data)
        return wire.HostFrame.FromString(payload)

    async def send(self, data: bytes) -> None:
        await asyncio.get_running_loop().sock_sendall(self.socket, data)

    async def start(self) -> str:
        starting = asyncio.create_task(self.guest.start_process(command(["true"])))
        request = (await self.receive()).request
        started = wire.Started(process_id=request.start.process_id, pid=2, cwd="/\x1b[2J")
        await self.send(frame(started=started) + frame(reply=wire.Reply(id=request.id)))
        return (await starting).id
