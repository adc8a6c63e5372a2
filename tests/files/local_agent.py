"""The real agent's server as a plain process, with the real worker's side, and no VM between."""

import asyncio
import select
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sandmesh_guest.agent.loop import Loop
from sandmesh_guest.agent.server import Server
from sandmesh_worker.guest import AgentClient, Processes

OWN_ADDRESS = "127.0.0.9"


@dataclass
class FakeIdentity:
    """Cannot be prepared, which would set this machine's clock and name."""

    cwd: str
    user: str = ""
    address: str = OWN_ADDRESS


class FakeCgroups:
    def join_transfers(self) -> None:
        pass

    def remove_retired(self) -> None:
        pass


class FakeDisk:
    """Leaves this machine's disks alone."""

    def thaw(self) -> None:
        pass

    def flush(self, then, *, freeze=False) -> None:
        then()


@dataclass
class LocalAgent:
    guest: AgentClient
    processes: Processes
    pid: int
    # The working directory of its users.
    home: Path


@asynccontextmanager
async def local_agent(folder: Path, home: Path) -> AsyncIterator[LocalAgent]:
    path = str(folder / "agent.sock")
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        arguments = (__file__, str(listener.fileno()), home)
        agent = await asyncio.create_subprocess_exec(
            sys.executable, *arguments, pass_fds=[listener.fileno()]
        )
    processes = Processes(folder / "output", "sbx_local")
    guest = AgentClient(lambda: asyncio.open_unix_connection(path), processes)
    talking = asyncio.create_task(guest.run())
    try:
        yield LocalAgent(guest, processes, agent.pid, home)
    finally:
        talking.cancel()
        agent.kill()
        await agent.wait()
        with suppress(asyncio.CancelledError):
            await talking


def main() -> None:
    listener = socket.socket(fileno=int(sys.argv[1]))
    loop = Loop()
    server = Server(loop, FakeIdentity(sys.argv[2]), FakeCgroups(), FakeDisk())

    def accept() -> None:
        connection, _ = listener.accept()
        connection.setblocking(False)
        server.link.attach(connection.detach())

    loop.watch(listener.fileno(), select.EPOLLIN, accept)
    loop.on_child_exit(server.reap)
    # As in a guest, where the interpreter's files are out of reach after the boot.
    sys.path.clear()
    while True:
        loop.run_once(server.needs_ticks)
        server.tick()


if __name__ == "__main__":
    main()
