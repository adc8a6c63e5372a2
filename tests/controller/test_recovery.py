"""Crashes of the controller, and workers that go silent, forget, or report late."""

import asyncio
import os
import sys

import pytest

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.worker_pb2 import Observation
from sandmesh_controller import limits
from tests.controller.fake_worker import FakeMachine
from tests.controller.world import metadata, refusal, until
from tests.support.databases import on_sqlite


@pytest.mark.parametrize(
    ("verb", "order"),
    [
        ("Suspend", "SuspendSandbox"),
        ("Restart", "StartSandbox"),
        ("Fork", "SnapshotSandbox"),
        ("Delete", "DeleteSandbox"),
    ],
)
async def test_a_restarted_controller_finishes_open_operations(world, api, worker, verb, order):
    box = await api.create()
    worker.hold(order)
    operation = await getattr(api, f"{verb}Sandbox")(sandbox_id=box)
    await until(lambda: worker.running)
    await world.stop()
    worker.let_go(order)
    await world.start()
    await api.result(operation)
    assert len(worker.boots) == (2 if verb in ("Restart", "Fork") else 1)


@on_sqlite
async def test_the_service_survives_kill_9_during_a_suspend(world, api, worker):
    await world.stop()
    environment = os.environ | {"SANDMESH_HOME": str(world.settings.home)}

    async def launch():
        return await asyncio.create_subprocess_exec(
            sys.executable, "-m", "sandmesh_controller", env=environment
        )

    async def answers():
        # A call fails if the channel has yet to notice that its connection is dead.
        try:
            return await api.ListWorkers()
        except ServiceError as error:
            if error.reason is not Reason.UNAVAILABLE:
                raise
            return None

    process = await launch()
    try:
        world.connect()
        await world.report()
        box = await api.create()
        worker.hold("SuspendSandbox")
        suspend = await api.SuspendSandbox(sandbox_id=box)
        await until(lambda: worker.running)
        process.kill()
        await process.wait()
        worker.let_go("SuspendSandbox")
        process = await launch()
        await until(answers)
        assert (await api.result(suspend)).state == pb.STATE_SUSPENDED
    finally:
        process.terminate()
        status = await process.wait()
    assert (status, len(worker.snapshots)) == (0, 1)


async def test_a_lapsed_lease_stops_new_starts_but_no_vm(world, api, worker):
    box = await api.create()
    worker.cut_off = True
    await world.pass_time(limits.LEASE_SECONDS + 1)
    (listed,) = (await api.ListWorkers()).workers
    assert (listed.healthy, listed.problem) == (False, "it has stopped reporting")
    assert (await refusal(api.CreateSandbox())).retry_after
    worker.cut_off = False
    await world.report()
    assert (await api.GetSandbox(sandbox_id=box)).ready


async def test_a_lost_workers_sandboxes_fail_and_are_stopped_when_it_returns(world, api, worker):
    running, suspended, doomed = [await api.create() for _ in range(3)]
    await api.do("suspend", suspended)
    spare = await world.add_worker()
    stale = worker.make_report()
    await world.lose(worker)
    failure = (await api.GetSandbox(sandbox_id=running)).failure
    assert ServiceError.from_status(failure).reason is Reason.WORKER_LOST
    assert await api.state(suspended) == "suspended"
    assert (await refusal(api.RestartSandbox(sandbox_id=running))).reason is Reason.UNAVAILABLE
    await api.do("delete", doomed)
    assert (spare.boots, worker.vms()) == ([], {running, doomed})

    worker.cut_off = False
    await world.report_until(lambda: not worker.vms())
    await api.Report(stale)
    assert (await api.state(running), await api.ids()) == ("failed", [running, suspended])
    assert set(worker.machines) == {running, suspended}
    await api.do("restart", running)
    await api.Report(stale)
    assert (await api.GetSandbox(sandbox_id=running)).ready


async def test_a_start_that_may_have_happened_is_never_placed_again(world, api, worker):
    worker.hold("StartSandbox")
    create = await api.CreateSandbox()
    await until(lambda: worker.running)
    spare = await world.add_worker()
    worker.lost_answers["StartSandbox"] = 1
    worker.cut_off = True
    worker.let_go("StartSandbox")
    await until(worker.vms)
    await world.lose(worker)
    assert (await refusal(api.result(create))).reason is Reason.WORKER_LOST
    worker.cut_off = False
    await world.report_until(lambda: not worker.vms())
    assert (len(worker.boots), spare.boots) == (1, [])


