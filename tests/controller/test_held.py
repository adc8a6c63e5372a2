"""Sandboxes that a worker has paused for lack of disk, as the API shows them."""

import pytest

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh_common.errors import Reason
from tests.controller.test_timers import story, take_events
from tests.controller.world import refusal

USE = "sandboxes 900 MiB"


@pytest.fixture
async def held(world, api):
    box = await api.create()
    world.worker.disk_use = USE
    world.worker.machines[box].change(pb.STATE_PAUSED, held=True)
    await world.report()
    await api.reaches(box, "paused")
    return box


async def test_a_hold_has_its_cause_and_a_wake_fails_or_waits_for_its_end(world, api, held):
    shown = await api.GetSandbox(sandbox_id=held)
    assert (shown.pause_cause, shown.desired_state) == ("disk_full", pb.STATE_RUNNING)
    for verb in ("wake", "restart"):
        error = await refusal(api.do(verb, held))
        assert (error.reason, USE in error.message) == (Reason.DISK_FULL, True)
    waiting = await api.WakeSandbox(sandbox_id=held, capacity_timeout={"seconds": 60})
    assert not await api.is_done(waiting)

    world.worker.machines[held].change(pb.STATE_RUNNING)
    await world.report()
    assert (await api.result(waiting)).pause_cause == ""
    assert not world.worker.calls["ResumeSandbox"]
    events = await take_events(api.WatchEvents(after_sequence=0, sandbox_id=held), 4)
    assert story(events)[2:] == [("paused", "disk_full"), ("running", "disk_freed")]


async def test_a_pause_of_a_held_sandbox_reaches_its_worker(world, api, held):
    paused = await api.do("pause", held)
    assert (paused.pause_cause, world.worker.calls["PauseSandbox"]) == ("", 1)


async def test_a_held_sandbox_comes_back_running_after_down_and_up(api, held):
    forecast = (await api.Park()).forecast
    assert (forecast.running, forecast.paused) == (1, 0)


async def test_a_create_that_finds_no_disk_is_told_what_uses_it(world, api):
    world.worker.available_disk_mib, world.worker.disk_use = 0, USE
    await world.report()
    assert USE in (await refusal(api.create())).message
