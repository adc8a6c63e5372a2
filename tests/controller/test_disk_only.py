"""Suspends and snapshots that drop the memory."""

from sandmesh_common.errors import Reason
from tests.controller.world import refusal


async def snapshot(api, sandbox_id, **fields):
    return await api.result(api.CreateSnapshot(snapshot={"sandbox_id": sandbox_id, **fields}))


async def test_only_a_wake_starts_it_again_and_that_boots_its_disk(api, worker):
    box = await api.create()
    await api.do("suspend", box, disk_only=True)
    assert "wake it first to boot its disk" in (await refusal(api.run(box))).message
    (child,) = (await api.do("fork", box)).results
    assert worker.machines[child.sandbox.id].start.cold
    assert (await api.do("wake", box)).ready
    assert worker.machines[box].start.WhichOneof("source") == "restart"

    await api.do("suspend", box)
    await api.run(box)
    assert worker.machines[box].start.WhichOneof("source") == "snapshot_id"


async def test_a_start_from_such_a_snapshot_is_cold_and_a_rollback_is_refused(api, worker):
    box = await api.create()
    saved = await snapshot(api, box, disk_only=True)
    assert (saved.disk_only, (await snapshot(api, box)).disk_only) == (True, False)
    copy = await api.create(snapshot=saved.id, resources={"memory_mib": 1024})
    assert worker.machines[copy].start.cold
    error = await refusal(api.do("rollback", box, snapshot_id=saved.id))
    assert "has no memory" in error.message


async def test_memory_is_never_kept_in_silence(world, api, worker):
    box, suspended = await api.create(), await api.create()
    await api.do("suspend", suspended)
    worker.protocol = 4
    await world.report()
    for each, reason in ((box, Reason.NO_SUITABLE_WORKER), (suspended, Reason.WRONG_STATE)):
        assert (await refusal(api.do("suspend", each, disk_only=True))).reason is reason
        assert (await refusal(snapshot(api, each, disk_only=True))).reason is reason
    assert await api.state(box) == "running"


async def test_a_run_timeout_can_drop_the_memory_of_a_sandbox_and_its_forks(world, api, worker):
    lifecycle = {"run_timeout": {"seconds": 100}, "disk_only_on_run_timeout": True}
    parent = await api.create(lifecycle=lifecycle)
    (child,) = (await api.do("fork", parent)).results
    await world.jump(101)
    for box in (parent, child.sandbox.id):
        await api.reaches(box, "suspended")
        await api.do("wake", box)
        assert worker.machines[box].start.HasField("restart")
