"""The real worker on a disk that runs low. The VMs and the volume's free space are fakes."""

import asyncio
import threading

import pytest

from sandmesh_common.errors import Reason
from sandmesh_worker import limits
from sandmesh_worker.housekeeping import Housekeeping
from sandmesh_worker.templates.builder import Builder
from sandmesh_worker.vm import machine
from sandmesh_worker.vm.disk_space import DiskSpace
from sandmesh_worker.vm.disk_watch import DiskWatch
from sandmesh_worker.volume import Volume
from tests.controller.world import refusal, until
from tests.worker.fake_host import FakeAgentClient, FakeHost

MIB = 1 << 20
PLENTY = 1 << 40


class FakeVolume(Volume):
    def __init__(self, folder, free, host_free=0):
        super().__init__(folder, "image")
        self.free, self.host_free = free, host_free

    def free_bytes(self):
        return self.free

    def host_free_bytes(self):
        return self.host_free

    def provide(self, slack_bytes, keep_host_bytes):
        size = max(0, min(slack_bytes - self.free, self.host_free - keep_host_bytes))
        self.free, self.host_free = self.free + size, self.host_free - size


class WatchedHost(FakeHost):
    async def start_worker(self):
        await super().start_worker()
        self.watch = DiskWatch(self.worker.capacity.disk, self.worker.launcher)

    def set_free(self, size):
        self.worker.capacity.disk.volume = FakeVolume(self.home, size)
        self.watch.look()

    async def outgrow_the_disk(self):
        reserve = self.worker.capacity.disk.room().reserve
        self.set_free(reserve - 1)
        self.vm.written += 4 * MIB
        self.set_free(reserve - 4 * MIB)
        await until(lambda: self.vm.paused and not self.vm.frozen)

    async def runs_again(self):
        self.set_free(PLENTY)
        await until(lambda: self.sandbox.status.agent_ready)
        assert (self.state, self.vm.paused, self.vm.frozen) == ("running", False, False)


