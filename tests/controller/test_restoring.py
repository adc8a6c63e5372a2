"""Which workers may restore a snapshot's memory, and what is kept when none can."""

import pytest

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from tests.controller.fleets import (
    NEW,
    OLD,
    OLD_VMM,
    OTHER_PROCESSOR,
    RELEASED,
    create_on,
    run_on,
    share_a_store,
    snapshot_of,
)
from tests.controller.world import refusal


async def test_memory_is_restored_after_the_default_vmm_has_moved_on(world, api, worker):
    await run_on(world, OLD)
    suspended, running = await api.create(), await api.create()
    await api.do("suspend", suspended)
    await run_on(world, NEW)
    await api.do("suspend", running)
    for box in (suspended, running):
        await api.do("wake", box)
        assert worker.machines[box].seen.compatibility == OLD


async def test_a_snapshot_without_a_vmm_goes_only_to_a_worker_that_kept_it(world, api):
    first, second = await share_a_store(world, 2)
    await run_on(world, RELEASED, first)
    box = await create_on(world, first)
    await api.do("suspend", box)
    await run_on(world, NEW, first, second)
    assert f"saved by {OLD_VMM}" in (await refusal(api.do("wake", box))).message
    await run_on(world, NEW, second, kept_vmms=[OLD_VMM])
    assert (await api.do("wake", box)).worker_id == second.id


async def test_during_an_upgrade_a_wake_goes_to_a_worker_that_reads_every_format(world, api):
    first, _, upgraded = await share_a_store(world, 3)
    box = await create_on(world, first)
    await api.do("suspend", box)
    for worker in world.workers[:2]:
        worker.protocol = 1
    await world.report()
    assert (await api.do("wake", box)).worker_id == upgraded.id


async def test_forks_and_drains_go_by_the_vms_own_vmm_once_a_new_worker_names_it(world, api):
    first, second = await share_a_store(world, 2)
    first.protocol = 0
    await run_on(world, RELEASED, first)
    box = await create_on(world, first)
    # Its successor adopts the VM, whose observation keeps its version.
    first.protocol, first.machines[box].seen.compatibility = 1, RELEASED
    await run_on(world, NEW, second)
    await run_on(world, NEW, first, kept_vmms=[OLD_VMM])

    first.capacity.sandboxes = 1
    await world.report()
    assert (await refusal(api.do("fork", box))).reason is Reason.NO_CAPACITY
    error = await refusal(api.result(api.DrainWorker(worker_id=first.id)))
    assert (error.reason, box in error.message) == (Reason.SNAPSHOT_INCOMPATIBLE, True)
    assert first.calls["SuspendSandbox"] == first.calls["SnapshotSandbox"] == 0

    await run_on(world, NEW, second, kept_vmms=[OLD_VMM])
    await api.result(api.DrainWorker(worker_id=first.id))
    assert second.vms() == {box}


async def test_a_sandbox_that_could_not_wake_is_not_suspended(world, api, worker):
    await run_on(world, RELEASED)
    box = await api.create()
    await run_on(world, NEW)
    error = await refusal(api.do("suspend", box))
    assert (error.reason, "could not wake" in error.message) == (Reason.SNAPSHOT_INCOMPATIBLE, True)
    await api.do("restart", box)
    await api.do("suspend", box)
    assert (await api.do("wake", box)).ready


@pytest.mark.parametrize("refuser", ["placement", "worker"])
async def test_no_failure_to_restore_drops_a_snapshot_and_each_names_the_way_out(
    world, api, refuser
):
    (worker,) = await share_a_store(world, 1)
    await run_on(world, NEW)
    timers = {
        "idle_action": "IDLE_ACTION_DELETE",
        "idle_timeout": {"seconds": 100},
        "run_timeout": {"seconds": 100},
        "delete_on_run_timeout": True,
    }
    box = await api.create(lifecycle=timers)
    named = await snapshot_of(api, box)
    await api.Park()
    kept = set(worker.shared)
    if refuser == "placement":
        await run_on(world, OTHER_PROCESSOR)
    else:
        for message in ("no; restart it, or use cold=True", *["no"] * 4):
            worker.start_failures += [(ServiceError(Reason.SNAPSHOT_INCOMPATIBLE, message), False)]

    begun = await api.Unpark()
    woken = await api.WaitForWakes(operation_ids=begun.operation_ids, timeout={"seconds": 30})

    async def fork():
        raise ServiceError.from_status((await api.do("fork", box)).results[0].error)

    messages = list(woken.ended.failures)
    for call in (api.do("wake", box), api.run(box), fork()):
        messages.append((await refusal(call)).message)
    assert [("restart" in each, each.count("cold=True")) for each in messages] == [(True, 1)] * 4
    message = (await refusal(api.create(snapshot=named.id))).message
    assert ("restart" in message, "cold=True" in message) == (False, True)

    await api.result(api.DrainWorker(worker_id=worker.id))
    await api.UncordonWorker(worker_id=worker.id)
    await world.jump(2 * limits.DAY)
    # Once this has been collected, so would the others have been.
    garbage = await snapshot_of(api, spare := await api.create())
    await api.DeleteSnapshot(snapshot_id=garbage.id)
    await api.do("delete", spare)
    await world.report_until(lambda: set(worker.shared) <= kept)
    assert (set(worker.shared), len(kept)) == (kept, 2)
    await run_on(world, NEW)
    assert (await api.do("wake", box)).ready
    await api.create(snapshot=named.id)