async def test_an_old_vm_is_stopped_though_the_worker_has_seen_a_newer_start(world, api, worker):
    box = await api.create()
    worker.hold("StartSandbox")
    await api.RestartSandbox(sandbox_id=box)
    await until(lambda: worker.running)
    await world.lose(worker)
    worker.let_go("StartSandbox")
    await until(lambda: not worker.running)
    assert (worker.boots, worker.vms()) == ([(box, 1)], {box})
    worker.cut_off = False
    await world.report_until(lambda: not worker.vms())


async def test_a_suspend_that_a_lost_worker_completed_is_kept(world, api, worker):
    box = await api.create()
    worker.hold("SuspendSandbox")
    await api.SuspendSandbox(sandbox_id=box)
    await until(lambda: worker.running)
    await world.lose(worker)
    assert await api.state(box) == "failed"
    worker.let_go("SuspendSandbox")
    await until(lambda: worker.snapshots)
    worker.cut_off = False
    await world.report()
    assert await api.state(box) == "suspended"
    assert (await api.do("wake", box)).ready


async def test_a_wake_that_never_reached_its_lost_worker_drops_no_memory(world, api, worker):
    box = await api.create()
    await api.do("suspend", box)
    worker.cut_off = True
    await api.WakeSandbox(sandbox_id=box)
    await world.lose(worker)
    assert await api.state(box) == "failed"
    worker.cut_off = False
    await world.report()
    await api.reaches(box, "suspended")
    assert (await api.do("wake", box)).ready


async def test_a_late_report_does_not_undo_a_wake_that_its_lost_worker_ran(world, api, worker):
    box = await api.create()
    await api.do("suspend", box)
    late = worker.make_report()
    worker.lost_answers["StartSandbox"] = 10**6
    await api.WakeSandbox(sandbox_id=box)
    await until(worker.vms)
    await world.lose(worker)
    worker.cut_off = False
    await api.Report(late)
    await until(lambda: not worker.vms())
    await world.report()
    assert await api.state(box) == "failed"


async def test_a_sandbox_fails_when_a_power_loss_has_emptied_its_record(world, api, worker):
    box = await api.create()
    worker.machines[box] = FakeMachine(Observation(sandbox_id=box, state=pb.STATE_FAILED))
    await world.report()
    await api.reaches(box, "failed")
    assert (await api.do("restart", box)).ready


@pytest.mark.parametrize("restarts", [True, False])
async def test_the_controllers_own_downtime_is_not_held_against_a_worker(world, api, restarts):
    box = await api.create()
    world.worker.cut_off = True
    await (world.restart(down_for=limits.HOUR) if restarts else world.jump(limits.HOUR))
    await world.pass_time(world.settings.worker_grace_seconds)
    assert await api.state(box) == "running"
    await world.pass_time(limits.LEASE_SECONDS + 1)
    assert await api.state(box) == "failed"


async def test_a_report_from_before_a_start_does_not_fail_the_sandbox(api, worker):
    early = worker.make_report()
    box = await api.create()
    await api.Report(early)
    await api.do("pause", box)
    assert (worker.calls["GetObservation"], await api.state(box)) == (1, "paused")


async def test_a_report_from_before_a_change_does_not_undo_it(world, api, worker):
    box = await api.create()
    reports = []
    for verb in ("pause", "wake", "suspend", "wake", "suspend"):
        reports.append(worker.make_report())
        state = (await api.do(verb, box)).state
        for report in reports:
            await api.Report(report)
        assert (await api.GetSandbox(sandbox_id=box)).state == state
    await world.report_until(lambda: worker.snapshots == {worker.machines[box].seen.snapshot.id})


async def test_a_sandbox_fails_when_its_worker_returns_without_it(world, api, worker):
    box = await api.create()
    worker.machines.clear()
    await world.report()
    await api.reaches(box, "failed")
    assert "no longer has" in (await api.GetSandbox(sandbox_id=box)).failure.message
    assert (await api.GetUsage(sandbox_id=box)).memory_bytes == 0


async def test_a_snapshot_that_is_reported_before_its_answer_is_not_collected(world, api, worker):
    box = await api.create()
    unwanted = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box}))
    await api.DeleteSnapshot(snapshot_id=unwanted.id)
    (garbage,) = worker.snapshots
    worker.lost_answers["SnapshotSandbox"] = 10**6
    operation = await api.CreateSnapshot(snapshot={"sandbox_id": box})
    await until(lambda: len(worker.snapshots) == 2)
    await world.report_until(lambda: garbage not in worker.snapshots)
    assert worker.calls["DeleteSnapshot"] == 1
    worker.lost_answers.clear()
    assert (await api.result(operation)).sandbox_id == metadata(operation).sandbox_id
