"""Commands in a real guest, without a worker.

async with attach(vm, folder) as (guest, processes):
    await guest.prepare(Identity("box"))
    result = await run(guest, processes, ["uname", "-r"])     # a string goes through `sh -c`
"""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

from sandmesh.v1.processes_pb2 import STREAM_STDERR, STREAM_STDOUT, Outcome, Process
from sandmesh_common.ids import new_id
from sandmesh_worker.guest import AgentClient, GuestFault, Processes


@dataclass(frozen=True)
class Result:
    stdout: bytes
    stderr: bytes
    outcome: Outcome
    dropped: int

    @property
    def exit_code(self) -> int | None:
        return self.outcome.exit_code if self.outcome.HasField("exit_code") else None

    @property
    def text(self) -> str:
        """The output of a command that must have succeeded, without its last newline."""
        assert self.exit_code == 0, self
        return self.stdout.decode().removesuffix("\n")


@asynccontextmanager
async def attach(vm, where: Path | Processes) -> AsyncIterator[tuple[AgentClient, Processes]]:
    """Runs an `AgentClient` on a running VM.

    After a `GuestFault` its processes are lost, as in a worker, so that no reader waits for ever.
    The fault is raised on the way out.
    """
    processes = where if isinstance(where, Processes) else Processes(where, new_id("sbx"))
    guest = AgentClient(vm.connect, processes)

    async def run_client() -> None:
        try:
            await guest.run()
        except GuestFault as fault:
            processes.lose_running(str(fault))
            raise

    task = asyncio.create_task(run_client())
    try:
        yield guest, processes
    finally:
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task


def command(argv: str | Sequence[str], *, timeout: float | None = None, **fields) -> Process:
    return Process(
        id=new_id("prc"),
        argv=["sh", "-c", argv] if isinstance(argv, str) else argv,
        timeout=None if timeout is None else timedelta(seconds=timeout),
        **fields,
    )


async def start(guest: AgentClient, argv: str | Sequence[str], **fields) -> str:
    """Returns the process's id. `fields` are those of `Process`."""
    return (await guest.start_process(command(argv, **fields))).id


async def collect(processes: Processes, process_id: str, offset: int = 0) -> Result:
    """Reads to the outcome, and checks that every offset follows from the last."""
    streams = {STREAM_STDOUT: bytearray(), STREAM_STDERR: bytearray()}
    dropped = 0
    async for event in processes.read_output(process_id, offset):
        if event.HasField("chunk"):
            assert event.chunk.offset == offset
            streams[event.chunk.stream] += event.chunk.data
            offset += len(event.chunk.data)
        elif event.HasField("gap"):
            assert event.gap.offset == offset
            offset += event.gap.size
            dropped += event.gap.size
    assert event.HasField("outcome")
    return Result(*map(bytes, streams.values()), event.outcome, dropped)


async def run(
    guest: AgentClient, processes: Processes, argv: str | Sequence[str], **fields
) -> Result:
    return await collect(processes, await start(guest, argv, **fields))


async def expect(processes: Processes, process_id: str, wanted: bytes) -> bytes:
    """Waits until the process has printed `wanted`, and returns its output so far."""
    seen = b""
    async with asyncio.timeout(90), aclosing(processes.read_output(process_id)) as events:
        async for event in events:
            seen += event.chunk.data
            if wanted in seen:
                return seen
    raise AssertionError(f"the process ended with {seen!r}, and without {wanted!r}")
