"""A real kernel as a plain process, between the agent's real dialect and the worker's decoder."""

import contextlib
import os
import select
import subprocess
from pathlib import Path

from sandmesh._executions import Gatherer
from sandmesh.v1.processes_pb2 import Outcome, OutputEvent, Process
from sandmesh_guest.agent.linux import signal_main_thread
from sandmesh_guest.agent.repls.folder import Folder
from sandmesh_guest.v1.agent_pb2 import Start
from sandmesh_worker.guest.cell_events import CellEvents


class LocalKernel:
    def __init__(self, dialect, program, home: Path, env):
        self.folder = folder = Folder(0)
        folder.path, folder.scratch = str(home / "run"), str(home / "run/scratch")
        folder.make(os.getuid(), os.getgid())
        self.dialect = dialect(folder)
        self.number = 0
        self.process = subprocess.Popen(
            [program, *self.dialect.set_up()[0]],
            cwd=home,
            env={"HOME": str(home), "PATH": os.environ["PATH"], **dict(env)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        assert self.process.stdout.readline() == b"done-0 0\n"

    def run(self, code, *, sandbox="one", changes=None, interrupt_at="", **fields):
        """Runs a cell, and interrupts it once it has printed `interrupt_at`."""
        self.number += 1
        start = Start(argv=[code], **fields)
        line = self.dialect.request(self.number, start, changes or {}, sandbox)
        pipes, held = self.folder.open_pipes(f"{self.number}.{index}" for index in range(3))
        self.process.stdin.write(line)
        events, gatherer = CellEvents(Process(), 0), Gatherer(1 << 20, None, None, None)
        offset = 0
        while ready := {*select.select([*pipes, self.process.stdout], [], [])[0]} & {*pipes}:
            for pipe in ready:
                data = os.read(pipe, 1 << 16)
                chunk = {"stream": pipes.index(pipe) + 1, "offset": offset, "data": data}
                offset += len(data)
                for event in events.feed(OutputEvent(chunk=chunk)):
                    gatherer.add(event)
                    if interrupt_at and interrupt_at in event.stdout:
                        for number in self.dialect.signals:
                            signal_main_thread(self.process.pid, number)
        name, status = self.process.stdout.readline().split()
        assert name == b"done-%d" % self.number
        for descriptor in (*pipes, *held):
            os.close(descriptor)
        outcome = Outcome(kind="KIND_EXITED", exit_code=int(status))
        (last,) = events.feed(OutputEvent(outcome=outcome))
        return gatherer.execution("", last.end)


@contextlib.contextmanager
def local_kernel(dialect, program, home, env=()):
    kernel = LocalKernel(dialect, program, home, env)
    with kernel.process:
        yield kernel
        kernel.process.kill()
