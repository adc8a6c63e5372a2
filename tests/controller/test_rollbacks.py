"""Rollbacks: what is refused, what the rows become, and every race."""

import asyncio

import pytest

from sandmesh.v1 import templates_pb2
from sandmesh_common.errors import Reason, ServiceError
from tests.controller.fake_worker import BASE_DIGEST
from tests.controller.fleets import (
    NEW,
    OTHER_PROCESSOR,
    create_on,
    run_on,
    share_a_store,
    silence,
    snapshot_of,
)
from tests.controller.test_authority import SECRET
from tests.controller.test_lifecycle import put_in
from tests.controller.test_timers import story, take_events
from tests.controller.world import refusal, until

BROKEN = ServiceError(Reason.SNAPSHOT_CORRUPT, "its memory is damaged")
OTHER_DIGEST = "sha256:" + "b" * 64
STATES = ("running", "paused", "suspended", "failed")


async def of_another_template(world):
    world.worker.templates.append(templates_pb2.Template(name="other", digest=OTHER_DIGEST))
    await world.report()
    return await snapshot_of(world.api, await world.api.create(template="other"))


async def under_way(world, box, snapshot):
    world.worker.hold("RollbackSandbox")
    operation = await world.api.RollbackSandbox(sandbox_id=box, snapshot_id=snapshot.id)
    await until(lambda: world.worker.calls["RollbackSandbox"])
    return operation


async def test_it_ends_running_from_every_state_or_else_changes_nothing(world, api, worker):
    box = await api.create(alias="dev", labels={"a": "1"}, env={"A": "1"})
    snapshot = await snapshot_of(api, box)
    (stored,) = worker.snapshots
    for state in STATES:
        before = await api.GetSandbox(sandbox_id=await put_in(world, box, state))
        kept, used = set(worker.snapshots), (await api.GetQuota()).used
        worker.rollback_failures.append(BROKEN)
        # Also if the answer is lost, and the order is repeated.
        worker.lost_answers["RollbackSandbox"] = 1
        error = await refusal(api.do("rollback", box, snapshot_id=snapshot.id))
        assert (error.reason, BROKEN.message in error.message) == (BROKEN.reason, True)
        await world.report()
        after = await api.GetSandbox(sandbox_id=box)
        after.last_active_time.CopyFrom(before.last_active_time)
        assert (after, worker.snapshots, (await api.GetQuota()).used) == (before, kept, used)

        done = await api.do("rollback", "dev", snapshot_id=snapshot.id)
        assert (done.ready, done.etag, done.env) == (True, before.etag, {"A": "1"})
        assert worker.machines[box].start.snapshot_id == stored
        await world.report_until(lambda: worker.snapshots == {stored})
    events = await take_events(api.WatchEvents(after_sequence=0, sandbox_id=box), 9)
    assert story(events)[2::2] == [("running", "rollback")] * 4


async def test_a_running_sandbox_needs_no_more_room_and_a_suspended_one_waits_for_it(
    world, api, worker
):
    worker.capacity.sandboxes = 1
    await world.report()
    await api.UpdateQuota(project_id="a", quota={"limits": {"active_sandboxes": 1}})
    snapshot = await snapshot_of(api, box := await api.create())
    await api.do("rollback", box, snapshot_id=snapshot.id)
    await api.do("suspend", box)
    other = await api.create()
    again = {"sandbox_id": box, "snapshot_id": snapshot.id}
    assert (await refusal(api.RollbackSandbox(**again))).reason is Reason.QUOTA_EXCEEDED
    await api.UpdateQuota(project_id="a", quota={"limits": {"active_sandboxes": 2}})
    assert (await refusal(api.RollbackSandbox(**again))).reason is Reason.NO_CAPACITY
    waiting = await api.RollbackSandbox(**again, capacity_timeout={"seconds": 60})
    await api.do("delete", other)
    assert (await api.result(waiting)).ready


async def test_a_snapshot_that_does_not_suit_is_refused_with_the_way_out(world, api, worker):
    await run_on(world, NEW)
    box = await api.create(labels={"team": "a"})
    own = await snapshot_of(api, box)

    async def refused(snapshot_id, caller=api):
        error = await refusal(caller.RollbackSandbox(sandbox_id=box, snapshot_id=snapshot_id))
        return f"{error.reason.name}: {error.message}"

    async def saved(**sandbox):
        return (await snapshot_of(api, await api.create(**sandbox))).id

    assert "INVALID_FIELD" in await refused("")
    bigger = await saved(resources={"vcpus": 2})
    assert "vcpus=2, and the sandbox has vcpus=1; restart" in await refused(bigger)
    assert "offline=False; create a new" in await refused(await saved(offline=True))
    assert "NOT_FOUND" in await refused(await saved(), world.caller(labels={"team": "a"}))
    stranger = world.caller("prj_b")
    assert "NOT_FOUND" in await refused((await snapshot_of(stranger, await stranger.create())).id)
    elsewhere = await snapshot_of(api, await create_on(world, await world.add_worker()))
    assert "does not use; create a new" in await refused(elsewhere.id)
    await run_on(world, OTHER_PROCESSOR)
    assert "cold=True" in await refused(own.id)
    worker.protocol = 3
    await run_on(world, NEW)
    assert "too old to roll back; upgrade it" in await refused(own.id)
    await api.SetTemplateRestriction(enforced=True)
    assert "TEMPLATE_NOT_ALLOWED" in await refused(own.id)
    assert (worker.calls["RollbackSandbox"], (await api.GetSandbox(sandbox_id=box)).ready) == (
        0,
        True,
    )


