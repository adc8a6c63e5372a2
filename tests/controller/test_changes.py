"""What the controller refuses before it asks a worker for changes."""

from sandmesh_common.errors import Reason
from tests.controller.world import refusal


async def test_a_worker_that_cannot_compare_disks_is_not_asked_to(world, api, worker):
    box = await api.create()
    worker.protocol = 3
    await world.report()

    error = await refusal(api.ListChanges(sandbox_id=box))

    assert (error.reason, "too old" in error.message) == (Reason.NO_SUITABLE_WORKER, True)


async def test_a_snapshot_in_another_workers_folder_cannot_be_compared_with(world, api, worker):
    point = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": await api.create()}))
    await world.add_worker()
    await api.CordonWorker(worker_id=worker.make_report().worker_id)

    error = await refusal(api.ListChanges(sandbox_id=await api.create(), since=point.id))

    assert (error.reason, error.field) == (Reason.NO_SUITABLE_WORKER, "since")
