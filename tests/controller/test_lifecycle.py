import asyncio

import pytest

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from tests.controller.fake_worker import BASE_DIGEST
from tests.controller.world import metadata, refusal, until

CORRUPT = ServiceError(Reason.SNAPSHOT_CORRUPT, "the memory's checksum is wrong")


async def bring_to(world, state):
    if state == "pending":
        world.worker.hold("StartSandbox")
        sandbox_id = metadata(await world.api.CreateSandbox()).sandbox_id
        await until(lambda: world.worker.calls["StartSandbox"])
        return sandbox_id
    return await put_in(world, await world.api.create(), state)


async def put_in(world, sandbox_id, state):
    if state == "failed":
        world.worker.crash_guest(sandbox_id)
        await world.report()
    elif state != "running":
        await world.api.do({"paused": "pause", "suspended": "suspend"}[state], sandbox_id)
    assert await world.api.state(sandbox_id) == state
    return sandbox_id


async def test_a_sandbox_can_be_read_at_once_and_shows_its_effective_values(api, worker):
    worker.hold("StartSandbox")
    operation = await api.CreateSandbox(sandbox={"alias": "dev", "env": {"A": "1"}})
    pending = await api.GetSandbox(sandbox_id="dev")
    assert (pending.id, pending.state) == (metadata(operation).sandbox_id, pb.STATE_PENDING)
    assert (pending.desired_state, pending.ready) == (pb.STATE_RUNNING, False)
    assert not (await api.WaitOperation(name=operation.name, timeout={"nanos": 1000})).done

    worker.let_go("StartSandbox")
    sandbox = await api.result(operation)
    assert (sandbox.state, sandbox.ready) == (pb.STATE_RUNNING, True)
    assert (sandbox.template, sandbox.template_digest) == ("base", BASE_DIGEST)
    assert sandbox.resources == pb.Resources(vcpus=1, memory_mib=512, disk_mib=4096)
    assert sandbox.lifecycle == pb.Lifecycle(
        idle_timeout={"seconds": 900}, idle_action="IDLE_ACTION_SUSPEND", wake_on_use=True
    )
    assert sandbox.isolation == pb.ISOLATION_EMULATED
    start = worker.machines[sandbox.id].start
    assert (dict(start.env), start.resources) == ({"A": "1"}, sandbox.resources)
    assert (start.fence.generation, start.egress.revision) == (1, 1)


async def test_a_wait_is_pushed_and_does_not_rest_on_the_backstop(world, api, worker, monkeypatch):
    monkeypatch.setattr("sandmesh_controller.db.signals.BACKSTOP_SECONDS", 3600)
    worker.hold("StartSandbox")
    operation = await api.CreateSandbox()
    waiting = asyncio.create_task(api.WaitOperation(name=operation.name, timeout={"seconds": 600}))
    signals = world.controller.db.signals
    await until(lambda: signals.count(operation.name.removeprefix("operations/")))
    worker.let_go("StartSandbox")
    assert (await asyncio.wait_for(waiting, 30)).done


async def test_operations_run_in_request_order_and_only_the_first_sets_the_goal(api, worker):
    box = await api.create()
    worker.hold("PauseSandbox")
    verbs = ["Pause", "Suspend", "Wake", "Restart", "Pause"]
    operations = [await getattr(api, f"{verb}Sandbox")(sandbox_id=box) for verb in verbs]
    assert (await api.GetSandbox(sandbox_id=box)).desired_state == pb.STATE_PAUSED
    other = await api.create()
    assert (await api.do("suspend", other)).state == pb.STATE_SUSPENDED

    worker.let_go("PauseSandbox")
    assert [(await api.result(operation)).state for operation in operations] == [
        pb.STATE_PAUSED,
        pb.STATE_SUSPENDED,
        pb.STATE_RUNNING,
        pb.STATE_RUNNING,
        pb.STATE_PAUSED,
    ]
    assert [generation for name, generation in worker.boots if name == box] == [1, 2, 3]


@pytest.mark.parametrize(
    ("state", "verb"), [("running", "Wake"), ("paused", "Pause"), ("suspended", "Suspend")]
)
async def test_an_operation_that_is_already_satisfied_succeeds_at_once(world, api, state, verb):
    box = await bring_to(world, state)
    calls = world.worker.calls.total()
    operation = await getattr(api, f"{verb}Sandbox")(sandbox_id=box)
    assert operation.HasField("response")
    assert world.worker.calls.total() == calls


async def test_an_operation_that_the_state_forbids_names_the_state_and_the_cure(world, api):
    suspended, failed = await bring_to(world, "suspended"), await bring_to(world, "failed")
    error = await refusal(api.PauseSandbox(sandbox_id=suspended))
    assert error.reason is Reason.WRONG_STATE
    assert "is suspended; wake it" in error.message
    for call in (
        *(
            getattr(api, f"{v}Sandbox")(sandbox_id=failed)
            for v in ("Pause", "Suspend", "Wake", "Fork")
        ),
        api.CreateSnapshot(snapshot={"sandbox_id": failed}),
        api.run(failed),
    ):
        error = await refusal(call)
        assert error.reason is Reason.WRONG_STATE
        assert "failed (the guest's kernel panicked); restart it" in error.message
    assert not (await api.ListOperations(open_only=True)).operations


