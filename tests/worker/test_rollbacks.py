"""A worker's rollbacks, failed or interrupted at each step, and what becomes of the processes."""

import asyncio
import errno
import itertools
import math
import os

import pytest

from sandmesh.v1.processes_pb2 import STREAM_STDOUT, Outcome, Process
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.worker_pb2 import StartProcessRequest
from sandmesh_guest.v1 import agent_pb2 as wire
from sandmesh_worker import limits
from sandmesh_worker.drivers.interface import DriverError
from sandmesh_worker.guest.intake import Intake
from sandmesh_worker.guest.record import key_of_id
from sandmesh_worker.network.egress import Network
from sandmesh_worker.sandbox import rollback
from tests.controller.world import refusal
from tests.worker.fake_host import FakeAgentClient, policy, unreachable
from tests.worker.test_faults import after_commit, fill_the_disk, host, interrupted

__all__ = ["after_commit", "host"]


async def save(host):
    return (await host.do("Snapshot", snapshot_id=new_id("snp"))).id


async def roll_back(host, snapshot_id, **fields):
    """Returns the reason of its failure, if it failed."""
    seen = await host.do("Rollback", snapshot_id=snapshot_id, **fields)
    await host.sandbox.retired()
    assert seen.rollback.generation == host.generation
    failed = seen.rollback.HasField("failure")
    return ServiceError.from_status(seen.rollback.failure).reason if failed else None


def assert_runs(host, text):
    assert (host.state, host.vm.paused, host.vm.thought) == ("running", False, text)
    assert host.sandbox.disk.read_bytes()[:64].rstrip(b"\0").decode() == text
    assert (len(host.slots.claimed), (host.folder / "staging").exists()) == (1, False)


def outcome(host, process):
    return host.sandbox.processes.get(process.id).outcome


def emit(host, process, data):
    processes = host.sandbox.processes
    processes.append(processes.require(process.id), STREAM_STDOUT, data)


async def log_of(host, process):
    events = host.sandbox.processes.read_output(process.id, follow=False)
    return b"".join([event.chunk.data async for event in events])


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ("claim", ServiceError(Reason.NO_CAPACITY, "no slot")),
        ("restore", DriverError("it died")),
        ("restore", OSError(errno.ENOSPC, "No space left on device")),
        ("Enforce", unreachable()),
        ("resume", DriverError("it died")),
    ],
)
async def test_a_failure_at_any_step_leaves_the_sandbox_as_it_was_for_good(host, call, error):
    point = await save(host)
    host.vm.learn("second")
    process = await host.start_process()
    host.faults.errors[call].append(error)
    send = host.order("Rollback", snapshot_id=point)
    first = await send()
    assert (first.ready, first.rollback.HasField("failure")) == (True, True)
    await host.replace_worker()
    assert (await send()).rollback == first.rollback
    assert_runs(host, "second")
    assert not outcome(host, process).kind
    await host.do("Pause")
    assert await roll_back(host, point) is None
    assert_runs(host, "first")


async def test_a_silent_guest_a_damaged_snapshot_or_a_failed_commit_changes_nothing(
    host, monkeypatch, after_commit
):
    point, damaged = await save(host), await save(host)
    host.vm.learn("second")
    after_commit(fill_the_disk)
    assert await roll_back(host, point) is Reason.DISK_FULL
    with monkeypatch.context() as patch:
        patch.setattr(limits, "ROLLBACK_ANSWER_SECONDS", 0.01)
        patch.setattr(FakeAgentClient, "prepare", lambda *_: asyncio.Event().wait())
        assert await roll_back(host, point) is Reason.GUEST_FAILED
    assert_runs(host, "second")

    own = await host.suspend()
    os.truncate(host.home / "snapshots" / damaged / "memory", 1)
    assert await roll_back(host, damaged) is Reason.SNAPSHOT_CORRUPT
    assert (host.sandbox.status.observe().snapshot.id, host.driver.vms) == (own, {})
    await host.do("Start", snapshot_id=own)
    assert_runs(host, "second")


