"""Forks and named snapshots."""

from sandmesh_common.errors import Reason, ServiceError
from tests.controller.world import metadata, refusal, until


async def test_a_fork_snapshots_once_and_gives_each_child_its_own_env_and_labels(api, worker):
    parent = await api.create(
        env={"A": "parent", "B": "parent"},
        labels={"job": "1"},
        resources={"memory_mib": 256},
        network_policy={"allow": ["example.com"]},
    )
    children = [{"alias": "left", "env": {"B": "left"}}, {"labels": {"job": "2"}}, {}]
    operation = await api.ForkSandbox(sandbox_id=parent, env={"A": "all"}, children=children)
    left, right, plain = (result.sandbox for result in (await api.result(operation)).results)
    assert [left.id, right.id, plain.id] == list(metadata(operation).child_ids)
    assert (left.alias, dict(left.env)) == ("left", {"A": "all", "B": "left"})
    assert (dict(right.labels), dict(plain.labels)) == ({"job": "2"}, {"job": "1"})
    assert worker.calls["SnapshotSandbox"] == 1
    for child in (left, right, plain):
        start = worker.machines[child.id].start
        assert (child.ready, child.parent_id, start.resources.memory_mib) == (True, parent, 256)
        assert (list(start.egress.policy.allow), start.env) == (["example.com"], child.env)
        assert {start.snapshot_id} == worker.snapshots


async def test_children_get_the_secrets_only_on_request(world, api, worker):
    await api.CreateSecret(secret={"name": "key", "value": "v", "hosts": ["example.com"]})
    parent = await api.create(secrets=[{"secret": "key"}])
    for inherit in (False, True):
        (result,) = (await api.do("fork", parent, inherit_secrets=inherit)).results
        assert len(worker.machines[result.sandbox.id].egress.credentials) == inherit
    call = world.caller(scopes="write").ForkSandbox(sandbox_id=parent, inherit_secrets=True)
    assert (await refusal(call)).reason is Reason.MISSING_SCOPE


async def test_children_outlive_a_parent_that_is_deleted_while_they_start(world, api, worker):
    parent = await api.create()
    worker.hold("StartSandbox")
    fork = await api.ForkSandbox(sandbox_id=parent, count=2)
    await until(lambda: worker.calls["StartSandbox"] == 3)
    await api.do("delete", parent)
    await world.report()
    worker.let_go("StartSandbox")
    for result in (await api.result(fork)).results:
        await api.do("suspend", result.sandbox.id)
        assert (await api.do("wake", result.sandbox.id)).ready
    await world.report_until(lambda: len(worker.snapshots) == 2)


async def test_a_child_that_fails_has_its_own_error_and_leaves_nothing(api, worker):
    parent = await api.create()
    worker.start_failures = [(ServiceError(Reason.INTERNAL, "no tap device"), False)]
    results = (await api.do("fork", parent, count=3)).results
    assert sorted(result.error.message for result in results) == ["", "", "no tap device"]
    assert len(await api.ids()) == 3
    await until(lambda: len(worker.machines) == 3)


async def test_a_fork_that_cannot_snapshot_or_fit_leaves_no_children(world, api, worker):
    parent = await api.create()
    worker.refusals["SnapshotSandbox"] = [ServiceError(Reason.DISK_FULL, "no space")]
    assert (await refusal(api.do("fork", parent, count=2))).reason is Reason.DISK_FULL
    worker.capacity.sandboxes = 2
    await world.report()
    assert (await refusal(api.ForkSandbox(sandbox_id=parent, count=2))).retry_after
    twins = api.ForkSandbox(
        sandbox_id=parent, children=[{"alias": "x"}] * 2, capacity_timeout={"seconds": 9}
    )
    assert (await refusal(twins)).field == "children[1].alias"
    assert await api.ids() == [parent]
    assert (await api.ListWorkers()).workers[0].allocated.sandboxes == 1


async def test_children_that_wait_for_capacity_do_not_hold_up_their_parent(world, api, worker):
    worker.capacity.sandboxes = 1
    await world.report()
    parent = await api.create()
    fork = await api.ForkSandbox(sandbox_id=parent, count=2, capacity_timeout={"seconds": 30})
    await api.do("suspend", parent)
    await api.reaches(metadata(fork).child_ids[0], "running")
    await world.jump(31)
    first, second = (await api.result(fork)).results
    assert first.sandbox.ready
    assert ServiceError.from_status(second.error).reason is Reason.NO_CAPACITY


async def test_a_suspended_sandbox_shares_its_snapshot_without_waking(world, api, worker):
    box = await api.create()
    await api.do("suspend", box)
    (stored,) = worker.snapshots
    named = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": box}))
    (child,) = (await api.do("fork", box)).results
    assert (worker.calls["SnapshotSandbox"], await api.state(box)) == (0, "suspended")

    for holder in (box, child.sandbox.id):
        await api.do("delete", holder)
        await world.report()
    clone = await api.create(snapshot=named.id)
    await api.DeleteSnapshot(snapshot_id=named.id)
    await world.report()
    assert worker.machines[clone].start.snapshot_id == stored
    await api.do("delete", clone)
    await world.report_until(lambda: not worker.snapshots)


async def test_a_named_snapshot_passes_on_its_shape_and_env_but_no_policy(api, worker):
    box = await api.create(
        env={"A": "1", "B": "1"},
        labels={"job": "1"},
        resources={"vcpus": 2},
        network_policy={"allow_public": True},
    )
    await api.do("pause", box)
    spec = {"sandbox_id": box, "alias": "ready", "labels": {"kind": "warm"}}
    named = await api.result(api.CreateSnapshot(snapshot=spec))
    assert (dict(named.labels), named.size_bytes) == ({"job": "1", "kind": "warm"}, 1234)
    assert await api.state(box) == "paused"
    assert (await refusal(api.CreateSnapshot(snapshot=spec))).reason is Reason.ALREADY_EXISTS
    await api.do("delete", box)
    assert await api.GetSnapshot(snapshot_id="ready") == named
    assert list((await api.ListSnapshots(sandbox_id=box, label=["kind"])).snapshots) == [named]

    start = worker.machines[await api.create(snapshot="ready", env={"B": "2"})].start
    assert (dict(start.env), start.resources.vcpus) == ({"A": "1", "B": "2"}, 2)
    assert not start.egress.policy.allow_public
    error = await refusal(api.create(snapshot="ready", resources={"vcpus": 1}))
    assert error.field == "sandbox.resources.vcpus"


async def test_an_unfinished_snapshot_is_unseen_and_a_failed_one_frees_its_alias(api, worker):
    spec = {"sandbox_id": await api.create(), "alias": "ready"}
    worker.hold("SnapshotSandbox")
    worker.refusals["SnapshotSandbox"] = [ServiceError(Reason.DISK_FULL, "no space")]
    operation = await api.CreateSnapshot(snapshot=spec)
    assert (await refusal(api.create(snapshot="ready"))).reason is Reason.NOT_FOUND
    assert not (await api.ListSnapshots()).snapshots
    worker.let_go("SnapshotSandbox")
    await refusal(api.result(operation))
    await api.result(api.CreateSnapshot(snapshot=spec))