@pytest.mark.parametrize("state", ["pending", "running", "paused", "suspended", "failed"])
async def test_delete_works_in_any_state_without_waking(world, api, worker, state):
    box = await bring_to(world, state)
    boots, late_report = list(worker.boots), worker.make_report()
    await api.do("delete", box)
    await api.Report(late_report)
    await world.report_until(lambda: not worker.snapshots)
    assert (worker.boots, worker.machines) == (boots, {})
    assert (await refusal(api.GetSandbox(sandbox_id=box))).reason is Reason.NOT_FOUND
    assert (await api.ListWorkers()).workers[0].allocated.sandboxes == 0


@pytest.mark.parametrize(
    ("state", "verb", "order"),
    [
        ("running", "Pause", "PauseSandbox"),
        ("running", "Suspend", "SuspendSandbox"),
        ("running", "Restart", "StartSandbox"),
        ("running", "Fork", "SnapshotSandbox"),
        ("paused", "Wake", "ResumeSandbox"),
        ("suspended", "Wake", "StartSandbox"),
    ],
)
async def test_delete_aborts_the_operation_that_it_races(world, api, worker, state, verb, order):
    box = await bring_to(world, state)
    worker.hold(order)
    calls = worker.calls[order]
    racing = await getattr(api, f"{verb}Sandbox")(sandbox_id=box)
    queued = await api.SuspendSandbox(sandbox_id=box)
    await until(lambda: worker.calls[order] > calls)
    await api.do("delete", box)
    worker.let_go(order)
    for operation in (racing, queued):
        assert (await refusal(api.result(operation))).reason is Reason.OPERATION_ABORTED
    await world.report_until(lambda: not worker.snapshots and not worker.running)
    assert (await api.ids(), worker.machines) == ([], {})


async def test_a_deleted_sandbox_frees_its_alias_at_once_and_its_capacity_when_gone(api, worker):
    await api.create(alias="dev")
    worker.hold("DeleteSandbox")
    deleting = await api.DeleteSandbox(sandbox_id="dev")
    await api.create(alias="dev")
    assert (await api.ListWorkers()).workers[0].allocated.sandboxes == 2
    worker.refusals["DeleteSandbox"] = [ServiceError(Reason.INTERNAL, "the cgroup is busy")]
    worker.let_go("DeleteSandbox")
    await api.result(deleting)
    assert (await api.ListWorkers()).workers[0].allocated.sandboxes == 1


@pytest.mark.parametrize("takes_generation", [True, False])
async def test_a_failed_wake_keeps_the_snapshot_for_a_retry(world, api, worker, takes_generation):
    box = await bring_to(world, "suspended")
    (snapshot,) = worker.snapshots
    if takes_generation:
        worker.start_failures = [(CORRUPT, False)]
    else:
        worker.refusals["StartSandbox"] = [CORRUPT]
    error = await refusal(api.do("wake", box))
    assert (error.reason, error.message.split(";")[0]) == (CORRUPT.reason, CORRUPT.message)
    worker.machines[box].seen.version += 1
    await world.report()
    sandbox = await api.GetSandbox(sandbox_id=box)
    assert sandbox.state == sandbox.desired_state == pb.STATE_SUSPENDED
    assert (await api.ListWorkers()).workers[0].allocated.sandboxes == 0

    assert (await api.do("wake", box)).ready
    assert worker.machines[box].start.snapshot_id == snapshot


async def test_restart_is_the_way_back_from_a_snapshot_that_cannot_be_restored(world, api, worker):
    box = await bring_to(world, "suspended")
    worker.start_failures = [(CORRUPT, False)]
    worker.lost_answers["StartSandbox"] = 1
    assert (await refusal(api.do("wake", box))).reason is Reason.SNAPSHOT_CORRUPT
    assert (await api.do("restart", box)).ready
    assert {worker.machines[box].start.restart.snapshot_id} == worker.snapshots


async def test_a_wake_that_fails_after_the_guest_ran_never_goes_back_in_time(world, api, worker):
    box = await bring_to(world, "suspended")
    worker.start_failures = [(ServiceError(Reason.GUEST_FAILED, "the agent is silent"), True)]
    await refusal(api.do("wake", box))
    await world.report()
    sandbox = await api.GetSandbox(sandbox_id=box)
    assert (sandbox.state, sandbox.failure.message) == (pb.STATE_FAILED, "the agent is silent")
    assert len(worker.snapshots) == 1
    assert not (await api.do("restart", box)).HasField("failure")


