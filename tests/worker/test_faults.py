"""A worker's commands, interrupted or let down at the worst moment."""

import asyncio
import contextlib
import errno
import itertools
import os
import threading

import pytest

from sandmesh.v1.processes_pb2 import ReadOutputRequest
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.rpc import ATTACHMENT_KEY
from sandmesh_worker.api.processes import ProcessSessionServicer
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.drivers.interface import DriverError
from sandmesh_worker.sandbox import status
from sandmesh_worker.storage.records import SandboxRecord
from sandmesh_worker.vm import machine
from tests.controller.world import refusal, until
from tests.worker.fake_host import FakeAgentClient, FakeHost, policy, unreachable


@pytest.fixture
async def host(tmp_path, monkeypatch):
    """With a running sandbox, which has "first" in its memory and on its disk."""
    monkeypatch.setattr(machine, "AgentClient", FakeAgentClient)
    (home := tmp_path / "home").mkdir()
    host = FakeHost(home)
    await host.start_worker()
    await host.do("Start")
    host.vm.learn("first")
    yield host
    await host.registry.detach()


@pytest.fixture
def after_commit(monkeypatch):
    """Runs a function once, in the writer's thread, when a durable record has just been written."""
    write, waiting = SandboxRecord.write, []

    def intercepted(record, path, *, durable=True):
        write(record, path, durable=durable)
        if durable and waiting:
            waiting.pop()()

    monkeypatch.setattr(SandboxRecord, "write", intercepted)
    return waiting.append


@contextlib.asynccontextmanager
async def stalled_in_commit(after_commit, command):
    reached, let_go = threading.Event(), threading.Event()
    after_commit(lambda: (reached.set(), let_go.wait(30)))
    sent = asyncio.create_task(command)
    await until(reached.is_set)
    try:
        yield let_go.set
    finally:
        let_go.set()
        await asyncio.gather(sent, return_exceptions=True)


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


async def let_others_run():
    for _ in range(20):
        await asyncio.sleep(0)


async def interrupted(host, send, step, interruption):
    """Sends a command, and interrupts it at its `step`th call to a fake. False if it has fewer."""
    calls, started = itertools.count(), []

    def interrupt(call):
        if next(calls) == step:
            started.append(asyncio.create_task(interruption()))

    host.faults.before_each = interrupt
    with contextlib.suppress(ServiceError):
        await send()
    host.faults.before_each = None
    await asyncio.gather(*started)
    return bool(started)


async def next_command(host, verb):
    if verb == "wake":
        return host.order("Start", snapshot_id=await host.suspend())
    if verb == "restart":
        return host.order("Start", restart={})
    return host.order(verb.title(), snapshot_id=new_id("snp"))


@pytest.mark.parametrize("verb", ["suspend", "snapshot", "wake", "restart"])
@pytest.mark.parametrize("end", ["replace_worker", "kill_worker"])
async def test_a_command_whose_worker_ends_anywhere_is_repeated_whole(host, verb, end):
    for step in itertools.count():
        host.vm.learn(text := f"step {step}")
        send = await next_command(host, verb)
        if not await interrupted(host, send, step, getattr(host, end)):
            break
        answer = await send()
        if verb == "suspend":
            assert (host.driver.vms, host.slots.claimed) == ({}, set())
            await host.do("Start", snapshot_id=answer.snapshot.id)
        assert (host.state, host.vm.paused, host.vm.on_disk) == ("running", False, text)
        assert host.vm.thought == ("" if verb == "restart" else text)
    assert step > 3


@pytest.mark.parametrize("verb", ["suspend", "snapshot", "wake", "restart"])
async def test_a_delete_that_interrupts_a_command_anywhere_leaves_only_snapshots(host, verb):
    for step in itertools.count():
        send = await next_command(host, verb)
        if not await interrupted(host, send, step, host.delete):
            break
        assert (await refusal(send())).reason is Reason.NOT_FOUND
        assert (host.driver.vms, host.slots.claimed) == ({}, set())
        assert list((host.home / "sandboxes").iterdir()) == []
        assert set(os.listdir(host.home / "snapshots")) == set(host.worker.archive.manifests)
        host.id = new_id("sbx")
        await host.do("Start")
    assert step > 3


