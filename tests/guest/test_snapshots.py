"""A guest across saves, restores, new workers and its own end."""

import asyncio
import time
from contextlib import suppress

import pytest

from sandmesh.v1.processes_pb2 import Outcome
from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_worker.guest import Processes
from tests.guest.boxes import open_box
from tests.guest.commands import attach, collect, run, start
from tests.guest.copies import copy_logs

pytestmark = pytest.mark.asyncio(loop_scope="session")

# Prints without a break until it is told to stop, and then its own total.
COUNT = ["perl", "-e", r"print ++$n, qq(\n) until $n % 100 == 0 && -e '/tmp/stop'; print $n"]


def assert_counted(stdout: bytes) -> None:
    *lines, total = stdout.split(b"\n")
    assert lines == [b"%d" % number for number in range(1, int(total) + 1)]


async def more_output(processes: Processes, process_id: str) -> None:
    size = processes.get(process_id).output_size
    await async_wait_until(lambda: processes.get(process_id).output_size > size)


async def test_restored_copies_differ_and_know_the_time(template):
    script = "date +%s; hostname; cat /etc/hostname /etc/machine-id /proc/sys/kernel/random/*id"
    seen = []
    async with template.create() as parent:
        await parent.text("echo '10.0.0.1 mine' >> /etc/hosts; date -s 2001-01-01", user="root")
        parent.guest.paused()
        saved = await template.host.save(parent.machine)
    for _ in range(2):
        before = int(time.time())
        async with template.create(saved) as box:
            now, *facts = (await box.text(script)).split()
            assert before - 1 <= int(now) <= time.time() + 1
            assert facts[0] == facts[1] == box.identity.hostname.replace("_", "-")
            hosts = await box.text(["cat", "/etc/hosts"])
            assert "10.0.0.1 mine" in hosts
            assert hosts.count("sbx-") == 1
            seen.append(set(facts))
    assert not seen[0] & seen[1]


async def test_a_reader_carries_on_across_a_save_a_wake_and_a_fork(template):
    host = template.host
    async with template.create() as box:
        processes, process = box.processes, await box.start(COUNT)
        reader = asyncio.create_task(box.collect(process))
        for last in (False, True):
            await more_output(processes, process)
            box.guest.paused()
            saved = await host.save(box.machine)
            await copy_logs(processes, copy := host.new_path("processes"))
            if not last:
                with pytest.raises(ServiceError) as caught:
                    await box.start(["true"])
                assert caught.value.reason is Reason.WRONG_STATE
                await box.machine.vm.resume()
                box.guest.resumed()
    for kept in (processes, Processes(copy, new_id("sbx"))):
        async with template.create(saved, kept) as box:
            await more_output(kept, process)
            await box.text(["touch", "/tmp/stop"])
            assert_counted((await box.collect(process)).stdout)
    assert_counted((await reader).stdout)


async def test_a_new_worker_picks_up_output_and_outcomes(template):
    machine = await template.host.restore(template.saved)
    folder = template.host.new_path("processes")
    try:
        async with attach(machine.vm, folder) as (guest, processes):
            counting = await start(guest, COUNT)
            ending = await start(guest, "sleep 0.3; echo unseen; exit 3")
        for _ in range(4):
            async with attach(machine.vm, folder) as (guest, processes):
                await more_output(processes, counting)
        async with attach(machine.vm, folder) as (guest, processes):
            await run(guest, processes, ["touch", "/tmp/stop"])
            assert_counted((await collect(processes, counting)).stdout)
            result = await collect(processes, ending)
            assert (result.stdout, result.exit_code) == (b"unseen\n", 3)
    finally:
        await machine.vm.destroy()


async def test_a_flushed_disk_boots_alone_and_its_processes_are_lost(template):
    host = template.host
    async with template.create() as box:
        process = await box.start("echo kept > note; echo written; sleep 600")
        await box.expect(process, b"written")
        await box.guest.flush()
    machine = await host.boot(writable_disk=box.machine.spec.writable_disk)
    async with open_box(host, machine, box.identity, box.processes) as again:
        assert await again.text(["cat", "note"]) == "kept"
        result = await again.collect(process)
        assert (result.stdout, result.outcome.kind) == (b"written\n", Outcome.KIND_LOST)


@pytest.mark.parametrize("script", ["poweroff", "reboot", "echo c > /proc/sysrq-trigger"])
async def test_the_end_of_the_guest_ends_the_vmm(template, script):
    async with template.create() as box:
        starting = asyncio.create_task(box.start(script, user="root"))
        assert await asyncio.wait_for(box.machine.vm.wait(), 60)
    with suppress(ServiceError):
        await starting
