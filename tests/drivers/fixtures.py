"""One booted guest's image for all of the drivers' tests, and a leak check after each."""

import os
from pathlib import Path

import pytest_asyncio

from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.waiting import async_wait_until
from tests.drivers.machines import Host, Saved, open_host
from tests.drivers.shell import run

MIB = 1 << 20
MEMORY_MIB = 256


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def shared_host():
    async with open_host() as host:
        yield host
    assert leaks.cgroups(host.settings) == []


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def saved(shared_host) -> Saved:
    """A booted guest's image, with one file in its memory and one on its disk."""
    machine = await shared_host.boot(memory_mib=MEMORY_MIB)
    await run(machine.vm, "echo memory > /dev/shm/mark; echo disk > /mark; cat /mark; sync")
    image = await shared_host.save(machine)
    await machine.vm.destroy()
    return image


@pytest_asyncio.fixture(loop_scope="session")
async def host(shared_host, saved):
    """Fails any test after which something of a VM is left."""
    descriptors = set(os.listdir("/proc/self/fd"))
    yield shared_host
    await shared_host.remove_all()
    shared_host.close_namespaces()
    assert traces(shared_host) == []
    await async_wait_until(
        lambda: len(os.listdir("/proc/self/fd")) <= len(descriptors), "descriptors to close"
    )


def traces(host: Host) -> list:
    claims = (host.settings.run_dir.parent / "uids").iterdir()
    parent = f"sandmesh-{host.settings.stack_id}"
    return [
        *host.driver.existing(),
        *leaks.processes(host.settings).values(),
        *leaks.mounts(host.settings),
        *(group for group in leaks.cgroups(host.settings) if group.name != parent),
        *(claim for claim in claims if claim.resolve().is_relative_to(host.settings.home)),
        *(path for path in host.settings.home.iterdir() if path.stat().st_uid != 0),
    ]


def status_of(pid: int, thread: str = "") -> dict[str, str]:
    lines = Path(f"/proc/{pid}/task/{thread or pid}/status").read_text().splitlines()
    return {name: value.strip() for name, _, value in (line.partition(":") for line in lines)}