async def test_a_worker_that_stops_as_it_records_a_wake_keeps_the_memory(host, after_commit):
    wake = await next_command(host, "wake")
    async with stalled_in_commit(after_commit, wake()) as let_go:
        stopping = asyncio.create_task(host.replace_worker())
        await let_others_run()
        let_go()
        await stopping
    await wake()
    assert (host.state, host.vm.thought, host.vm.on_disk) == ("running", "first", "first")


async def test_a_change_of_secrets_does_not_overwrite_the_record_of_a_suspend(host, after_commit):
    async with stalled_in_commit(after_commit, host.suspend()) as let_go:
        change = asyncio.create_task(host.apply(policy(2, "KEY")))
        await let_others_run()
        let_go()
        await change
    await host.replace_worker()
    assert host.state == "suspended"


async def test_a_secret_that_is_attached_during_a_wake_gets_its_placeholder(host, after_commit):
    wake = await next_command(host, "wake")
    async with stalled_in_commit(after_commit, wake()) as let_go:
        change = asyncio.create_task(host.apply(policy(2, "KEY")))
        await let_others_run()
        let_go()
        assert (await change).egress_revision == 2
    assert "KEY" in (await host.start_process()).env


async def test_a_secret_gets_its_placeholder_though_the_egress_services_answer_is_lost(host):
    host.faults.errors["Enforce"].append(unreachable())
    with pytest.raises(type(unreachable())):
        await host.apply(policy(2, "KEY"))
    assert "KEY" in (await host.start_process()).env


async def test_a_suspend_whose_record_cannot_be_flushed_is_not_believed_later(host, after_commit):
    after_commit(fill_the_disk)
    assert (await refusal(host.suspend())).reason is Reason.DISK_FULL
    await host.replace_worker()
    assert (host.state, host.vm.thought, host.vm.on_disk) == ("running", "first", "first")


async def test_a_second_controllers_repeat_of_a_failed_suspend_fails_too(host):
    """The first has recorded the failure, and may be removing that snapshot."""
    host.faults.errors["save"].append(OSError(errno.ENOSPC, "No space left on device"))
    send = host.order("Suspend", snapshot_id=new_id("snp"))
    errors = await asyncio.gather(refusal(send()), refusal(send()))
    assert [error.reason for error in errors] == [Reason.DISK_FULL] * 2
    assert (host.state, host.vm.paused) == ("running", False)
    await host.suspend()
    assert host.state == "suspended"


async def test_a_stop_that_comes_after_a_suspend_keeps_it(host):
    await host.suspend()
    await host.stop()
    assert host.state == "suspended"


async def test_a_restart_takes_the_latest_disk_though_the_controller_names_an_older(host):
    await host.do("Start", snapshot_id=(older := await host.suspend()))
    host.vm.learn("second")
    await host.suspend()
    await host.do("Start", restart={"snapshot_id": older})
    assert host.vm.on_disk == "second"


async def test_a_failed_restart_keeps_the_disk(host):
    host.faults.errors["boot"].append(DriverError("no"))
    assert (await refusal(host.do("Start", restart={}))).reason is Reason.GUEST_FAILED
    await host.replace_worker()
    await host.do("Start", restart={})
    assert host.vm.on_disk == "first"


async def test_a_failed_restart_leaves_a_suspended_sandboxs_processes(host, after_commit):
    process, snapshot = await host.start_process(), await host.suspend()
    after_commit(fill_the_disk)
    await refusal(host.do("Start", restart={"snapshot_id": snapshot}))
    await host.do("Start", snapshot_id=snapshot)
    assert host.vm.thought == "first"
    assert not host.sandbox.processes.get(process.id).HasField("outcome")


async def test_a_woken_disk_is_flushed_before_the_record_that_gives_up_its_snapshot(
    host, after_commit, monkeypatch
):
    wake, fsync, flushed, by_then = await next_command(host, "wake"), os.fsync, [], []
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), flushed.append(os.fstat(file))))
    after_commit(lambda: by_then.extend(each.st_ino for each in flushed))
    await wake()
    assert host.sandbox.disk.stat().st_ino in by_then


