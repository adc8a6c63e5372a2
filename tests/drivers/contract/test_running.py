"""Every driver boots, pauses, saves and restores a guest, and notices its end."""

import asyncio
import hashlib
import os
import signal
import socket
import stat
import struct
import subprocess
import time
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_worker.drivers.interface import DriverError
from sandmesh_worker.drivers.limits import MEMORY_CHUNK_BYTES
from sandmesh_worker.guest import Identity
from sandmesh_worker.threads import enter_network_namespace, in_own_thread
from tests.drivers.fixtures import MEMORY_MIB, MIB, status_of, traces
from tests.drivers.machines import MAC, TAP, Saved
from tests.drivers.shell import open_shell, run

pytestmark = pytest.mark.asyncio(loop_scope="session")


def size_of(saved: Saved) -> int:
    return sum(extent.length for extent in saved.extents)


async def test_a_restored_vm_waits_paused_and_then_has_its_memory_disks_and_address(host, saved):
    machine = await host.restore(saved, paused=True)
    assert await machine.vm.is_paused()
    await machine.vm.resume()
    facts = "/dev/shm/mark /mark /sys/block/vd[abc]/ro /sys/class/net/eth0/address"
    assert (await run(machine.vm, f"cat {facts}")).split() == ["memory", "disk", "1", "1", "0", MAC]
    usage = machine.vm.usage()
    assert usage.cpu_seconds > 0
    assert 0 < usage.memory_bytes < MEMORY_MIB * MIB


async def test_a_booted_vm_saves_no_zero_chunks(saved):
    memory = saved.image.memory
    assert memory.stat().st_size == MEMORY_MIB * MIB
    assert memory.stat().st_blocks * 512 < size_of(saved) + MIB < MEMORY_MIB * MIB
    with memory.open("rb") as file:
        for extent in saved.extents:
            assert any(os.pread(file.fileno(), MEMORY_CHUNK_BYTES, extent.offset))
    for path in (memory, saved.image.device_state):
        assert (path.stat().st_uid, stat.S_IMODE(path.stat().st_mode)) == (0, 0o444)


async def test_output_streams_whole_and_before_the_command_ends(host, saved):
    machine = await host.restore(saved)
    async with open_shell(machine.vm) as shell:
        process = await shell.start("mkfifo /tmp/gate; echo early; cat /tmp/gate; seq 200000")
        await shell.expect(process, b"early\n")
        await shell.run(": > /tmp/gate")
        output = await shell.finish(process)
    assert output == "\n".join(["early", *map(str, range(1, 200001))])


async def test_output_is_whole_although_the_worker_is_too_busy_to_read_it(host, saved):
    machine = await host.restore(saved)
    async with open_shell(machine.vm) as shell:
        await shell.run("seq 200000 > /dev/shm/numbers")
        process = await shell.start("cd /dev/shm; cat" + " numbers" * 4)
        finishing = asyncio.create_task(shell.finish(process))
        while not finishing.done():
            # The whole loop stands still, so that the VMM's socket fills again and again.
            time.sleep(0.05)
            await asyncio.sleep(0.001)
        output = finishing.result()
    assert output.split() == [*map(str, range(1, 200001))] * 4


async def test_a_vmm_counts_its_guests_writes_and_goes_on_after_being_frozen(host, saved):
    vm = (await host.restore(saved)).vm
    before = vm.written_bytes()
    await run(vm, "head -c 4M /dev/urandom > /noise && sync")
    assert vm.written_bytes() >= before + 4 * MIB
    vm.freeze()
    stat_file = Path(f"/proc/{vm.pid}/stat")
    await async_wait_until(lambda: ") T " in stat_file.read_text(), "the VMM to stop")
    vm.thaw()
    await vm.pause()
    await vm.resume()
    assert await run(vm, "stat -c %s /noise") == str(4 * MIB)


async def test_a_paused_vm_runs_nothing_until_it_is_resumed(host, saved):
    vm = (await host.restore(saved)).vm
    async with open_shell(vm) as shell:
        spinner = await shell.start("while :; do :; done")
        shell.guest.paused()
        await vm.pause()
        await vm.pause()
        assert await vm.is_paused()

        async def uses_no_cpu() -> bool:
            before = vm.usage().cpu_seconds
            await asyncio.sleep(0.2)
            return vm.usage().cpu_seconds - before < 0.002

        await async_wait_until(uses_no_cpu)
        await vm.resume()
        await vm.resume()
        assert not await vm.is_paused()
        assert not await uses_no_cpu()
        shell.guest.resumed()
        await shell.guest.kill(spinner)
        assert await shell.run("echo back") == "back"


