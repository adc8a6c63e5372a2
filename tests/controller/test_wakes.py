"""What `down` is told will wake, and what `up` is told did."""

import asyncio

import pytest

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.controller_pb2 import ParkResponse
from sandmesh_controller import limits
from sandmesh_local.commands import wakes
from sandmesh_local.stack.state import DriverChoice
from tests.controller.fleets import NEW, OLD_VMM, RELEASED, run_on
from tests.controller.world import until


async def unpark(api, seconds=30):
    begun = await api.Unpark()
    return await api.WaitForWakes(operation_ids=begun.operation_ids, timeout={"seconds": seconds})


def counts(told):
    return told.running, told.paused, len(told.failures)


async def test_down_and_up_name_what_cannot_wake_each_time_until_it_does(world, api):
    await run_on(world, RELEASED)
    stranded = await api.create(alias="old")
    await api.do("pause", stranded)
    await run_on(world, NEW)
    _, paused, suspended = [await api.create() for _ in range(3)]
    await api.do("pause", paused)
    await api.do("suspend", suspended)

    for _ in range(2):
        forecast = (await api.Park()).forecast
        woken = await unpark(api)
        assert (counts(forecast), counts(woken.ended), woken.waking) == ((1, 1, 1), (1, 1, 1), 0)
        for (line,) in (forecast.failures, woken.ended.failures):
            assert line.startswith(f"{stranded} (old) ")
            assert OLD_VMM in line
            assert "restart" in line
    await run_on(world, NEW, kept_vmms=[OLD_VMM])
    assert counts((await unpark(api)).ended) == (0, 1, 0)
    assert await api.state(stranded) == "paused"


async def test_down_does_not_promise_a_wake_to_what_its_owner_was_suspending(api, worker):
    box = await api.create()
    worker.hold("SuspendSandbox")
    await api.SuspendSandbox(sandbox_id=box)
    parking = asyncio.create_task(api.Park())

    async def queued():
        return len((await api.ListOperations(open_only=True)).operations) == 2

    await until(queued)
    worker.let_go("SuspendSandbox")
    assert counts((await parking).forecast) == (0, 0, 0)
    assert (await api.Unpark()).waking == 0


async def test_what_has_no_capacity_is_still_waking_and_gets_a_whole_wait_at_the_next_up(
    world, api, worker
):
    first, second = await api.create(), await api.create()
    worker.capacity.sandboxes = 1
    await world.report()
    forecast = (await api.Park()).forecast
    assert (counts(forecast), f"{second} may not wake" in forecast.failures[0]) == ((1, 0, 1), True)
    begun = await api.Unpark()
    await api.reaches(first, "running")
    woken = await api.WaitForWakes(operation_ids=begun.operation_ids, timeout={"nanos": 1000})
    assert (counts(woken.ended), woken.waking) == ((1, 0, 0), 1)

    await api.Park()
    worker.capacity.sandboxes = 2
    await world.restart(down_for=limits.DAY / 2)
    again = await api.Unpark()
    assert (again.waking, set(again.operation_ids) & set(begun.operation_ids)) == (2, set())
    await world.report()
    await api.reaches(second, "running")


async def test_up_tells_each_way_in_which_a_worker_can_fail_a_wake(api, worker):
    boxes = [await api.create() for _ in range(4)]
    for box in boxes:
        await api.do("pause", box)
    await api.Park()
    no_boot = ServiceError(Reason.START_FAILED, "it did not answer")
    worker.start_failures += [(no_boot, False), (no_boot, True)]
    worker.refusals["PauseSandbox"] = [ServiceError(Reason.INTERNAL, "it is stuck")]
    woken = (await unpark(api)).ended
    assert counts(woken) == (0, 1, 3)
    told = {await api.state(line.split()[0]): line for line in woken.failures}
    assert "did not wake: it did not answer; wake it again, or restart" in told["suspended"]
    assert "has failed: it did not answer; restart it" in told["failed"]
    assert "was not paused again: it is stuck" in told["running"]


async def test_the_commands_count_and_name_what_the_controller_tells_them(
    world, api, worker, capsys
):
    async def up(seconds):
        begun = await asyncio.to_thread(wakes.unpark, world.settings)
        return await asyncio.to_thread(wakes.wait_for_wakes, world.settings, begun, seconds)

    assert (wakes.describe_forecast(await api.Park(), None), await up(30)) == ([], [])
    await run_on(world, RELEASED)
    stranded = await api.create()
    await run_on(world, NEW)
    await api.create()
    await api.do("pause", await api.create())
    assert wakes.describe_forecast(await api.Park(), None) == [
        "2 sandboxes will wake at the next `sandmesh up` (1 paused, as before).",
        "1 sandbox may stay suspended; see above.",
    ]
    assert f"{stranded} cannot wake: " in capsys.readouterr().err

    worker.hold("StartSandbox")
    lost = "1 sandbox did not come back; see above."
    assert await up(0) == [lost, "Still waking: 2 sandboxes; see `sandmesh ls`."]
    assert f"{stranded} did not wake: " in capsys.readouterr().err
    begun = await api.Unpark()
    worker.let_go("StartSandbox")
    told = await asyncio.to_thread(wakes.wait_for_wakes, world.settings, begun, 30)
    assert told == ["2 sandboxes woke (1 paused, as before).", lost]


async def test_a_lowered_quota_does_not_keep_what_down_suspended_from_waking(api):
    for _ in range(2):
        await api.create()
    await api.UpdateQuota(project_id="a", quota={"limits": {"active_sandboxes": 1}})
    assert counts((await api.Park()).forecast) == counts((await unpark(api)).ended) == (2, 0, 0)


@pytest.mark.parametrize("absence", ["", "/dev/kvm is missing"])
def test_down_names_the_setting_that_emulated_sandboxes_need_on_a_kvm_host(monkeypatch, absence):
    monkeypatch.setattr(wakes, "kvm_absence", lambda: absence)
    driver = DriverChoice(name="qemu", version="7.2", isolation="EMULATED", reason="")
    (told,) = wakes.describe_forecast(ParkResponse(forecast={"running": 1}), driver)
    assert ("SANDMESH_DRIVER=qemu" in told) == (not absence)


def test_down_promises_nothing_for_a_controller_that_gives_no_forecast():
    told = wakes.describe_forecast(ParkResponse(suspended=2), None)
    assert told == ["Suspended 2 sandboxes; `sandmesh up` will say which wake."]
