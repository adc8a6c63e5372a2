"""Restarts that change a sandbox's size: what is admitted, what is counted, and every failure."""

import pytest

from sandmesh_common.errors import Reason, ServiceError
from tests.controller.fleets import create_on, share_a_store, snapshot_of
from tests.controller.test_lifecycle import put_in
from tests.controller.world import metadata, refusal, until

OLD, NEW = (1, 512, 4096), (2, 2048, 8192)
BIGGER = {"vcpus": 2, "memory_mib": 2048, "disk_mib": 8192}
BROKEN = ServiceError(Reason.GUEST_FAILED, "it broke")


def amounts(message):
    return message.vcpus, message.memory_mib, message.disk_mib


async def size_of(api, box):
    return amounts((await api.GetSandbox(sandbox_id=box)).resources)


async def counted(api):
    """What the project's quota counts, which must be what the workers' capacity does."""
    used = amounts((await api.GetQuota()).used)
    allocated = [amounts(worker.allocated) for worker in (await api.ListWorkers()).workers]
    assert tuple(map(sum, zip(*allocated, strict=True)))[:2] == used[:2]
    return used


async def test_a_restart_changes_the_size_from_every_state(world, api, worker):
    box, disk = await api.create(), 4096
    for vcpus, state in enumerate(("running", "paused", "suspended", "failed"), start=2):
        await put_in(world, box, state)
        before, disk = await api.GetSandbox(sandbox_id=box), disk + 1024
        after = await api.do("restart", box, resources={"vcpus": vcpus, "disk_mib": disk})
        started = amounts(worker.machines[box].start.resources)
        assert amounts(after.resources) == started == await counted(api) == (vcpus, 512, disk)
        assert after.etag != before.etag
    await api.do("restart", box, resources={"vcpus": 1, "memory_mib": 128})
    await api.do("restart", box)
    assert await size_of(api, box) == await counted(api) == (1, 128, disk)
    await api.do("delete", box)
    assert await counted(api) == (0, 0, 0)


@pytest.mark.parametrize("state", ["running", "suspended"])
async def test_a_size_that_is_refused_changes_nothing(world, api, worker, state):
    worker.capacity.memory_mib, worker.capacity.vcpus = 2048, 8
    await world.report()
    await api.UpdateQuota(project_id="a", quota={"limits": {"vcpus": 4, "disk_mib": 16384}})
    box, _ = await api.create(), await api.create()
    await put_in(world, box, state)
    before = await api.GetSandbox(sandbox_id=box), await counted(api), len(worker.boots)

    for size, reason in (
        ({"vcpus": 2, "disk_mib": 4095}, Reason.INVALID_FIELD),
        ({"vcpus": 0}, Reason.INVALID_FIELD),
        ({"vcpus": 4}, Reason.QUOTA_EXCEEDED),
        ({"disk_mib": 12289}, Reason.QUOTA_EXCEEDED),
        ({"memory_mib": 1537}, Reason.NO_CAPACITY),
        ({"memory_mib": 2049}, Reason.NO_SUITABLE_WORKER),
    ):
        error = await refusal(api.RestartSandbox(sandbox_id=box, resources=size))
        assert error.reason is reason, size
        # Behind another operation, it is refused when its turn comes.
        if size != {"vcpus": 0} and state == "running":
            worker.hold("SnapshotSandbox")
            await api.CreateSnapshot(snapshot={"sandbox_id": box})
            queued = await api.RestartSandbox(sandbox_id=box, resources=size)
            worker.let_go("SnapshotSandbox")
            assert (await refusal(api.result(queued))).reason is reason
    assert (await api.GetSandbox(sandbox_id=box), await counted(api), len(worker.boots)) == before

    most = {"vcpus": 3, "memory_mib": 1536, "disk_mib": 12288}
    assert amounts((await api.do("restart", box, resources=most)).resources) == (3, 1536, 12288)
    await api.UpdateQuota(project_id="a", quota={"limits": {"vcpus": 1, "disk_mib": 64}})
    assert (await api.do("restart", box, resources={"vcpus": 2})).resources.vcpus == 2


async def test_a_worker_that_cannot_grow_disks_is_not_asked_to(world, api, worker):
    worker.protocol = 2
    await world.report()
    box = await api.create()
    assert "too old" in (await refusal(api.do("restart", box, resources=BIGGER))).message
    await api.do("restart", box, resources={"vcpus": 2})
    assert await counted(api) == (2, 512, 4096)


