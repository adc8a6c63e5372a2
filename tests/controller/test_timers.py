"""Idleness, expiry, events and forgetting."""

import pytest

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from sandmesh_controller.resources.views import time_of
from tests.controller.world import metadata, refusal, until


async def take_events(stream, count):
    events = []
    while len(events) < count:
        if (item := await stream.read()).HasField("event"):
            events.append(item.event)
    stream.cancel()
    return events


def story(events):
    return [(pb.State.Name(e.state).removeprefix("STATE_").lower(), e.cause) for e in events]


async def is_left_alone(api, box):
    return len((await api.ListOperations(sandbox_id=box)).operations) == 1


@pytest.mark.parametrize(
    ("action", "state"), [("UNSPECIFIED", "suspended"), ("PAUSE", "paused"), ("DELETE", "deleted")]
)
async def test_an_idle_sandbox_gets_its_action_also_across_a_restart(world, api, action, state):
    box = await api.create(lifecycle={"idle_action": f"IDLE_ACTION_{action}"})
    never = await api.create(lifecycle={"idle_action": "IDLE_ACTION_NONE"})
    await world.restart(down_for=limits.DEFAULT_IDLE_SECONDS - 60)
    await world.report()
    assert await is_left_alone(api, box)
    await world.jump(61)
    events = await take_events(api.WatchEvents(after_sequence=0, sandbox_id=box), 3)
    assert story(events)[-1] == (state, "idle")
    assert await is_left_alone(api, never)


async def test_a_busy_or_used_sandbox_is_not_idle(world, api, worker):
    busy, used = [await api.create(lifecycle={"idle_timeout": {"seconds": 100}}) for _ in range(2)]
    early = worker.make_report()
    for _ in range(4):
        worker.use(busy)
        await api.run(used)
        await world.jump(60)
        await api.Report(early)
    assert await is_left_alone(api, busy)
    assert await is_left_alone(api, used)
    await world.jump(41)
    await api.reaches(busy, "suspended")


@pytest.mark.parametrize(
    ("action", "state"), [("PAUSE", "paused"), ("SUSPEND", "suspended"), ("DELETE", "deleted")]
)
async def test_a_command_that_no_report_has_shown_stops_an_idle_action(
    world, api, worker, action, state
):
    order = f"{action.title()}Sandbox"
    lifecycle = {"idle_timeout": {"seconds": 100}, "idle_action": f"IDLE_ACTION_{action}"}
    box = await api.create(lifecycle=lifecycle)
    worker.hold(order)
    await world.jump(101)
    await until(lambda: worker.calls[order])
    worker.use(box)
    worker.let_go(order)
    # This waits for the refused order.
    await api.RouteSandbox(project_id="prj_a", sandbox_id=box, wake=True)
    assert (worker.boots, worker.calls["ResumeSandbox"]) == ([(box, 1)], 0)
    await world.jump(101)
    events = await take_events(api.WatchEvents(after_sequence=0, sandbox_id=box), 3)
    assert story(events)[-1] == (state, "idle")


async def test_an_idle_delete_that_is_called_off_before_it_arrives_deletes_nothing(
    world, api, worker
):
    lifecycle = {"idle_timeout": {"seconds": 100}, "idle_action": "IDLE_ACTION_DELETE"}
    box = await api.create(lifecycle=lifecycle)
    worker.refusals["DeleteSandbox"] = [ServiceError(Reason.UNAVAILABLE, "restarting")] * 1000
    await world.jump(101)
    await until(lambda: worker.calls["DeleteSandbox"])
    spared = {"lifecycle": {"idle_action": "IDLE_ACTION_NONE"}}
    await api.UpdateSandbox(sandbox_id=box, sandbox=spared)
    sent = worker.calls["DeleteSandbox"]
    await until(lambda: worker.calls["DeleteSandbox"] > sent)
    worker.refusals["DeleteSandbox"].clear()
    assert (await api.do("wake", box)).ready


