"""Free page reporting, which needs Firecracker. `test_firecracker.py` runs this in the lab."""

import os
from pathlib import Path

import pytest

from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_worker.drivers import pages
from sandmesh_worker.drivers.firecracker import release
from sandmesh_worker.drivers.jail import MEMORY
from sandmesh_worker.storage import sparse
from tests.drivers.fixtures import MIB, host, saved, shared_host  # noqa: F401
from tests.drivers.shell import run

pytestmark = pytest.mark.asyncio(loop_scope="session")

GUEST_MIB = 512
BALLOON = "0x0005"
# Each MiB of a file in memory repeats the file's name and that MiB's number.
_BLOCKS = """perl -e 'open F, "{mode}/dev/shm/{name}" or die; for (1..{mib}) {{
    $block = pack("A12N", "{name}", $_) x 65536; {action} or die "MiB $_ of {name}" }}'"""


def fill(name: str, mib: int) -> str:
    return _BLOCKS.format(mode=">", name=name, mib=mib, action="syswrite(F, $block) == 2**20")


def check(name: str, mib: int) -> str:
    action = "sysread(F, $read, 2**20) and $read eq $block"
    return _BLOCKS.format(mode="<", name=name, mib=mib, action=action)


def mapped_mib(pid: int) -> int:
    return sum(region.length for region in pages.mapped_regions(pid, MEMORY)) // MIB


def differing_mib(pid: int, region: pages.Region, image: Path) -> list[int]:
    with open(f"/proc/{pid}/mem", "rb", buffering=0) as live, image.open("rb") as file:
        return [
            offset // MIB
            for offset in range(0, region.length, MIB)
            if os.pread(live.fileno(), MIB, region.address + offset) != file.read(MIB)
        ]


async def test_freed_memory_is_given_back_and_can_be_reused_across_snapshots(host):  # noqa: F811
    """An older Firecracker has no balloon and gives nothing back, but all else holds there too."""
    reports = release.number(host.driver.version) >= (1, 14)

    async def until(condition, what: str) -> None:
        if reports:
            await async_wait_until(condition, what, timeout=120)

    async def park(machine):
        image = await host.save(machine)
        await machine.vm.destroy()
        return image, sparse.allocated_bytes(image.image.memory) // MIB

    booted = await host.boot(memory_mib=GUEST_MIB)
    devices = await run(booted.vm, "cat /sys/bus/virtio/devices/*/device")
    assert (BALLOON in devices.split()) == reports
    await run(booted.vm, f"mount -o remount,size=100% /dev/shm && {fill('kept', 8)}")
    first, first_mib = await park(booted)

    # Memory that was used once, and is in no image.
    machine = await host.restore(first)
    await run(machine.vm, fill("once", 380))
    peak = machine.vm.usage().memory_bytes // MIB
    assert peak >= 380
    await run(machine.vm, "rm /dev/shm/once")
    await until(lambda: machine.vm.usage().memory_bytes < 48 * MIB, "the VMM to shrink")
    after = machine.vm.usage().memory_bytes // MIB
    second, second_mib = await park(machine)
    print(f"VMM: {peak}, then {after} MiB. Image: {first_mib}, then {second_mib} MiB.")
    assert (second_mib < first_mib + 48) == reports

    # Memory that is in an image, which one child frees and reuses while the other keeps it.
    machine = await host.restore(second)
    await run(machine.vm, fill("shared", 128))
    third, third_mib = await park(machine)
    keeper, machine = await host.restore(third), await host.restore(third, paused=True)
    (region,) = pages.mapped_regions(machine.vm.pid, MEMORY)
    await machine.vm.resume()
    await run(machine.vm, "rm /dev/shm/shared")
    await until(lambda: mapped_mib(machine.vm.pid) < GUEST_MIB - 112, "the image to be unmapped")
    await run(machine.vm, fill("reused", 48))
    await machine.vm.detach()
    machine.vm = await host.driver.adopt(machine.vm.id)
    fourth = await host.save(machine)
    assert differing_mib(machine.vm.pid, region, fourth.image.memory) == []
    assert not reports or sparse.allocated_bytes(fourth.image.memory) < (third_mib - 32) * MIB
    await machine.vm.destroy()
    await run(keeper.vm, f"{check('kept', 8)} && {check('shared', 128)}")
    await keeper.vm.destroy()

    # A save just after a free, so that the next VMM gets the reports.
    machine = await host.restore(fourth)
    await run(machine.vm, f"{check('reused', 48)} && rm /dev/shm/reused")
    machine = await host.restore((await park(machine))[0])
    await run(machine.vm, fill("last", 64))
    machine = await host.restore((await park(machine))[0])
    await run(machine.vm, f"{check('kept', 8)} && {check('last', 64)}")