async def test_without_exec_no_strange_program_is_given_a_sandboxs_env_or_secrets(world, api):
    await api.CreateSecret(secret=SECRET)
    writer = world.caller(scopes="read write")
    strange = await snapshot_of(api, await api.create())
    await writer.do("rollback", await api.create(), snapshot_id=strange.id)
    for hidden in ({"env": {"KEY": "1"}}, {"secrets": [{"secret": SECRET["name"]}]}):
        box = await api.create(**hidden)
        error = await refusal(writer.do("rollback", box, snapshot_id=strange.id))
        assert error.reason is Reason.MISSING_SCOPE
        await writer.do("rollback", box, snapshot_id=(await snapshot_of(api, box)).id)
        await api.do("rollback", box, snapshot_id=strange.id)


async def test_the_template_becomes_the_snapshots_also_for_what_is_queued_behind(
    world, api, worker
):
    box, snapshot = await api.create(), await of_another_template(world)
    rollback = await under_way(world, box, snapshot)
    fork = await api.ForkSandbox(sandbox_id=box)
    later = await api.CreateSnapshot(snapshot={"sandbox_id": box})
    assert (await api.GetSandbox(sandbox_id=box)).template_digest == BASE_DIGEST
    worker.let_go("RollbackSandbox")
    child = (await api.result(fork)).results[0].sandbox
    made = (await api.result(rollback), child, await api.result(later))
    assert {each.template_digest for each in made} == {OTHER_DIGEST}
    await api.do("restart", box)
    assert worker.machines[box].start.template_digest == OTHER_DIGEST


async def test_a_deleted_snapshot_serves_the_rollback_under_way_and_no_queued_one(
    world, api, worker
):
    snapshot = await snapshot_of(api, box := await api.create())
    first = await under_way(world, box, snapshot)
    queued = await api.RollbackSandbox(sandbox_id=box, snapshot_id=snapshot.id)
    await api.DeleteSnapshot(snapshot_id=snapshot.id)
    await world.restart()
    # Garbage that is collected by the same reports.
    await api.DeleteSnapshot(snapshot_id=(await snapshot_of(api, await api.create())).id)
    await world.report_until(lambda: len(worker.snapshots) == 1)
    worker.let_go("RollbackSandbox")
    assert (await api.result(first)).ready
    assert (await refusal(api.result(queued))).reason is Reason.NOT_FOUND


async def test_a_change_of_policy_overtakes_it_and_a_delete_aborts_it(world, api, worker):
    box = await api.create(network_policy={"allow": ["old.example.com"]})
    snapshot = await snapshot_of(api, box)
    rollback = await under_way(world, box, snapshot)
    change = await api.SetNetworkPolicy(sandbox_id=box, network_policy={})
    worker.let_go("RollbackSandbox")
    await api.result(rollback), await api.result(change)
    assert not worker.machines[box].egress.policy.allow

    worker.calls.clear()
    rollback = await under_way(world, box, snapshot)
    await api.do("delete", box)
    assert (await refusal(api.result(rollback))).reason is Reason.OPERATION_ABORTED
    worker.let_go("RollbackSandbox")


async def test_a_command_behind_a_rollback_that_fails_still_wakes_its_sandbox(world, api, worker):
    snapshot = await snapshot_of(api, box := await api.create())
    await api.do("suspend", box)
    worker.rollback_failures.append(BROKEN)
    await under_way(world, box, snapshot)
    command = asyncio.create_task(api.run(box))
    await api.GetSandbox(sandbox_id=box)
    worker.let_go("RollbackSandbox")
    assert (await command).process.id


@pytest.mark.parametrize("happened", [True, False])
async def test_a_restart_after_a_lost_worker_boots_the_template_of_the_disk_that_is_there(
    world, api, worker, happened
):
    box, snapshot = await api.create(), await of_another_template(world)
    worker.rollback_failures = [] if happened else [BROKEN]
    worker.lost_answers["RollbackSandbox"] = 1000
    rollback = await api.RollbackSandbox(sandbox_id=box, snapshot_id=snapshot.id)
    await until(lambda: worker.machines[box].seen.rollback.generation)
    await world.lose(worker)
    assert (await refusal(api.result(rollback))).reason is Reason.WORKER_LOST
    restart = await api.RestartSandbox(sandbox_id=box, capacity_timeout={"seconds": 60})
    worker.cut_off = False
    await world.report_until(lambda: api.is_done(restart))
    digests = (
        (await api.result(restart)).template_digest,
        worker.machines[box].start.template_digest,
    )
    assert set(digests) == {OTHER_DIGEST if happened else BASE_DIGEST}


async def test_with_a_shared_store_only_a_sandbox_without_a_disk_moves(world, api):
    first, second = await share_a_store(world, 2)
    running, suspended = await create_on(world, first), await create_on(world, first)
    target = {"snapshot_id": (await snapshot_of(api, await create_on(world, second))).id}
    await api.do("suspend", suspended)
    await api.CordonWorker(worker_id=first.id)
    assert (await api.do("rollback", running, **target)).worker_id == first.id
    assert (await api.do("rollback", suspended, **target)).worker_id == second.id
    # Its own snapshot's too, for its logs.
    assert len(second.machines[suspended].start.snapshot_keys) == 2

    never_saved = await create_on(world, first)
    await silence(world, first)
    await api.DeleteWorker(worker_id=first.id)
    assert (await api.do("rollback", never_saved, **target)).worker_id == second.id
