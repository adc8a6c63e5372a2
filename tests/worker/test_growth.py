"""A restart that grows the disk, interrupted or let down at each step. The guest is a fake."""

import itertools

import pytest

from sandmesh_common.errors import Reason
from sandmesh_worker.sandbox.lifecycle import STAGING
from tests.controller.world import refusal, until
from tests.worker.fake_host import SHAPE, FakeAgentClient
from tests.worker.test_faults import host as host
from tests.worker.test_faults import interrupted


def restart(host, disk_mib, **source):
    return host.order("Start", restart=source, resources=dict(SHAPE) | {"disk_mib": disk_mib})


def kept(host):
    """The size of the sandbox's disk, and the text on it."""
    with host.sandbox.disk.open("rb") as disk:
        return host.sandbox.disk.stat().st_size >> 20, disk.read(64).rstrip(b"\0").decode()


@pytest.fixture
def guest(host, monkeypatch):
    """A guest that grows its disk makes a mess of it until its agent answers."""
    boot = host.driver.boot

    async def boot_and_begin(spec):
        vm = await boot(spec)
        if spec.grow_disk:
            text = vm.on_disk
            vm.learn("half done")
            monkeypatch.setattr(FakeAgentClient, "flush", lambda _, **options: finish(vm, text))
        return vm

    async def finish(vm, text):
        if vm.spec.writable_disk.exists() and vm.id in host.driver.vms:
            await host.faults.meet("grow")
            vm.learn(text)

    host.driver.boot = boot_and_begin


@pytest.mark.parametrize("suspended", [False, True])
@pytest.mark.parametrize("end", ["replace_worker", "kill_worker"])
async def test_a_growth_whose_worker_ends_anywhere_is_repeated_whole(host, guest, end, suspended):
    for step in itertools.count():
        source = {"snapshot_id": await host.suspend()} if suspended else {}
        send = restart(host, size := 65 + step, **source)
        was_interrupted = await interrupted(host, send, step, getattr(host, end))
        await send()
        await until(lambda: host.state == "running")
        assert kept(host) == (size, "first")
        assert not (host.folder / STAGING).exists()
        if not was_interrupted:
            break
    assert step > 3


async def test_a_growth_that_fails_leaves_the_disk_as_it_was(host, guest):
    host.faults.errors["grow"].append(host.sandbox.wrong_state())
    assert "was not grown" in (await refusal(restart(host, 128)())).message
    assert (kept(host), host.driver.vms) == ((64, "first"), {})
    assert not host.sandbox.status.observe().has_run
    assert not (host.folder / STAGING).exists()
    await restart(host, 64)()
    assert (host.vm.on_disk, host.vm.spec.grow_disk) == ("first", False)


async def test_a_disk_is_never_shrunk_nor_grown_without_room(host, guest, monkeypatch):
    await restart(host, 128)()
    vm = host.vm
    assert "cannot shrink" in (await refusal(restart(host, 64)())).message
    monkeypatch.setattr(type(host.sandbox), "room_to_copy_disk", lambda _: 1 << 60)
    assert (await refusal(restart(host, 256)())).reason is Reason.DISK_FULL
    assert (host.vm, host.state, kept(host)) == (vm, "running", (128, "first"))


async def test_a_refused_restart_leaves_the_vm_open_to_orders_and_cannot_come_back(host, guest):
    await restart(host, 128)()
    refused = restart(host, 64)
    await refusal(refused())
    # As the controller does, since the VM is still of the generation before.
    host.generation -= 1
    await host.do("Pause")
    assert host.state == "paused"
    assert (await refusal(refused())).reason is Reason.STALE_COMMAND


async def test_a_lost_disk_comes_from_a_snapshot_that_the_sandbox_has_outgrown(host, guest):
    snapshot_id = await host.suspend()
    await restart(host, 128, snapshot_id=snapshot_id)()
    await host.stop()
    host.sandbox.disk.unlink()
    await restart(host, 128, snapshot_id=snapshot_id, old_disk_mib=128)()
    assert (kept(host), host.vm.spec.grow_disk) == ((128, "first"), True)
