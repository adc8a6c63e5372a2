"""A real agent with many callers at once."""

import asyncio

import pytest

from sandmesh_common.errors import ServiceError
from sandmesh_worker.guest.record import key_of_id
from tests.guest.commands import command

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def test_the_first_of_many_commands_ends_before_the_last_starts(box):
    running = [asyncio.create_task(box.run(["echo", str(number)])) for number in range(100)]
    await running[0]
    await box.guest.set_clock()
    assert len(box.processes.list().processes) < 100
    assert [(await each).text for each in running] == [str(number) for number in range(100)]


async def test_input_flows_beside_many_commands_that_read_none(box):
    deaf = [await box.start(["sleep", "600"], stdin=True) for _ in range(10)]
    writes = [asyncio.create_task(box.guest.write_input(each, bytes(1 << 20))) for each in deaf]
    reader = await box.start(["wc", "-c"], stdin=True)
    await box.guest.write_input(reader, bytes(1 << 20), close=True)
    assert (await box.collect(reader)).text == str(1 << 20)
    assert not any(write.done() for write in writes)
    await asyncio.gather(*map(box.guest.kill, deaf))
    assert await asyncio.gather(*writes) == [True] * 10


async def test_a_start_that_is_cancelled_and_repeated_around_a_pause_runs_once(box):
    def start():
        return box.guest.start_process(command("echo ran >> runs"), key_of_id("one request"))

    # First, or the guest might answer before it stops.
    await box.machine.vm.pause()
    sending = asyncio.create_task(start())
    await asyncio.sleep(0)
    sending.cancel()
    box.guest.paused()
    with pytest.raises(ServiceError, match="paused"):
        await start()
    await box.machine.vm.resume()
    box.guest.resumed()
    await box.collect((await start()).id)
    assert await box.text(["cat", "runs"]) == "ran"


async def test_a_command_sees_a_change_of_users_at_once(box):
    await box.text("echo 'new:x:2000:2000::/:' >> /etc/passwd", user="root")
    assert await box.text(["id", "-u"], user="new") == "2000"
    # In place, and to the same size.
    await box.text("sed s/:2000:/:2001:/ /etc/passwd > /p; cat /p > /etc/passwd", user="root")
    assert await box.text(["id", "-u"], user="new") == "2001"