async def test_a_restart_waits_for_room_while_the_sandbox_runs(world, api, worker):
    worker.capacity.memory_mib = 2048
    await world.report()
    box, other = await api.create(resources={"memory_mib": 1536}), await api.create()
    patient = {"resources": BIGGER, "capacity_timeout": {"seconds": 60}}
    restart = await api.RestartSandbox(sandbox_id=box, **patient)
    assert (await api.is_done(restart), await api.state(box)) == (False, "running")
    await api.do("delete", other)
    assert amounts((await api.result(restart)).resources) == NEW


async def test_both_sizes_are_covered_until_the_worker_has_answered(world, api, worker):
    box = await api.create(resources={"vcpus": 4})
    worker.hold("StartSandbox")
    restart = await api.RestartSandbox(sandbox_id=box, resources=BIGGER)
    await world.restart()
    assert await size_of(world.api, box) == (4, 512, 4096)
    assert await counted(world.api) == (4, 2048, 8192)
    worker.let_go("StartSandbox")
    await world.api.result(restart)
    assert await size_of(world.api, box) == await counted(world.api) == NEW


async def test_a_failed_restart_leaves_the_size_of_the_last_vm_that_ran(api, worker):
    box = await api.create()
    worker.refusals["StartSandbox"].append(BROKEN)
    await refusal(api.do("restart", box, resources=BIGGER))
    assert (await api.state(box), await counted(api)) == ("running", OLD)

    await api.do("suspend", box)
    worker.start_failures.append((BROKEN, False))
    await refusal(api.do("restart", box, resources=BIGGER))
    assert amounts((await api.do("wake", box)).resources) == await counted(api) == OLD

    for has_run, size in ((False, OLD), (True, NEW)):
        worker.start_failures.append((BROKEN, has_run))
        await refusal(api.do("restart", box, resources=BIGGER))
        assert (await api.state(box), await size_of(api, box)) == ("failed", size)
        assert await counted(api) == (0, 0, size[2])


@pytest.mark.parametrize("arrived", [False, True])
async def test_a_lost_worker_says_on_its_return_which_size_it_has(world, api, worker, arrived):
    box = await api.create()
    await api.do("suspend", box)
    worker.cut_off, calls = not arrived, worker.calls["StartSandbox"]
    worker.lost_answers["StartSandbox"] = 1000
    restart = await api.RestartSandbox(sandbox_id=box, resources=BIGGER)
    if arrived:
        await until(lambda: worker.calls["StartSandbox"] > calls)
    await world.lose(worker)
    assert (await refusal(api.result(restart))).reason is Reason.WORKER_LOST
    worker.cut_off = False
    await world.report()
    await api.reaches(box, "failed" if arrived else "suspended")
    assert await size_of(api, box) == (NEW if arrived else OLD)


async def test_a_suspended_sandbox_grows_on_whichever_worker_has_room(world, api):
    first, second = await share_a_store(world, 2)
    first.capacity.memory_mib = 1024
    await world.report()
    box = await create_on(world, first)
    assert (await refusal(api.do("restart", box, resources=BIGGER))).field.endswith("memory_mib")
    await api.do("suspend", box)
    await api.do("restart", box, resources=BIGGER)
    start = second.machines[box].start
    assert (amounts(start.resources), start.restart.old_disk_mib) == (NEW, 4096)
    assert await counted(api) == NEW


async def test_snapshots_and_forks_queued_behind_a_restart_get_its_size_within_the_quota(
    api, worker
):
    await api.UpdateQuota(project_id="a", quota={"limits": {"vcpus": 5}})
    box = await api.create()
    worker.hold("PauseSandbox")
    await api.PauseSandbox(sandbox_id=box)
    await api.RestartSandbox(sandbox_id=box, resources=BIGGER)
    snapshot = await api.CreateSnapshot(snapshot={"sandbox_id": box})
    fork = await api.ForkSandbox(sandbox_id=box, count=2)
    worker.let_go("PauseSandbox")

    assert amounts((await api.result(snapshot)).resources) == NEW
    made, refused = (await api.result(fork)).results
    assert amounts(worker.machines[made.sandbox.id].start.resources) == NEW
    assert ServiceError.from_status(refused.error).reason is Reason.QUOTA_EXCEEDED
    assert await counted(api) == (4, 4096, 16384)


async def test_a_sandbox_that_never_ran_takes_a_new_size_from_its_sources_disk(api, worker):
    snapshot = await snapshot_of(api, await api.create())
    for source in ({}, {"snapshot": snapshot.id}):
        worker.start_failures.append((BROKEN, False))
        await refusal(api.result(creation := await api.CreateSandbox(sandbox=source)))
        await api.do("restart", box := metadata(creation).sandbox_id, resources=BIGGER)
        start = worker.machines[box].start
        assert (amounts(start.resources), start.snapshot_id) == (NEW, "")
        assert bool(start.restart.snapshot_id) == bool(source)