async def test_a_full_worker_lends_the_second_vm_only_memory_that_the_host_has(host, monkeypatch):
    point = await save(host)
    host.worker.capacity.total.memory_mib = 1
    assert await roll_back(host, point) is None
    monkeypatch.setattr(rollback, "available_memory_mib", lambda: 0)
    assert await roll_back(host, point) is Reason.NO_CAPACITY
    await host.suspend()
    assert await roll_back(host, point) is None


async def test_it_asks_nothing_of_the_old_guest_and_freezes_a_vmm_that_does_not_pause(host):
    point, old = await save(host), host.vm
    host.sandbox.machine.agent.flush = host.sandbox.machine.agent.set_clock = None
    host.faults.errors["pause"].append(DriverError("no answer"))
    frozen = []
    host.faults.before_each = lambda call: call == "resume" and frozen.append(old.frozen)
    assert (await roll_back(host, point), frozen[0]) == (None, True)


async def test_a_guest_that_fails_after_the_commit_says_that_it_was_rolled_back(host, monkeypatch):
    async def refuse(_):
        raise ServiceError(Reason.UNAVAILABLE, "no answer")

    point = await save(host)
    monkeypatch.setattr(FakeAgentClient, "set_clock", refuse)
    error = await refusal(host.do("Rollback", snapshot_id=point))
    assert error.message.startswith("it was rolled back, and then the guest did not become ready")
    assert host.state == "failed"


async def test_it_replaces_a_failed_guest_and_a_damaged_suspension(host):
    point = await save(host)
    host.vm.learn("second")
    await host.stop()
    assert await roll_back(host, point) is None
    assert_runs(host, "first")
    own = await host.suspend()
    await host.worker.archive.delete(own)
    assert await roll_back(host, point) is None
    assert_runs(host, "first")


@pytest.mark.parametrize("end", ["replace_worker", "kill_worker"])
async def test_a_worker_that_ends_anywhere_leaves_one_side_whole(host, end):
    kept = await host.start_process()
    point, sides = await save(host), set()
    for step in itertools.count():
        await host.do("Start", restart={})
        host.vm.learn("second")
        later = await host.start_process()
        send = host.order("Rollback", snapshot_id=point)
        if not await interrupted(host, send, step, getattr(host, end)):
            break
        await host.sandbox.orders.drained()
        await asyncio.sleep(0)
        await host.sandbox.orders.drained()
        sides.add(done := host.vm.thought == "first")
        assert_runs(host, "first" if done else "second")
        assert (bool(outcome(host, later).kind), bool(outcome(host, kept).kind)) == (done, not done)
        assert not (await send()).rollback.HasField("failure")
        await host.sandbox.retired()
        assert_runs(host, "first")
    assert sides == {True, False}


async def test_the_next_worker_finishes_a_rollback_that_was_only_committed(host, after_commit):
    point = await save(host)
    host.vm.learn("second")
    later, replacements = await host.start_process(), []
    after_commit(lambda: replacements.append(host.kill_worker()))
    await roll_back(host, point)
    await replacements[0]
    await host.do("Resume")
    assert_runs(host, "first")
    assert "rolled back" in outcome(host, later).message


async def test_a_delete_that_interrupts_it_anywhere_leaves_nothing(host):
    point = await save(host)
    for step in itertools.count():
        if not await interrupted(
            host, host.order("Rollback", snapshot_id=point), step, host.delete
        ):
            break
        assert (host.driver.vms, host.slots.claimed, host.folder.exists()) == ({}, set(), False)
        host.id = new_id("sbx")
        await host.do("Start")
    assert step > 4