@pytest.fixture
async def host(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    monkeypatch.setattr(limits, "HOLD_WAIT_SECONDS", 0.01)
    (home := tmp_path / "home").mkdir()
    host = WatchedHost(home)
    await host.start_worker()
    await host.do("Start")
    yield host
    await host.registry.detach()


async def test_a_hold_needs_neither_the_event_loop_nor_a_turn_in_the_order_queue(host):
    host.sandbox.orders.submit("take long", None, asyncio.Event().wait)
    thread = threading.Thread(target=host.set_free, args=[0])
    thread.start()
    thread.join()
    assert host.vm.frozen
    await until(lambda: host.vm.paused and not host.vm.frozen)
    assert (host.state, host.sandbox.status.observe().held) == ("paused", True)


async def test_no_command_wake_restart_or_idle_action_undoes_a_hold(host):
    await host.outgrow_the_disk()
    host.worker.capacity.disk.use = "sandboxes 7 MiB"
    for call in (host.start_process(), host.do("Resume")):
        error = await refusal(call)
        assert (error.reason, "sandboxes 7 MiB" in error.message) == (Reason.DISK_FULL, True)
    host.sandbox.status.last_active_time = 0
    assert (await refusal(host.do("Pause", if_idle_for={"seconds": 60}))).reason is Reason.IN_USE
    assert (await refusal(host.do("Start", restart={}))).reason is Reason.DISK_FULL
    assert host.vm.paused
    await host.runs_again()


async def test_a_guest_that_is_held_as_it_starts_gets_its_identity_before_a_command(
    host, monkeypatch
):
    seen = []

    async def prepare(*arguments, **options):
        seen.append("asked")
        if len(seen) == 1:
            host.set_free(0)
            await asyncio.Event().wait()
        await asyncio.sleep(0.05)
        seen.append("identity")

    monkeypatch.setattr(FakeAgentClient, "prepare", prepare)
    monkeypatch.setattr(limits, "HOLD_WAIT_SECONDS", 30)
    await host.do("Start", restart={})
    command = asyncio.create_task(host.start_process())
    await asyncio.wait([command], timeout=0.05)
    host.set_free(PLENTY)
    await command
    assert seen[-1] == "identity"


async def test_a_hold_outlasts_its_worker(host):
    await host.outgrow_the_disk()
    short = host.worker.capacity.disk.room().free
    await host.kill_worker()
    await host.sandbox.orders.drained()
    host.set_free(short)
    await asyncio.sleep(0)
    await host.sandbox.orders.drained()
    assert (host.vm.paused, host.sandbox.status.observe().held) == (True, True)
    await host.runs_again()


async def test_the_next_worker_thaws_a_vm_that_was_left_frozen(host):
    host.vm.freeze()
    await host.replace_worker()
    await host.runs_again()


async def test_a_held_sandbox_that_its_owner_pauses_stays_paused_when_room_returns(host):
    await host.outgrow_the_disk()
    assert not (await host.do("Pause")).held
    assert (await refusal(host.do("Resume"))).reason is Reason.DISK_FULL
    host.set_free(PLENTY)
    await until(lambda: not host.sandbox.status.held)
    await host.sandbox.orders.drained()
    assert (host.state, host.vm.paused) == ("paused", True)


async def test_a_held_sandbox_can_be_suspended_and_wakes_without_its_hold(host):
    host.vm.learn("first")
    await host.outgrow_the_disk()
    host.set_free(host.worker.capacity.disk.room().reserve)
    assert host.sandbox.status.held
    snapshot_id = await host.suspend()
    host.set_free(PLENTY)
    seen = await host.do("Start", snapshot_id=snapshot_id)
    assert (seen.ready, seen.held, host.vm.thought) == (True, False, "first")


async def test_a_hold_that_begins_as_a_guest_is_made_ready_ends_the_order(host, monkeypatch):
    async def never_answers(agent):
        host.set_free(0)
        await asyncio.Event().wait()

    await host.do("Pause")
    with monkeypatch.context() as patch:
        patch.setattr(FakeAgentClient, "set_clock", never_answers)
        assert (await host.do("Resume")).held
    await host.runs_again()


async def test_a_write_is_given_its_room_first_and_never_the_reserve(tmp_path):
    disk = DiskSpace(volume := FakeVolume(tmp_path, 16 * MIB, 108 * MIB), 16 * MIB)
    async with disk.reserving(100 * MIB, "save"):
        assert volume.free == 116 * MIB
        assert (await refusal(disk.reserving(1, "save").__aenter__())).reason is Reason.DISK_FULL


async def test_a_write_that_does_not_fit_drops_caches_and_then_waits_for_the_others(tmp_path):
    disk, dropped = DiskSpace(volume := FakeVolume(tmp_path, 76 * MIB), 16 * MIB), []

    async def drop_caches():
        dropped.append(True)
        volume.free = 116 * MIB

    async def write():
        async with disk.reserving(70 * MIB, "save"):
            return disk.room().promised

    disk.make_room = drop_caches
    async with disk.reserving(70 * MIB, "save"):
        second = asyncio.create_task(write())
        await until(lambda: len(dropped) == 2)
        assert not second.done()
    assert await second == 70 * MIB


async def test_prune_drops_a_spare_boot_snapshot_and_keeps_the_one_in_use(host, tmp_path):
    settings = host.settings.model_copy(update={"cache": tmp_path / "cache"})
    worker, shape = host.worker, host.default.shape.model_copy(update={"disk_mib": 65})
    builder = Builder(settings, host.home, worker, host.registry)
    housekeeping = Housekeeping(settings, worker, host.registry, builder, host.default)
    housekeeping.wanted_templates = ()
    await worker.images.boot_snapshot(host.default.model_copy(update={"shape": shape}))
    assert (await housekeeping.prune()).keys() == {"boot_snapshots"}
    assert [*worker.images.boot_snapshots.by_id] == [host.sandbox.record.vm_info.boot_snapshot_id]
    assert not await housekeeping.prune()