async def test_a_sandbox_is_not_called_idle_on_old_knowledge(world, api, worker):
    box = await api.create()
    await world.restart(down_for=limits.HOUR)
    await world.controller.timers.tick()
    worker.use(box)
    await world.report()
    assert await is_left_alone(api, box)


async def test_a_wake_starts_the_idle_time_again_and_keeps_the_expiry(world, api):
    box = await api.create(lifecycle={"idle_timeout": {"seconds": 100}, "ttl": {"seconds": 1000}})
    expiry = (await api.GetSandbox(sandbox_id=box)).lifecycle.expire_time
    await world.jump(101)
    await api.reaches(box, "suspended")
    await world.jump(500)
    assert (await api.do("wake", box)).lifecycle.expire_time == expiry
    await world.jump(60)
    assert not (await api.ListOperations(open_only=True)).operations
    assert await api.state(box) == "running"


async def test_a_failed_idle_action_is_tried_again_only_later(world, api, worker):
    box = await api.create()
    worker.refusals["SuspendSandbox"] = [ServiceError(Reason.DISK_FULL, "no space")]
    await world.jump(limits.DEFAULT_IDLE_SECONDS + 1)
    await refusal(api.result((await api.ListOperations()).operations[-1]))
    await world.report()
    assert len((await api.ListOperations()).operations) == 2
    await world.jump(limits.IDLE_RETRY_SECONDS)
    await api.reaches(box, "suspended")


async def test_expiry_deletes_in_any_state_and_only_an_update_moves_it(world, api, worker):
    running, suspended, extended, spared = [
        await api.create(lifecycle={"ttl": {"seconds": 100}}) for _ in range(4)
    ]
    await api.do("suspend", suspended)
    await api.UpdateSandbox(sandbox_id=running, sandbox={"lifecycle": {"wake_on_use": False}})
    later = await api.UpdateSandbox(
        sandbox_id=extended, sandbox={"lifecycle": {"ttl": {"seconds": 500}}}
    )
    assert time_of(later.lifecycle.expire_time) - time_of(later.update_time) == pytest.approx(500)
    await api.UpdateSandbox(sandbox_id=spared, update_mask={"paths": ["lifecycle.expire_time"]})
    await world.restart(down_for=50)
    await world.jump(1)
    assert len(await api.ids()) == 4
    await world.jump(50)
    assert await api.ids() == [extended, spared]
    await world.jump(500)
    await until(lambda: set(worker.machines) == {spared})


async def test_events_are_pushed_in_order_with_their_causes(world, api, worker):
    await api.create()
    stream = api.WatchEvents(label=["job=1"])
    assert (await stream.read()).HasField("heartbeat")
    await api.create(labels={"job": "2"})
    await world.caller("prj_b").create(labels={"job": "1"})
    box = await api.create(labels={"job": "1"}, lifecycle={"ttl": {"seconds": 500}})
    await api.do("pause", box)
    await api.run(box)
    await api.Park()
    await api.Unpark()
    await api.reaches(box, "running")
    worker.crash_guest(box)
    await world.report()
    await world.jump(501)
    events = await take_events(stream, 8)
    assert story(events) == [
        ("pending", "requested"),
        ("running", "requested"),
        ("paused", "requested"),
        ("running", "used"),
        ("suspended", "shutdown"),
        ("running", "startup"),
        ("failed", "the guest's kernel panicked"),
        ("deleted", "expired"),
    ]
    assert [event.previous_state for event in events] == [0, *(e.state for e in events[:-1])]
    replay = api.WatchEvents(after_sequence=events[4].sequence, sandbox_id=box)
    assert await take_events(replay, 3) == events[5:]


