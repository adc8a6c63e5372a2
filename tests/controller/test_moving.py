"""Sandboxes that change workers, and workers that are cut off, lost and removed."""

import pytest

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.templates_pb2 import Template
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from sandmesh_controller.scheduling import capacity
from tests.controller.fleets import create_on, share_a_store, silence
from tests.controller.world import metadata, refusal, until

PATIENT = {"capacity_timeout": {"seconds": 30}}


@pytest.fixture
async def pair(world):
    return await share_a_store(world, 2)


async def suspended_on(world, worker):
    box = await create_on(world, worker)
    await world.api.do("suspend", box)
    return box


async def route(api, box, **fields):
    answer = await api.RouteSandbox(project_id="prj_a", sandbox_id=box, **fields)
    return answer.data_address.removeprefix("data-of-")


async def test_a_wake_prefers_the_worker_with_its_data_and_takes_another_if_that_is_full(
    world, api, pair
):
    first, second = pair
    box, _ = await suspended_on(world, first), await create_on(world, first)
    assert (await api.do("wake", box)).worker_id == first.id
    assert second.downloads == []

    await api.do("suspend", box)
    first.capacity.sandboxes = 1
    await world.report()
    assert (await api.do("wake", box)).worker_id == second.id == await route(api, box)
    await world.report_until(lambda: box not in first.machines)
    assert box not in first.deleted


@pytest.mark.parametrize("leftovers_collected", [True, False])
async def test_a_sandbox_returns_to_a_worker_that_it_left(world, api, pair, leftovers_collected):
    first, second = pair
    box = await suspended_on(world, first)
    for leaving, target in ((first, second), (second, first)):
        await api.CordonWorker(worker_id=leaving.id)
        await api.UncordonWorker(worker_id=target.id)
        assert (await api.do("wake", box)).worker_id == target.id
        await api.do("suspend", box)
        if leftovers_collected:
            await world.report_until(lambda left=leaving: box not in left.machines)
    assert [first.machines[box].start.snapshot_id] == first.downloads != second.downloads


async def test_starts_avoid_a_worker_that_died_a_moment_ago(world, api, pair):
    first, second = pair
    box = await suspended_on(world, first)
    first.cut_off = True
    assert (await api.do("wake", box)).worker_id == second.id
    listed = (await api.ListWorkers()).workers[0]
    assert (listed.problem, listed.allocated.sandboxes) == ("the controller cannot reach it", 0)
    # One that can report and cannot be reached is found out again.
    await api.Report(first.make_report())
    assert await api.create() in second.vms()


async def test_a_wake_waits_for_the_only_worker_while_that_restarts(world, api):
    (only,) = await share_a_store(world, 1)
    box = await suspended_on(world, only)
    only.cut_off = True
    wake = await api.WakeSandbox(sandbox_id=box)

    async def found_out():
        return not (await api.ListWorkers()).workers[0].healthy

    await until(found_out)
    only.cut_off = False
    await world.report()
    assert (await api.result(wake)).ready


async def test_a_suspended_sandbox_is_whole_after_the_loss_of_its_worker(world, api, pair):
    first, second = pair
    box = await create_on(world, first)
    process = (await api.run(box)).process
    await api.do("suspend", box)
    restarted, deleted = await suspended_on(world, first), await suspended_on(world, first)
    await world.lose(first)

    assert await api.GetProcess(sandbox_id=box, process_id=process.id) == process
    assert (await route(api, box), await api.state(box), second.boots) == (
        second.id,
        "suspended",
        [],
    )
    snapshot = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box}))
    child = (await api.do("fork", box)).results[0].sandbox.id
    copy = await api.create(snapshot=snapshot.id)
    await api.do("wake", box)
    await api.do("restart", restarted)
    await api.do("delete", deleted)
    assert second.vms() == {box, child, copy, restarted}

    first.cut_off = False
    await world.report_until(lambda: not first.machines)


async def test_old_output_stays_readable_after_a_wake_fails_on_another_worker(world, api, pair):
    first, second = pair
    box = await create_on(world, first)
    process = (await api.run(box)).process
    await api.do("suspend", box)
    await world.lose(first)
    second.start_failures.append((ServiceError(Reason.START_FAILED, "no download"), False))
    assert (await refusal(api.do("wake", box))).reason is Reason.START_FAILED
    assert await api.GetProcess(sandbox_id=box, process_id=process.id) == process
    assert (await api.do("wake", box)).ready


async def test_the_reports_of_a_returning_worker_do_not_touch_what_woke_elsewhere(world, api, pair):
    first, second = pair
    box = await create_on(world, first)
    reports = [first.make_report()]
    await api.do("suspend", box)
    reports.append(first.make_report())
    await world.lose(first)
    await api.do("wake", box)
    before = await api.GetSandbox(sandbox_id=box)

    first.cut_off = False
    for report in reports:
        await api.Report(report)
    await world.report_until(lambda: box not in first.machines)
    assert await api.GetSandbox(sandbox_id=box) == before
    assert (first.boots, second.boots, second.vms()) == ([(box, 1)], [(box, 2)], {box})


async def test_what_may_run_on_a_silent_worker_starts_nowhere_else(world, api, pair):
    first, second = pair
    box = await suspended_on(world, first)
    await api.do("wake", box)
    await world.lose(first)
    assert (await api.GetSandbox(sandbox_id=box)).state == pb.STATE_FAILED
    assert (await refusal(api.do("wake", box))).reason is Reason.WRONG_STATE
    assert "may still run it" in (await refusal(api.do("restart", box))).message

    first.cut_off = False
    await world.report_until(lambda: not first.vms())
    await api.CordonWorker(worker_id=first.id)
    assert (await api.do("restart", box)).worker_id == first.id
    assert second.boots == []