async def test_a_refused_restart_leaves_the_old_vm_in_use(api, worker):
    box = await api.create()
    worker.refusals["StartSandbox"] = [ServiceError(Reason.DISK_FULL, "no space")]
    assert (await refusal(api.do("restart", box))).reason is Reason.DISK_FULL
    assert (await api.GetSandbox(sandbox_id=box)).ready
    assert (await api.do("pause", box)).state == pb.STATE_PAUSED


async def test_a_failed_suspend_leaves_the_sandbox_running(api, worker):
    box = await api.create()
    worker.refusals["SuspendSandbox"] = [ServiceError(Reason.DISK_FULL, "no space")]
    assert (await refusal(api.do("suspend", box))).reason is Reason.DISK_FULL
    sandbox = await api.GetSandbox(sandbox_id=box)
    assert sandbox.state == sandbox.desired_state == pb.STATE_RUNNING


async def test_a_create_that_failed_can_be_started_again_from_its_template(api, worker):
    worker.start_failures = [(ServiceError(Reason.INTERNAL, "no tap device"), False)]
    assert (await refusal(api.create(alias="dev"))).message == "no tap device"
    assert await api.state("dev") == "failed"
    sandbox = await api.do("restart", "dev")
    assert worker.machines[sandbox.id].start.WhichOneof("source") is None


async def test_an_order_whose_answer_is_lost_is_repeated_and_done_once(api, worker):
    worker.lost_answers.update(StartSandbox=2, SuspendSandbox=2)
    box = await api.create()
    await api.do("suspend", box)
    assert (worker.boots, len(worker.snapshots)) == ([(box, 1)], 1)


async def test_a_suspend_that_outlasts_its_deadline_still_loses_nothing(world, api, worker):
    box = await api.create()
    worker.hold("SuspendSandbox")
    suspend = await api.SuspendSandbox(sandbox_id=box)
    await world.jump(world.settings.operation_timeout_seconds + 1)
    assert (await refusal(api.result(suspend))).reason is Reason.DEADLINE_EXCEEDED
    wake = await api.WakeSandbox(sandbox_id=box)
    assert not wake.done
    worker.let_go("SuspendSandbox")
    assert (await api.result(wake)).ready
    assert {worker.machines[box].start.snapshot_id} == worker.snapshots


async def test_a_sandbox_has_a_bounded_line_that_never_blocks_delete(api, worker):
    box = await api.create()
    worker.hold("PauseSandbox")
    for _ in range(limits.MAX_OPEN_OPERATIONS):
        await api.PauseSandbox(sandbox_id=box)
    assert (await refusal(api.PauseSandbox(sandbox_id=box))).reason is Reason.RATE_LIMITED
    await api.do("delete", box)


async def test_purge_deletes_only_sandboxes_with_every_label(world, api, worker):
    doomed = [await api.create(labels={"job": "42", "n": str(n)}) for n in range(3)]
    await api.do("suspend", doomed[0])
    kept = await api.create(labels={"job": "43"})
    foreign = await world.caller("prj_b").create(labels={"job": "42"})
    purged = await api.result(api.PurgeSandboxes(labels={"job": "42"}))
    assert list(purged.sandbox_ids) == doomed
    assert set(worker.machines) == {kept, foreign}
    assert not (await api.result(api.PurgeSandboxes(labels={"job": "42"}))).sandbox_ids


async def test_park_suspends_everything_and_unpark_restores_each_state(world, api, worker):
    states = ["running", "paused", "suspended", "failed"]
    boxes = [await bring_to(world, state) for state in states]
    kept_asleep = await api.create()
    parked = await api.Park()
    assert (parked.suspended, list(parked.failures), worker.vms()) == (3, [], set())
    await api.do("suspend", kept_asleep)
    for call in (api.CreateSandbox(), api.WakeSandbox(sandbox_id=boxes[0]), api.run(boxes[0])):
        assert (await refusal(call)).reason is Reason.UNAVAILABLE

    await world.restart(down_for=limits.DAY / 2)
    assert [(await api.Unpark()).waking for _ in range(2)] == [2, 2]
    await world.report()
    for box, state in zip([*boxes, kept_asleep], [*states, "suspended"], strict=True):
        await api.reaches(box, state)
    assert worker.calls["StartSandbox"] == 5 + 2
    assert (await api.Unpark()).waking == 0


async def test_park_waits_for_a_start_and_names_what_it_could_not_suspend(world, api, worker):
    stuck = await api.create()
    worker.refusals["SuspendSandbox"] = [ServiceError(Reason.DISK_FULL, "no space")]
    starting = await bring_to(world, "pending")
    parking = asyncio.create_task(api.Park())
    await until(lambda: worker.calls["SuspendSandbox"])
    worker.let_go("StartSandbox")
    parked = await parking
    assert (parked.suspended, list(parked.failures)) == (1, [f"{stuck}: no space"])
    assert (await api.Unpark()).waking == 1
    await api.reaches(starting, "running")
