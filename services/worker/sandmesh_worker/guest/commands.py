"""Runs the worker's own commands in a guest: build steps, start commands and probes."""

import io
from collections import defaultdict
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass
from pathlib import Path

from sandmesh.v1.processes_pb2 import STREAM_STDERR, Outcome, Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_guest.descriptors import AGENT_PATH
from sandmesh_worker.guest import AgentClient, Processes, limits
from sandmesh_worker.guest.faults import printable
from sandmesh_worker.guest.masking import Masker

Sink = Callable[[bytes], object]
# The agent's own interpreter, which reads nothing of the image's.
PYTHON = (f"{AGENT_PATH}/run", "python3", "-I", "-S", "-B", "-X", "utf8")


def tool(*arguments: str) -> Process:
    """A command of the agent's own busybox, which an image can neither lack nor replace."""
    argv = (f"{AGENT_PATH}/busybox", *arguments)
    return Process(argv=argv, user="0:0", cwd="/")


@dataclass(frozen=True)
class Result:
    """How a command ended."""

    outcome: Outcome
    # The end of what it printed.
    tail: bytes

    @property
    def succeeded(self) -> bool:
        return self.outcome.kind == Outcome.KIND_EXITED and not self.outcome.exit_code

    def __str__(self) -> str:
        ending = {
            Outcome.KIND_EXITED: f"exited with {self.outcome.exit_code}",
            Outcome.KIND_SIGNALED: f"was ended by signal {self.outcome.signal}",
            Outcome.KIND_OUT_OF_MEMORY: "ran out of memory",
            Outcome.KIND_TIMED_OUT: "timed out",
        }.get(self.outcome.kind, "is still running")
        words = printable(" ".join(self.tail.decode(errors="replace").split()))
        return f"{ending}: {words}" if words else ending


@dataclass(frozen=True)
class Commands:
    """Starts commands in one guest, and collects their results."""

    agent: AgentClient
    processes: Processes
    # From `masking.patterns_of`: what no log or result may show.
    masked: tuple[bytes, ...] = ()

    async def start(self, process: Process) -> str:
        named = Process(id=new_id("prc"))
        named.MergeFrom(process)
        return (await self.agent.start_process(named)).id

    async def run(
        self,
        process: Process,
        *,
        stdin: Path | bytes | None = None,
        stdout: Sink | None = None,
        log: Sink | None = None,
    ) -> Result:
        """Runs a command to its end, and then kills whatever it started."""
        process.stdin = stdin is not None
        process_id = await self.start(process)
        if stdin is not None:
            with io.BytesIO(stdin) if isinstance(stdin, bytes) else stdin.open("rb") as file:
                closed = False
                while not closed:
                    data = file.read(limits.INPUT_PIECE_BYTES)
                    closed = await self.agent.write_input(process_id, data, close=not data)
                    closed |= not data
        result = await self.read(process_id, stdout=stdout, log=log)
        await self.agent.kill(process_id)
        return result

    async def read(
        self,
        process_id: str,
        *,
        follow: bool = True,
        stdout: Sink | None = None,
        log: Sink | None = None,
    ) -> Result:
        """Reads a command's output. `stdout` gets all of that stream, and `log` the rest."""
        tail, outcome = b"", Outcome()
        maskers: dict[int, Masker] = defaultdict(lambda: Masker(self.masked))

        def show(data: bytes) -> None:
            nonlocal tail
            tail = (tail + data)[-limits.ERROR_TAIL_BYTES :]
            if log:
                log(data)

        async with aclosing(self.processes.read_output(process_id, 0, follow)) as events:
            async for event in events:
                if event.HasField("outcome"):
                    outcome = event.outcome
                elif event.HasField("gap") and stdout:
                    raise ServiceError(Reason.BUILD_FAILED, "the worker fell behind the guest")
                elif stdout and event.chunk.stream != STREAM_STDERR:
                    stdout(event.chunk.data)
                else:
                    show(maskers[event.chunk.stream].feed(event.chunk.data))
        for masker in maskers.values():
            show(masker.flush())
        return Result(outcome, tail)
