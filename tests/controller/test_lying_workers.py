"""What a worker says must not get it the keys to what is not its own."""

from sandmesh.v1.sandboxes_pb2 import STATE_SUSPENDED
from sandmesh.v1.templates_pb2 import Template
from sandmesh_common.internal.v1.worker_pb2 import StoredSnapshot
from tests.controller.fake_worker import BASE_DIGEST


async def suspended_elsewhere(world) -> str:
    """The snapshot of another project's sandbox."""
    victim = world.caller("prj_b")
    box = await victim.create()
    await victim.do("suspend", box)
    return world.worker.machines[box].seen.snapshot.id


async def test_a_report_cannot_give_a_sandbox_anothers_snapshot(world, api, worker):
    coveted, own = await suspended_elsewhere(world), await api.create()
    worker.machines[own].seen.snapshot.id = coveted
    worker.machines[own].change(STATE_SUSPENDED)
    await world.report()
    assert await api.state(own) == "running"


async def test_an_answer_cannot_name_anothers_snapshot_as_the_one_it_made(world, api, worker):
    coveted, own = await suspended_elsewhere(world), await api.create()
    honest = worker._SnapshotSandbox
    worker._SnapshotSandbox = lambda request: StoredSnapshot(
        id=coveted, store_id=(kept := honest(request)).store_id, compatibility=kept.compatibility
    )
    await api.result(api.CreateSnapshot(snapshot={"sandbox_id": own, "alias": "mine"}))
    child = await api.create(snapshot="mine")
    assert worker.machines[child].start.snapshot_id in worker.snapshots - {coveted}


async def test_a_worker_is_not_told_the_digests_of_waiting_sandboxes(world, api, worker):
    stranger = await world.add_worker(templates=[Template(digest="sha256:" + "b" * 64)])
    worker.capacity.sandboxes = 1
    await world.report()
    await api.create()
    await api.CreateSandbox(capacity_timeout={"seconds": 30})
    answer = await world.api.Report(stranger.make_report())
    assert BASE_DIGEST not in answer.wanted_template_digests