async def test_operations_request_ids_and_events_are_kept_for_a_day(world, api):
    request = {"sandbox": {"lifecycle": {"idle_action": "IDLE_ACTION_NONE"}}, "request_id": "r"}
    first = await api.CreateSandbox(**request)
    await api.result(first)
    await world.jump(limits.DAY - limits.HOUR)
    assert (await api.CreateSandbox(**request)).name == first.name
    await world.jump(2 * limits.HOUR)

    async def forgotten():
        return not (await api.ListOperations()).operations

    await until(forgotten)
    second = await api.CreateSandbox(**request)
    (event,) = await take_events(api.WatchEvents(after_sequence=0), 1)
    assert event.sandbox_id == metadata(second).sandbox_id != metadata(first).sandbox_id
    stream = api.WatchEvents(after_sequence=1)
    await stream.code()
    assert "events are kept for 24 hours" in await stream.details()


async def test_each_run_ends_in_a_suspend_however_busy_the_sandbox_is(world, api, worker):
    box = await api.create(lifecycle={"run_timeout": {"seconds": 100}})
    for _ in range(2):
        await api.run(box)
        await world.jump(90)
        worker.use(box)
        assert (await api.GetSandbox(sandbox_id=box)).state == pb.STATE_RUNNING
        await world.jump(11)
        await api.reaches(box, "suspended")
        assert not (await api.GetSandbox(sandbox_id=box)).lifecycle.HasField("run_end_time")
    events = await take_events(api.WatchEvents(after_sequence=0, sandbox_id=box), 3)
    assert story(events)[-1] == ("suspended", "run_timeout")


async def test_a_run_timeout_that_deletes_spares_a_suspended_sandbox(world, api):
    lifecycle = {"run_timeout": {"seconds": 100}, "delete_on_run_timeout": True}
    left, suspended, extended = [await api.create(lifecycle=lifecycle) for _ in range(3)]
    await api.SuspendSandbox(sandbox_id=suspended)
    await api.reaches(suspended, "suspended")
    await world.jump(60)
    await api.UpdateSandbox(sandbox_id=left, sandbox=await api.GetSandbox(sandbox_id=left))
    await api.UpdateSandbox(sandbox_id=extended, sandbox={"lifecycle": lifecycle})
    await world.jump(41)
    first = await api.ListSandboxes(newest_first=True, page_size=1)
    rest = await api.ListSandboxes(newest_first=True, page_token=first.next_page_token)
    assert [box.id for box in (*first.sandboxes, *rest.sandboxes)] == [extended, suspended]


async def test_a_snapshot_with_a_ttl_is_deleted_and_one_without_is_kept(world, api):
    box = await api.create()
    for alias, ttl in (("kept", None), ("brief", {"seconds": 60}), ("long", {"seconds": 86400})):
        snapshot = {"sandbox_id": box, "alias": alias, "ttl": ttl}
        await api.result(api.CreateSnapshot(snapshot=snapshot))
    brief = await api.GetSnapshot(snapshot_id="brief")
    assert time_of(brief.expire_time) - time_of(brief.create_time) == pytest.approx(60)
    await world.jump(60 + limits.PRUNE_INTERVAL_SECONDS)
    assert {each.alias for each in (await api.ListSnapshots()).snapshots} == {"kept", "long"}
    with pytest.raises(ServiceError, match="ttl"):
        await api.CreateSnapshot(snapshot={"sandbox_id": box, "ttl": {"seconds": -1}})


async def test_a_run_that_use_began_can_have_a_timeout_of_its_own(world, api):
    lifecycle = {"run_timeout": {"seconds": 10}, "wake_on_use_run_timeout": {"seconds": 5000}}
    box = await api.create(lifecycle=lifecycle)
    for wake, seconds in ((lambda: api.run(box), 5000), (lambda: api.do("wake", box), 10)):
        await api.do("suspend", box)
        await wake()
        woken = await api.GetSandbox(sandbox_id=box)
        length = time_of(woken.lifecycle.run_end_time) - time_of(woken.update_time)
        assert length == pytest.approx(seconds)
