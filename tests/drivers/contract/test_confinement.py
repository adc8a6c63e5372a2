"""Every driver confines its VMM."""

import asyncio
import os
from pathlib import Path

import pytest

from sandmesh_checks.harness import leaks
from sandmesh_checks.harness.waiting import async_wait_until
from sandmesh_checks.verify.boundaries import vmm
from sandmesh_worker.drivers import limits
from tests.drivers.fixtures import MEMORY_MIB, MIB, status_of
from tests.drivers.machines import Host, Machine
from tests.drivers.shell import open_shell, run

pytestmark = pytest.mark.asyncio(loop_scope="session")


def cgroup_file(host: Host, machine: Machine, *names: str) -> Path:
    groups = [group for group in leaks.cgroups(host.settings) if group.name == machine.vm.id]
    (path,) = [group / name for group in groups for name in names if (group / name).exists()]
    assert str(machine.vm.pid) in path.with_name("cgroup.procs").read_text().split()
    return path


async def test_the_vmm_has_no_privilege(host, saved):
    machine = await host.restore(saved)
    pid = machine.vm.pid
    for inspection in (vmm.identity, vmm.capabilities, vmm.seccomp):
        vmm.inspect(inspection, pid)
    assert int(status_of(pid)["Uid"].split()[0]) >= host.settings.vm_first_uid
    assert os.path.samefile(f"/proc/{pid}/ns/net", machine.spec.network_namespace)
    assert os.getsid(pid) == pid
    assert Path(f"/proc/{pid}/oom_score_adj").read_text() == "1000\n"


async def test_the_vmm_sees_only_its_jail_and_can_write_nothing_shared(host, saved):
    machine = await host.restore(saved)
    vmm.inspect(vmm.jailing, machine.vm.pid)
    inside = {path.stat().st_ino for path in Path(f"/proc/{machine.vm.pid}/root").iterdir()}
    shared = [saved.image.memory, machine.spec.agent_disk, machine.spec.template_disk]
    assert {path.stat().st_ino for path in shared} <= inside


async def test_the_vmm_is_limited_in_cpu_memory_and_threads(host, saved):
    machine = await host.restore(saved)
    vmm.inspect(vmm.limits, machine.vm.pid)
    cpu = cgroup_file(host, machine, "cpu.max", "cpu.cfs_quota_us").read_text()
    memory = cgroup_file(host, machine, "memory.max", "memory.limit_in_bytes")
    assert cpu.split()[0] == "150000"
    assert int(memory.read_text()) == (MEMORY_MIB + 256 + 4) * MIB
    assert int(cgroup_file(host, machine, "pids.max").read_text()) == 129
    async with open_shell(machine.vm) as shell:
        await shell.run("true")
        memory.write_text(str(machine.vm.usage().memory_bytes + 24 * MIB))
        starting = asyncio.create_task(shell.start("head -c 100M /dev/zero > /dev/shm/big"))
        assert "over its memory limit" in await machine.vm.wait()
        starting.cancel()
        await asyncio.gather(starting, return_exceptions=True)


async def test_the_console_is_bounded_and_harmless_also_while_no_worker_reads(host, saved):
    vm = (await host.restore(saved)).vm
    async with open_shell(vm) as shell:
        await shell.start(r"""yes "$(printf 'evil\033[2J\302\233\377')" > /dev/ttyS0""")
    await vm.detach()
    with open(f"/proc/{vm.pid}/fd/1", "wb", buffering=0) as pipe:
        # What the guest would get to in time.
        os.set_blocking(pipe.fileno(), False)
        while pipe.write(b"x"):
            pass
    # The VMM is not stuck on the full pipe.
    vm = await host.driver.adopt(vm.id)
    vm._console.close()
    assert await run(vm, "echo alive") == "alive"
    vm = await host.driver.adopt(vm.id)
    await async_wait_until(lambda: vm.console().count("evil") > 3, "the guest's noise")
    assert len(vm.console()) <= limits.CONSOLE_TAIL_BYTES
    assert vm.console().replace("\n", "").isprintable()
