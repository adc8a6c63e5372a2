"""A busy sandbox is not a dead one."""

import asyncio
import signal
import subprocess
import sys
from contextlib import ExitStack

import pytest

from sandmesh import AsyncClient
from sandmesh_bench.machine import cores

COMMANDS = 250
SLEEP = ["sleep", "3600"]

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]


@pytest.fixture
async def box(stack, create):
    async with AsyncClient(url=stack.url, api_key=stack.api_key) as client:
        yield await client.get(create().id)


@pytest.fixture
def loaded_host():
    with ExitStack() as undo:
        for _ in range(2 * cores()):
            spinning = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            undo.enter_context(spinning)
            undo.callback(spinning.kill)
        yield


async def test_a_snapshot_amid_hundreds_of_starts_and_signals_keeps_the_sandbox(box):
    first = await box.start(SLEEP)
    starts = [asyncio.create_task(box.start(SLEEP)) for _ in range(COMMANDS - 1)]
    await asyncio.wait(starts, return_when=asyncio.FIRST_COMPLETED)
    signals = [asyncio.create_task(first.signal(signal.SIGCONT)) for _ in range(700)]
    await asyncio.wait(signals, return_when=asyncio.FIRST_COMPLETED)
    await box.snapshot(labels={"suite": "e2e"})
    await asyncio.gather(*starts, *signals)
    assert (await box.run(["pgrep", "-cx", "sleep"])).text.strip() == str(COMMANDS)


@pytest.mark.usefixtures("loaded_host")
async def test_hundreds_of_commands_at_once_on_a_loaded_host_are_answered_as_they_start(box):
    starts = [asyncio.create_task(box.start(SLEEP)) for _ in range(COMMANDS)]
    await asyncio.wait(starts, return_when=asyncio.FIRST_COMPLETED)
    assert len(await box.processes()) < COMMANDS / 2
    await asyncio.gather(*starts)
    assert (await box.run(["pgrep", "-cx", "sleep"])).text.strip() == str(COMMANDS)