@pytest.mark.parametrize("fails", [False, True])
async def test_one_vm_runs_at_a_time_and_never_under_a_policy_that_was_replaced(
    host, monkeypatch, fails
):
    enforced, enforce, acknowledged = {}, Network.enforce, [1]

    async def noting(network, slot, sandbox_id, config, state=b""):
        await enforce(network, slot, sandbox_id, config, state)
        enforced[slot.namespace] = config.revision

    async def close(network, slot):
        enforced[slot.namespace] = math.inf

    async def change():
        acknowledged.append((await host.apply(policy(acknowledged[-1] + 1))).egress_revision)
        check()

    def check():
        running = [vm for vm in host.driver.vms.values() if not vm.paused]
        assert len(running) <= 1
        assert all(enforced[vm.spec.network_namespace] >= acknowledged[-1] for vm in running)

    async def prepare(*arguments):
        check()
        if fails:
            raise DriverError("it died")

    monkeypatch.setattr(Network, "enforce", noting)
    monkeypatch.setattr(Network, "close", close)
    monkeypatch.setattr(FakeAgentClient, "prepare", prepare)
    point = await save(host)
    for step in itertools.count():
        await host.apply(policy(revision := acknowledged[-1] + 1))
        acknowledged.append(revision)
        send = host.order("Rollback", snapshot_id=point, egress=policy(revision))
        if not await interrupted(host, send, step, change):
            break
        assert (await send()).rollback.HasField("failure") == fails
        await host.sandbox.retired()
        check()
    assert step > 4


async def test_logs_only_grow_and_the_agent_is_asked_for_what_it_has(host):
    both = await host.start_process()
    emit(host, both, b"one ")
    point = await save(host)
    emit(host, both, b"two ")
    record = host.sandbox.processes.require(both.id)
    record.update(record.ending(Outcome(kind=Outcome.KIND_EXITED, exit_code=0)))
    later = await host.start_process()
    waiter = asyncio.ensure_future(anext(host.sandbox.processes.read_output(later.id)))
    # This one has links to the files of the process that has ended.
    ended = await save(host)

    assert await roll_back(host, point) is None
    assert "rolled back" in (await waiter).outcome.message
    await host.replace_worker()
    intake = Intake(host.sandbox.processes)
    assert intake.offsets() == {both.id: 4}
    intake.accept(wire.Output(process_id=both.id, offset=4, data=b"again"))
    assert [each.offset for each in intake.acknowledgements()] == [9]
    assert await log_of(host, both) == b"one two again"

    spliced = await save(host)
    assert await roll_back(host, ended) is None
    assert Intake(host.sandbox.processes).offsets() == {later.id: 0}
    host.id = new_id("sbx")
    await host.do("Start")
    assert await roll_back(host, spliced) is None
    assert Intake(host.sandbox.processes).offsets() == {both.id: 9}
    assert await log_of(host, both) == b"one two again"
    assert [each.id for each in host.sandbox.processes.list().processes] == [both.id]


async def test_no_request_runs_again_though_its_command_was_undone_unconfirmed_or_evicted(
    host, monkeypatch
):
    monkeypatch.setattr("sandmesh_worker.guest.limits.MAX_KEPT_PROCESSES", 2)
    point, processes = await save(host), host.sandbox.processes
    evicted = await host.start_process()
    processes.lose_running("it ended")
    undone, unconfirmed = await host.start_process(), Process(id=new_id("prc"), argv=["true"])
    processes.add(unconfirmed, key_of_id(unconfirmed.id))
    monkeypatch.setattr("sandmesh_worker.guest.limits.MAX_KEPT_PROCESSES", 10)
    await roll_back(host, point)
    await host.replace_worker()

    def repeat(process):
        return host.api.StartProcess(
            StartProcessRequest(process={"id": process.id, "sandbox_id": host.id}), None
        )

    for process in (undone, unconfirmed):
        assert (await repeat(process)).outcome.kind == Outcome.KIND_LOST
    assert "already run" in (await refusal(repeat(evicted))).message