async def test_waiting_for_a_command_after_a_failed_wake_asks_for_another(host):
    process, wake = await host.start_process(), await next_command(host, "wake")
    host.faults.errors["restore"].append(DriverError("no"))
    await refusal(wake())
    attached = Attachment(sandbox_id=host.id, process_id=process.id).SerializeToString()

    class FakeContext:
        def invocation_metadata(self):
            return [(ATTACHMENT_KEY, attached)]

    events = ProcessSessionServicer(host.registry).ReadOutput(ReadOutputRequest(), FakeContext())
    assert (await refusal(anext(events))).reason is Reason.WRONG_STATE


async def test_a_sandbox_is_suspended_though_the_egress_service_stays_down(host):
    for call in ("ExportState", "Release"):
        host.faults.errors[call].append(unreachable())
    await host.do("Start", snapshot_id=await host.suspend())
    assert host.vm.thought == "first"


async def test_a_repeated_suspend_releases_what_the_first_could_not(host):
    host.faults.errors["release"].append(ServiceError(Reason.UNAVAILABLE, "no"))
    suspend = await next_command(host, "suspend")
    await refusal(suspend())
    await suspend()
    assert (host.slots.claimed, host.sandbox.disk.exists()) == (set(), False)


async def test_a_dead_guest_is_reported_though_its_slot_cannot_be_released(host):
    host.faults.errors["release"].append(ServiceError(Reason.UNAVAILABLE, "no"))
    host.vm.ended.set()
    await until(lambda: host.state == "failed")
    await host.do("Start", restart={})
    assert (host.vm.on_disk, len(host.slots.claimed)) == ("first", 1)


async def test_a_store_that_is_away_at_an_upgrade_costs_no_boot_snapshot_or_agent(host):
    snapshot = await host.suspend()
    store = host.home / "snapshots"
    away = store.rename(host.home / "away")
    host.agent = "sha256:newer"
    await host.replace_worker()
    await host.collect()
    away.rename(store)
    await host.do("Start", snapshot_id=snapshot)
    assert host.vm.thought == "first"


async def test_a_boot_snapshot_whose_create_is_deleted_at_the_last_moment_is_listed(
    host, monkeypatch
):
    library, waiting = host.worker.images.boot_snapshots, []
    commit = library.commit
    monkeypatch.setattr(library, "commit", lambda *given: (commit(*given), waiting.pop()())[0])
    for boot_snapshot in library.by_id.values():
        boot_snapshot.intact = False
    host.id = new_id("sbx")
    async with stalled_in_commit(waiting.append, host.do("Start")) as let_go:
        deleting = asyncio.create_task(host.delete())
        await let_others_run()
        let_go()
        await deleting
    assert set(os.listdir(host.home / "bases")) == set(library.by_id)


async def test_the_time_in_which_no_worker_watched_a_vm_is_not_idle(host):
    await host.replace_worker()
    assert host.sandbox.status.observe().HasField("last_active_time")


async def test_bulk_work_never_waits_for_other_bulk_work():
    together = threading.Barrier(40, timeout=10)
    places = await asyncio.gather(*(in_thread(together.wait) for _ in range(40)))
    assert sorted(places) == list(range(40))


async def test_a_repeated_create_does_not_replace_the_disk_of_a_damaged_record(host):
    await host.registry.detach()
    (host.folder / "record.json").write_bytes(b"")
    await host.start_worker()
    kept = host.sandbox.disk.read_bytes()
    host.generation -= 1
    answer = await host.do("Start")
    assert (host.state, answer.has_run, answer.generation) == ("failed", True, 1)
    assert b"first" in kept
    assert host.sandbox.disk.read_bytes() == kept


async def test_a_create_whose_flush_fails_is_not_acknowledged(host, monkeypatch):
    await host.delete()
    host.id, host.generation = new_id("sbx"), 0
    monkeypatch.setattr(status, "sync_path", lambda path: fill_the_disk())
    assert (await refusal(host.do("Start"))).reason is Reason.DISK_FULL
    assert (host.state, host.driver.vms) == ("failed", {})
