"""Shell commands in a test's VM, through the real agent."""

import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from sandmesh_worker.drivers.interface import Vm
from sandmesh_worker.guest import AgentClient, Processes
from tests.guest import commands


class Shell:
    def __init__(self, guest: AgentClient, processes: Processes) -> None:
        self.guest = guest
        self.processes = processes

    async def start(self, script: str) -> str:
        return await commands.start(self.guest, script)

    async def expect(self, process_id: str, wanted: bytes) -> None:
        await commands.expect(self.processes, process_id, wanted)

    async def finish(self, process_id: str) -> str:
        """The output of a command that must succeed."""
        return (await commands.collect(self.processes, process_id)).text

    async def run(self, script: str) -> str:
        return await self.finish(await self.start(script))


@asynccontextmanager
async def open_shell(vm: Vm) -> AsyncIterator[Shell]:
    with tempfile.TemporaryDirectory() as folder:
        try:
            async with commands.attach(vm, Path(folder)) as attached:
                yield Shell(*attached)
        except Exception as error:
            error.add_note(f"the console of {vm.id}:\n{vm.console()[-3000:]}")
            raise


async def run(vm: Vm, script: str) -> str:
    async with open_shell(vm) as shell:
        return await shell.run(script)
