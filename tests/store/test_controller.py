"""The keys that a controller sends, and what it has removed. Its workers are fakes."""

import pytest
from google.protobuf.empty_pb2 import Empty

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import worker_pb2 as pb
from sandmesh_common.stored_names import name_of
from tests.controller.world import refusal, until
from tests.templates.test_controller import backend, build, world  # noqa: F401


class FakeBucket:
    """What the fake workers of a world share. It lists one thing on each page."""

    def __init__(self):
        self.snapshots = {}
        self.templates = {}
        self.keys = {}
        self.sweeps = 0

    def give_to(self, worker):
        worker.store_id, worker.shared = "s3://bucket", self.snapshots
        save = worker._SnapshotSandbox

        def save_and_note_key(request):
            self.keys[request.snapshot_id] = request.snapshot_key
            return save(request)

        worker._SnapshotSandbox = save_and_note_key
        worker._ListStore = self._list
        worker._ReleaseTemplate = self._release
        worker._SweepStore = self._sweep

    def _list(self, request):
        later = sorted(n for n in (*self.snapshots, *self.templates) if n > request.page_token)
        page = pb.ListStoreResponse(next_page_token=later[0] if later else "")
        for name in later[:1]:
            if name in self.snapshots:
                page.snapshot_ids.append(name)
            else:
                page.templates.add(build_id=name, name=self.templates[name])
        return page

    def _release(self, request):
        del self.templates[request.template.build_id]
        return Empty()

    def _sweep(self, request):
        self.sweeps += 1
        return Empty()


@pytest.fixture
async def bucket(world):  # noqa: F811
    world.settings.store_sweep_seconds = 0.001
    (shared := FakeBucket()).give_to(world.worker)
    await world.report()

    async def sweep():
        """Returns after a whole sweep that began after the call."""
        enough = shared.sweeps + 2
        await world.report_until(lambda: shared.sweeps >= enough)

    shared.sweep, shared.world = sweep, world
    return shared


async def test_each_snapshot_has_its_own_key_and_a_start_gets_only_its_sources(bucket):
    world, api = bucket.world, bucket.world.api  # noqa: F811
    one, other = await api.create(), await api.create()
    assert not world.worker.machines[one].start.snapshot_keys
    for sandbox_id in (one, other):
        await api.do("suspend", sandbox_id)
    assert [len(key) for key in set(bucket.keys.values())] == [32, 32]
    await world.restart()
    await api.do("wake", one)
    start = world.worker.machines[one].start
    assert dict(start.snapshot_keys) == {start.snapshot_id: bucket.keys[start.snapshot_id]}


async def test_a_store_that_is_down_fails_the_operation_and_not_the_sandbox(bucket):
    worker, api = bucket.world.worker, bucket.world.api
    down = ServiceError(Reason.STORE_UNAVAILABLE, "the store is down", retry_after=5)
    sandbox_id = await api.create()
    worker.refusals["SuspendSandbox"].append(down)
    errors = [await refusal(api.do("suspend", sandbox_id))]
    assert await api.state(sandbox_id) == "running"
    await api.do("suspend", sandbox_id)
    worker.start_failures.append((down, False))
    errors.append(await refusal(api.do("wake", sandbox_id)))
    assert await api.state(sandbox_id) == "suspended"
    assert {(error.reason, error.retry_after) for error in errors} == {(down.reason, 5)}
    await api.do("wake", sandbox_id)


async def test_another_worker_removes_a_lost_ones_snapshot_once_nothing_has_it(bucket):
    world, api = bucket.world, bucket.world.api  # noqa: F811
    sandbox_id = await api.create()
    named = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": sandbox_id}))
    await api.do("suspend", sandbox_id)
    first, second = sorted(bucket.snapshots)
    bucket.give_to(other := await world.add_worker())
    # It has one in its cache, though no row on it refers to that.
    other.snapshots.add(second)
    await world.lose(world.worker)
    await bucket.sweep()
    assert set(bucket.snapshots) == {first, second}
    await api.DeleteSnapshot(snapshot_id=named.id)
    await bucket.sweep()
    assert set(bucket.snapshots) == {second}
    await api.do("delete", sandbox_id)
    await bucket.sweep()
    assert not bucket.snapshots


async def test_a_snapshot_that_is_being_made_is_not_swept(bucket):
    worker, api = bucket.world.worker, bucket.world.api
    sandbox_id = await api.create()
    worker.lost_answers["SnapshotSandbox"] = 1000
    operation = await api.CreateSnapshot(snapshot={"sandbox_id": sandbox_id})
    await until(lambda: bucket.snapshots)
    await bucket.sweep()
    assert worker.calls["DeleteSnapshot"] == 0
    worker.lost_answers.clear()
    await api.result(operation)


async def test_a_template_is_held_while_its_build_is_open_and_while_anything_has_it(bucket):
    builds, api = bucket.world.builds, bucket.world.api
    digest = await build(api, "app", "one")
    sandbox_id = await api.create(template="app")
    await api.DeleteTemplate(name="app")
    builds.may_finish.clear()
    failing = await api.BuildTemplate(name="other", image="failing")
    await until(lambda: len(builds.orders) == 2)
    ended, still_open = (order.build_id for order in builds.orders)
    secret = (await bucket.world.report()).store_secret
    bucket.templates |= {ended: name_of(secret, digest), still_open: "not recorded yet"}
    await bucket.sweep()
    assert set(bucket.templates) == {ended, still_open}
    builds.may_finish.set()
    await refusal(api.result(failing))
    await api.do("delete", sandbox_id)
    await bucket.sweep()
    assert not bucket.templates
