"""What only the QEMU driver has to get right."""

import asyncio
import errno
import os
import time
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_common.errors import StartupError
from sandmesh_worker.drivers import vmm
from sandmesh_worker.drivers.choice import choose_driver
from sandmesh_worker.drivers.interface import DriverError
from sandmesh_worker.drivers.qemu import machine as qemu_machine
from tests.drivers.shell import open_shell, run

pytestmark = pytest.mark.asyncio(loop_scope="session")


@pytest.mark.parametrize("has_run", [True, False])
async def test_the_agents_stream_cannot_change_memory_that_is_being_saved(host, saved, has_run):
    machine = await host.restore(saved, paused=not has_run)
    if has_run:
        await run(machine.vm, "true")
    _, writer = await machine.vm.connect()
    await machine.vm.pause()

    async def written_pages() -> list[bytes]:
        memory = host.new_path("memory")
        extents = await machine.vm.save(host.new_path("state"), memory)
        with memory.open("rb") as file:
            return [os.pread(file.fileno(), extent.length, extent.offset) for extent in extents]

    before = await written_pages()
    writer.write(b"late")
    assert await written_pages() == before
    await machine.vm.connect()
    assert await written_pages() == before


async def test_a_save_that_fills_the_disk_leaves_no_file_and_a_whole_vm(host, saved, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    machine = await host.restore(saved)
    await run(machine.vm, "echo changed > /dev/shm/mark")
    await machine.vm.pause()
    files = host.new_path("state"), host.new_path("memory")
    with monkeypatch.context() as patch, pytest.raises(DriverError, match="No space left"):  # noqa: PT012
        patch.setattr(os, "pwrite", no_space)
        await machine.vm.save(*files)
    assert not any(map(Path.exists, files))
    image = await host.save(machine)
    assert await run((await host.restore(image)).vm, "cat /dev/shm/mark") == "changed"


async def test_an_image_can_be_saved_again_without_ever_running(host, saved):
    image = await host.save(await host.restore(saved, paused=True))
    assert await run((await host.restore(image)).vm, "cat /dev/shm/mark") == "memory"


async def test_the_guests_clock_keeps_the_hosts_pace(host, saved):
    async with open_shell((await host.restore(saved)).vm) as shell:

        async def uptime() -> tuple[float, float, float]:
            before = time.monotonic()
            inside = float((await shell.run("read up _ < /proc/uptime; echo $up")).strip())
            return before, inside, time.monotonic()

        await uptime()
        first = await uptime()
        await asyncio.sleep(1)
        second = await uptime()
    # Whatever the load, each reading lies between the host's two. Uptime counts hundredths.
    assert second[0] - first[2] - 0.02 <= second[1] - first[1] <= second[2] - first[0] + 0.02


async def test_auto_keeps_the_driver_of_running_vms(host, saved, monkeypatch):
    await host.restore(saved, paused=True)
    monkeypatch.setattr("sandmesh_common.host.facts.kvm_absence", lambda: "")
    settings = host.settings.model_copy(update={"driver": "auto"})
    driver, reason = await choose_driver(settings, settings.home / "vms", host.assets)
    assert (driver.name, reason) == ("qemu", "this stack's running VMs use it")
    assert driver.compatibility == host.driver.compatibility


async def test_naming_another_driver_does_not_cost_running_vms(host, saved):
    machine = await host.restore(saved, paused=True)
    settings = host.settings.model_copy(update={"driver": "firecracker"})
    with pytest.raises(StartupError, match="this stack has qemu VMs running"):
        await choose_driver(settings, settings.home / "vms", host.assets)
    assert await machine.vm.is_paused()


async def test_an_image_keeps_its_machine_when_new_vms_get_another_device(host, saved, monkeypatch):
    options = (*qemu_machine.MACHINE.options, ("-device", "virtio-balloon-device"))
    later = qemu_machine.MACHINE.model_copy(update={"revision": 99, "options": options})
    monkeypatch.setattr(qemu_machine, "MACHINE", later)
    driver, _ = await choose_driver(host.settings, host.settings.home / "vms", host.assets)
    monkeypatch.setattr(host, "driver", driver)
    assert "machine-99" in driver.compatibility
    old, new = await host.restore(saved), await host.boot()
    assert "balloon" in Path(f"/proc/{new.vm.pid}/cmdline").read_text()
    assert "balloon" not in Path(f"/proc/{old.vm.pid}/cmdline").read_text()
    assert await run(old.vm, "cat /dev/shm/mark") == "memory"
    await host.remove_all()


@pytest.mark.slow
async def test_a_boot_that_the_host_stalls_out_of_its_timer_begins_again(host, monkeypatch):
    monkeypatch.setattr(vmm, "_KERNEL_ARGUMENTS", f"{vmm._KERNEL_ARGUMENTS} loglevel=7")
    for _ in range(5):
        vm = (await host.boot(memory_mib=256)).vm
        while "Calibrating delay" not in vm.console():
            await asyncio.sleep(0.001)
        while "smpboot: CPU0" not in vm.console():
            vm.freeze()
            await asyncio.sleep(0.13)
            vm.thaw()
            time.sleep(0.002)
        await async_wait_until(lambda vm=vm: "devtmpfs: initialized" in vm.console())
        if "disabling apic timer" in vm.console():
            break
        await vm.destroy()
    else:
        pytest.fail("no stall met the measuring of the timer")
    assert await run(vm, "sleep 0.1; echo awake") == "awake"
    # A reboot ends the VM, as ever.
    async with open_shell(vm) as shell:
        await shell.start("sleep 1; kill -TERM 1")
        assert "reboot" in await vm.wait()