async def test_saves_are_cumulative_over_repeats_and_generations(host, saved):
    image, uptime = saved, 0.0
    for generation in range(3):
        machine = await host.restore(image)
        await run(machine.vm, f"echo {generation} | tee -a /mark >> /dev/shm/mark")
        if generation == 1:
            # The second save must repeat what this one found.
            await machine.vm.pause()
            first = await machine.vm.save(host.new_path("state"), host.new_path("memory"))
            assert await machine.vm.is_paused()
            await machine.vm.resume()
        now = float((await run(machine.vm, "cat /proc/uptime")).split()[0])
        assert now > uptime
        image, uptime = await host.save(machine, consume=generation > 0), now
        assert 0 < size_of(image) < size_of(saved) / 2
        if generation == 1:
            for old in first:
                assert any(
                    new.offset <= old.offset and old.offset + old.length <= new.offset + new.length
                    for new in image.extents
                )
        await machine.vm.destroy()
    machine = await host.restore(image)
    marks = await run(
        machine.vm, "sync; echo 3 > /proc/sys/vm/drop_caches; cat /dev/shm/mark /mark"
    )
    assert marks.split() == ["memory", "0", "1", "2", "disk", "0", "1", "2"]


async def test_two_restores_of_one_image_share_nothing_that_they_write(host, saved):
    def digest() -> bytes:
        with saved.image.memory.open("rb") as file:
            chunks = (os.pread(file.fileno(), e.length, e.offset) for e in saved.extents)
            return hashlib.md5(b"".join(chunks)).digest()

    before = digest()
    one, two = await asyncio.gather(host.restore(saved), host.restore(saved))
    await run(one.vm, "echo one | tee /mark > /dev/shm/mark; sync")
    assert await run(two.vm, "cat /dev/shm/mark /mark") == "memory\ndisk"
    assert await run(one.vm, "cat /dev/shm/mark /mark") == "one\none"
    assert status_of(one.vm.pid)["Uid"] != status_of(two.vm.pid)["Uid"]
    assert digest() == before


async def test_a_large_vm_saves_only_what_it_uses_on_both_sides_of_the_memory_hole(host):
    # The lab has one processor, on which two vCPUs mostly wait for each other.
    machine = await host.boot(memory_mib=4096, vcpus=1 if host.driver.hardware_isolation else 2)
    await run(machine.vm, "seq 50000 > /dev/shm/numbers")
    image = await host.save(machine, consume=True)
    assert size_of(image) < 400 * MIB
    assert image.extents[0].offset < 1024 * MIB
    assert image.extents[-1].offset > 3584 * MIB
    machine = await host.restore(image)
    await run(machine.vm, "echo 50001 >> /dev/shm/numbers")
    image = await host.save(machine, consume=True)
    assert size_of(image) < 64 * MIB
    machine = await host.restore(image)
    assert await run(machine.vm, "seq 50001 | cmp - /dev/shm/numbers && echo same") == "same"


async def test_a_restored_guest_is_on_its_own_tap(host, saved):
    def listen() -> socket.socket:
        enter_network_namespace(machine.spec.network_namespace)
        subprocess.run(["ip", "link", "set", TAP, "up"], check=True)
        wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
        wire.bind((TAP, 0x0806))
        wire.setblocking(False)
        return wire

    machine = await host.restore(saved)
    with await in_own_thread(listen) as wire:
        async with open_shell(machine.vm) as shell:
            identity = Identity("guest", address="10.0.0.2", prefix=30, gateway="10.0.0.1")
            await shell.guest.prepare(identity)
        ours, asker, asked = b"\x06\0\0\0\0\x01", bytes([10, 0, 0, 1]), bytes([10, 0, 0, 2])
        who_has = struct.pack("!HHHBBH", 0x0806, 1, 0x0800, 6, 4, 1) + ours + asker
        wire.send(b"\xff" * 6 + ours + who_has + bytes(6) + asked)
        answer = await asyncio.wait_for(asyncio.get_running_loop().sock_recv(wire, 100), 60)
    assert answer[6:12].hex(":") == MAC


@pytest.mark.parametrize(
    ("key", "reason"),
    [
        ("c", "the guest kernel panicked: sysrq"),
        ("o", "the guest powered off"),
        ("b", "the guest re"),
    ],
    ids=["panic", "power-off", "reboot"],
)
async def test_the_vmm_ends_with_its_guest(host, saved, key, reason):
    vm = (await host.restore(saved)).vm
    async with open_shell(vm) as shell:
        # The guest may end before it answers.
        starting = asyncio.create_task(shell.start(f"echo {key} > /proc/sysrq-trigger"))
        assert (await vm.wait()).startswith(reason)
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)
    assert not Path(f"/proc/{vm.pid}").exists()
    with pytest.raises(DriverError, match=reason):
        await vm.pause()
    with pytest.raises(ConnectionError):
        await vm.connect()


async def test_a_vmm_outlasts_sigterm_reports_a_kill_and_is_safe_to_destroy_again(host, saved):
    vm = (await host.restore(saved)).vm
    for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
        os.kill(vm.pid, number)
    await vm.pause()
    assert await vm.is_paused()
    os.kill(vm.pid, signal.SIGKILL)
    assert "signal 9" in await vm.wait()
    await asyncio.gather(vm.destroy(), vm.destroy(), host.driver.remove(vm.id))
    await vm.destroy()
    assert traces(host) == []


async def test_a_removed_vm_cannot_destroy_the_next_with_its_id(host, saved):
    old = await host.restore(saved, paused=True)
    await host.driver.remove(old.vm.id)
    new = await host.driver.restore(old.spec, saved.image)
    await old.vm.destroy()
    assert await new.is_paused()