async def test_removing_a_worker_frees_its_sandboxes_to_restart_from_their_snapshots(
    world, api, pair
):
    first, second = pair
    saved, unsaved = await suspended_on(world, first), await create_on(world, first)
    await api.do("wake", saved)
    assert (await refusal(api.DeleteWorker(worker_id=first.id))).reason is Reason.IN_USE
    await silence(world, first)
    await api.DeleteWorker(worker_id=f"host-of-{first.id}")
    assert [worker.id for worker in (await api.ListWorkers()).workers] == [second.id]

    assert (await api.do("restart", saved)).worker_id == second.id
    assert second.machines[saved].start.restart.snapshot_id in second.shared
    for call in (api.do("restart", unsaved), api.ListProcesses(sandbox_id=unsaved)):
        assert (await refusal(call)).reason is Reason.WORKER_LOST

    # The operator was wrong. Nothing runs on, and the disk that nothing replaced is still there.
    first.cut_off = False
    await world.report_until(lambda: not first.vms())
    assert (second.vms(), set(first.machines)) == ({saved}, {unsaved})
    assert (await api.do("restart", unsaved)).worker_id == first.id


async def test_with_folder_stores_a_sandbox_stays_with_its_data(world, api, worker):
    other = await world.add_worker()
    box = await suspended_on(world, worker)
    await api.CordonWorker(worker_id=worker.id)
    assert (await api.do("wake", box)).worker_id == worker.id
    error = await refusal(api.do("fork", box))
    assert (error.reason, "is cordoned" in error.message) == (Reason.NO_CAPACITY, True)

    await api.do("suspend", box)
    await world.lose(worker)
    assert (await refusal(api.do("wake", box))).reason is Reason.UNAVAILABLE
    await api.DeleteWorker(worker_id=worker.id)
    error = await refusal(api.do("wake", box))
    assert (error.reason, worker.store_id in error.message) == (Reason.NO_SUITABLE_WORKER, True)
    await api.do("delete", box)
    assert other.boots == []


async def test_a_snapshot_that_no_worker_can_restore_says_why_and_can_restart(world, api, pair):
    first, second = pair
    box = await suspended_on(world, first)
    first.compatibility = "fake 2"
    await world.report()
    assert (await api.do("fork", box)).results[0].sandbox.worker_id == second.id
    second.compatibility = "fake 2"
    await world.report()
    error = await refusal(api.do("wake", box))
    assert error.reason is Reason.SNAPSHOT_INCOMPATIBLE
    assert "it was saved by fake 1, and the worker runs only fake 2" in error.message
    assert (await api.do("restart", box)).ready


async def test_a_small_fork_stays_and_a_large_one_spreads_in_groups(world, api):
    workers = await share_a_store(world, 5)
    group = limits.STARTS_FOR_ONE_DOWNLOAD
    parent = await create_on(world, workers[2])
    await api.do("fork", parent, count=2)
    assert [len(worker.vms()) for worker in workers] == [0, 0, 3, 0, 0]
    await api.do("fork", parent, count=3 * group)
    assert [len(worker.vms()) for worker in workers] == [group, group, 3 + group, 0, 0]


async def test_a_create_from_a_snapshot_prefers_any_worker_that_has_cached_it(world, api):
    origin, _, cached = await share_a_store(world, 3)
    box = await create_on(world, origin)
    snapshot = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box}))
    await create_on(world, cached, snapshot=snapshot.id)
    await api.CordonWorker(worker_id=origin.id)
    await api.Report(cached.make_report())
    assert await api.create(snapshot=snapshot.id) in cached.vms()


async def test_only_an_operator_chooses_the_worker(world, api, worker):
    older = "sha256:" + "b" * 64
    other = await world.add_worker(templates=[Template(name="base", digest=older)])
    error = await refusal(api.CreateSandbox(worker_id=other.id))
    assert (error.reason, error.field) == (Reason.PERMISSION_DENIED, "worker_id")
    await api.CordonWorker(worker_id=other.id)
    assert await api.create() in worker.vms()
    assert other.machines[await create_on(world, other)].start.template_digest == older
    api.principal.operator = True
    assert (await refusal(api.CreateSandbox(worker_id="wrk_none"))).reason is Reason.NOT_FOUND


async def test_a_cordon_outlives_restarts_and_its_end_lets_waiting_creates_in(world, api, worker):
    await api.create()
    assert (await api.CordonWorker(worker_id=worker.id)).cordoned
    await world.restart()
    await world.report()
    waiting = await api.CreateSandbox(sandbox={"resources": {"memory_mib": 256}}, **PATIENT)
    use = await world.controller.db.read(capacity.fleet_use)
    assert (+use.workers, use.capacity.memory_mib) == ({"cordoned": 1}, 0)
    assert (use.waiting.sandboxes, use.waiting.memory_mib) == (1, 256)

    await api.UncordonWorker(worker_id=worker.id)
    assert (await api.result(waiting)).id == metadata(waiting).sandbox_id
    use = await world.controller.db.read(capacity.fleet_use)
    assert (use.capacity, use.allocated.memory_mib) == (worker.capacity, 768)
    assert use.waiting.sandboxes == 0
