"""Every driver's VMs outlive their worker, and no failure leaves anything behind."""

import asyncio
import json
import os
import pickle
import signal
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_worker.drivers.choice import choose_driver
from sandmesh_worker.drivers.interface import DriverError, MemoryImage
from tests.drivers.fixtures import status_of, traces
from tests.drivers.machines import MAC, Host, Machine
from tests.drivers.shell import run

pytestmark = pytest.mark.asyncio(loop_scope="session")


async def next_worker(host: Host):
    driver, _ = await choose_driver(host.settings, host.settings.home / "vms", host.assets)
    return driver


async def kill_a_worker(host: Host, spec, image: MemoryImage, point: str) -> None:
    job = host.new_path("job")
    job.write_bytes(pickle.dumps((host.settings, host.assets, spec, image)))
    program = Path(__file__).parent.with_name("dying_worker.py")
    worker = await asyncio.create_subprocess_exec(
        sys.executable, program, job, point, start_new_session=True
    )
    assert await worker.wait() == -signal.SIGKILL


async def test_the_next_worker_adopts_a_vm_and_saves_all_that_it_ever_changed(host, saved):
    machine = await host.restore(saved)
    await run(machine.vm, "echo before > /dev/shm/mark")
    await machine.vm.pause()
    await machine.vm.save(host.new_path("state"), host.new_path("memory"))
    await machine.vm.detach()
    host.driver = await next_worker(host)
    assert host.driver.existing() == [machine.spec.id]
    machine.vm = await host.driver.adopt(machine.spec.id)
    assert await machine.vm.is_paused()
    await machine.vm.resume()
    await run(machine.vm, "echo after >> /dev/shm/mark")
    image = await host.save(machine)
    waiting = asyncio.create_task(machine.vm.wait())
    await machine.vm.destroy()
    assert await waiting == "the VM was destroyed"
    assert await run((await host.restore(image)).vm, "cat /dev/shm/mark") == "before\nafter"


async def test_a_vm_outlives_a_worker_that_is_killed_while_saving_it(host, saved):
    spec = await host.spec_for(saved)
    await kill_a_worker(host, spec, saved.image, "saving")
    machine = Machine(await host.driver.adopt(spec.id), spec, saved.image)
    image = await host.save(machine)
    await machine.vm.resume()
    assert await run(machine.vm, "cat /dev/shm/mark") == "memory"
    assert await run((await host.restore(image)).vm, "cat /dev/shm/mark") == "memory"


async def test_a_vm_whose_worker_died_while_starting_it_is_found_and_removed(host, saved):
    spec = await host.spec_for(saved)
    await kill_a_worker(host, spec, saved.image, "spawned")
    await async_wait_until(lambda: leaks.processes(host.settings), "the orphan")
    assert host.driver.existing() == [spec.id]
    assert await host.driver.adopt(spec.id) is None
    await host.driver.remove(spec.id)
    assert traces(host) == []


async def test_a_zombie_is_not_adopted(host, saved):
    vm = (await host.restore(saved)).vm
    await vm.detach()
    os.kill(vm.pid, signal.SIGKILL)
    await async_wait_until(lambda: status_of(vm.pid)["Threads"] == "1", "its threads to end")
    await async_wait_until(lambda: status_of(vm.pid)["State"].startswith("Z"), "a zombie")
    assert await host.driver.adopt(vm.id) is None
    assert not Path(f"/proc/{vm.pid}").exists()


@pytest.mark.parametrize("differs", ["start_ticks", "boot_id"])
async def test_a_stranger_with_the_vmms_pid_is_neither_adopted_nor_killed(host, saved, differs):
    vm = (await host.restore(saved, paused=True)).vm
    await vm.detach()
    stranger = await asyncio.create_subprocess_exec("sleep", "600")
    try:
        path = host.settings.home / "vms/jails" / vm.id / "record.json"
        record = json.loads(path.read_text())
        ticks = int(Path(f"/proc/{stranger.pid}/stat").read_text().split()[21])
        record["process"] |= {"pid": stranger.pid, "start_ticks": ticks}
        record["process"][differs] *= 2
        path.write_text(json.dumps(record))
        assert await host.driver.adopt(vm.id) is None
        await host.driver.remove(vm.id)
    finally:
        stranger.terminate()
        assert await stranger.wait() == -signal.SIGTERM


async def test_a_failed_start_says_why_and_leaves_nothing(host, saved):
    garbage, short = host.new_path("garbage"), host.new_path("short")
    garbage.write_bytes(b"not what it should be" * 500)
    short.write_bytes(saved.image.device_state.read_bytes()[:3000])
    spec = await host.spec_for(saved)
    for start, message in [
        (host.driver.restore(spec, replace(saved.image, device_state=garbage)), "cannot restore"),
        (host.driver.restore(spec, replace(saved.image, device_state=short)), "cannot restore"),
        (host.driver.restore(spec, replace(saved.image, memory=garbage)), "of a 256 MiB machine"),
        (host.driver.restore(replace(spec, tap="tap9"), saved.image), "no tap named 'tap9'"),
        (host.driver.boot(replace(spec, kernel=garbage)), "(?i)kernel"),
        (host.driver.boot(replace(spec, initramfs=host.new_path("absent"))), "absent"),
        (host.driver.boot(replace(spec, id="../up")), "cannot name a VM"),
        (host.driver.boot(replace(spec, mac=f"{MAC},x=y")), "not a MAC address"),
    ]:
        with pytest.raises(DriverError, match=message):
            await start
        assert traces(host) == []


async def test_a_cancelled_start_leaves_nothing(host, saved):
    spec = await host.spec_for(saved)
    for begun in (lambda: True, host.driver.existing, lambda: leaks.processes(host.settings)):
        starting = asyncio.create_task(host.driver.restore(spec, saved.image))
        await asyncio.sleep(0)
        await async_wait_until(begun, interval=0)
        starting.cancel()
        (outcome,) = await asyncio.gather(starting, return_exceptions=True)
        if not isinstance(outcome, asyncio.CancelledError):
            await outcome.destroy()
        assert traces(host) == []


async def test_a_refused_call_harms_neither_the_vm_nor_a_file(host, saved):
    machine = await host.restore(saved)
    state, memory = host.new_path("state"), host.new_path("memory")
    with pytest.raises(DriverError, match="already exists"):
        await host.driver.restore(machine.spec, saved.image)
    with pytest.raises(DriverError, match="not paused"):
        await machine.vm.save(state, memory)
    await machine.vm.pause()
    with pytest.raises(DriverError, match="File exists"):
        await machine.vm.save(state, saved.image.memory)
    assert not state.exists()
    assert not memory.exists()
    await machine.vm.resume()
    assert await run(machine.vm, "cat /dev/shm/mark") == "memory"
