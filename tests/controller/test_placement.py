"""Capacity, quotas and templates."""

import asyncio

import pytest

from sandmesh.v1 import sandboxes_pb2 as pb
from sandmesh.v1.quotas_pb2 import QuotaAmounts
from sandmesh.v1.templates_pb2 import Template
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller import limits
from tests.controller.fake_worker import BASE_DIGEST
from tests.controller.world import metadata, refusal

PATIENT = {"capacity_timeout": {"seconds": 30}}


@pytest.mark.parametrize(("amount", "size"), [("sandboxes", 5), ("vcpus", 5), ("memory_mib", 2560)])
async def test_creates_that_race_for_the_last_capacity_get_it_once(
    world, api, worker, amount, size
):
    setattr(worker.capacity, amount, size)
    await world.report()
    results = await asyncio.gather(*(api.create() for _ in range(20)), return_exceptions=True)
    refused = [result for result in results if isinstance(result, ServiceError)]
    assert len(worker.vms()) == len(await api.ids()) == 5
    assert {(error.reason, error.retry_after) for error in refused} == {(Reason.NO_CAPACITY, 1)}
    assert amount in refused[0].message


async def test_overcommitted_memory_is_offered_again_only_once_it_is_measured(world, api, worker):
    holders = [await api.create() for _ in range(3)]
    worker.capacity.memory_mib = 3 * 512 + 100
    worker.overcommit = {"budget_mib": 1024, "headroom_mib": 100}
    await world.report()
    await api.do("delete", holders[0])
    assert (await refusal(api.create())).reason is Reason.NO_CAPACITY
    waiting = await api.CreateSandbox(**PATIENT)

    worker.overcommit["headroom_mib"] = 612
    await world.report()
    assert (await api.result(waiting)).ready


async def test_waiting_creates_take_freed_capacity_in_order_or_fail_on_time(world, api, worker):
    worker.capacity.sandboxes = 1
    await world.report()
    holder = await api.create()
    first, second, third = [await api.CreateSandbox(**PATIENT) for _ in range(3)]
    assert await api.state(metadata(first).sandbox_id) == "pending"
    await api.do("delete", metadata(third).sandbox_id)
    await world.restart()
    await api.do("suspend", holder)
    assert (await api.result(first)).ready
    assert (await refusal(api.WakeSandbox(sandbox_id=holder))).reason is Reason.NO_CAPACITY
    wake = await api.WakeSandbox(sandbox_id=holder, **PATIENT)

    await world.jump(31)
    for operation in (second, wake):
        assert (await refusal(api.result(operation))).reason is Reason.NO_CAPACITY
    assert await api.state(metadata(second).sandbox_id) == "failed"
    assert await api.state(holder) == "suspended"
    assert (await api.GetQuota()).used.active_sandboxes == 1


@pytest.mark.parametrize(
    ("sandbox", "field"),
    [
        ({"resources": {"vcpus": 9}}, "sandbox.resources.vcpus"),
        ({"resources": {"memory_mib": 4097}}, "sandbox.resources.memory_mib"),
        ({"resources": {"disk_mib": 10_001}}, "sandbox.resources.disk_mib"),
        ({"isolation": "ISOLATION_KVM"}, "sandbox.isolation"),
    ],
)
async def test_what_no_worker_could_ever_start_is_not_worth_a_retry(world, api, sandbox, field):
    capacity = world.worker.capacity
    capacity.vcpus, capacity.memory_mib, capacity.disk_mib = 8, 4096, 10_000
    await world.report()
    error = await refusal(api.CreateSandbox(sandbox=sandbox, **PATIENT))
    assert (error.reason, error.field, error.retry_after) == (
        Reason.NO_SUITABLE_WORKER,
        field,
        None,
    )
    assert await api.ids() == []


async def test_sandboxes_spread_over_suitable_healthy_workers_and_stay_there(world, api, worker):
    kvm = await world.add_worker(isolation=pb.ISOLATION_KVM)
    sick = await world.add_worker(problem="the egress service is down")
    boxes = [await api.create() for _ in range(4)]
    assert (len(worker.vms()), len(kvm.vms()), len(sick.vms())) == (2, 2, 0)
    assert await api.create(isolation="ISOLATION_KVM") in kvm.vms()
    await api.do("suspend", boxes[1])
    assert (await api.do("wake", boxes[1])).worker_id == kvm.id
    listed = (await api.ListWorkers()).workers
    assert [(w.healthy, w.allocated.memory_mib) for w in listed] == [(1, 1024), (1, 1536), (0, 0)]


async def test_disk_is_held_for_vms_that_the_last_report_did_not_count(world, api, worker):
    worker.available_disk_mib = 1200
    await world.report()
    first, _ = await api.create(), await api.create()
    error = await refusal(api.CreateSandbox())
    assert (error.reason, bool(error.retry_after)) == (Reason.DISK_FULL, True)
    await api.do("delete", first)
    await api.create()


async def test_a_moved_tag_strands_nothing_and_its_old_digest_is_released(world, api, worker):
    old = await api.create()
    await api.result(api.CreateSnapshot(snapshot={"sandbox_id": old, "alias": "kept"}))
    await api.do("suspend", old)
    new_digest = "sha256:" + "b" * 64
    worker.templates = [Template(digest=BASE_DIGEST), Template(name="base", digest=new_digest)]
    await world.report()
    assert (await api.GetTemplate(name="base")).digest == new_digest
    assert [t.digest for t in (await api.ListTemplates()).templates] == [new_digest, BASE_DIGEST]
    assert worker.machines[await api.create()].start.template_digest == new_digest
    assert (await api.do("wake", old)).template_digest == BASE_DIGEST

    await api.do("delete", old)
    assert list((await world.report()).wanted_template_digests) == [BASE_DIGEST, new_digest]
    await api.DeleteSnapshot(snapshot_id="kept")
    assert list((await world.report()).wanted_template_digests) == [new_digest]


@pytest.mark.parametrize(
    "limit",
    [
        {"sandboxes": 2},
        {"active_sandboxes": 2},
        {"vcpus": 2},
        {"memory_mib": 1024},
        {"disk_mib": 8192},
    ],
)
async def test_a_quota_binds_creates_and_forks_of_its_own_project(world, api, limit):
    await api.UpdateQuota(project_id="a", quota={"limits": limit})
    box = await api.create()
    assert (await refusal(api.ForkSandbox(sandbox_id=box, count=2))).reason is Reason.QUOTA_EXCEEDED
    await api.create()
    error = await refusal(api.CreateSandbox(**PATIENT))
    assert error.reason is Reason.QUOTA_EXCEEDED
    assert f"quota of {next(iter(limit))} " in error.message
    await world.caller("prj_b").create()
    await api.do("delete", box)
    await api.create()


async def test_a_quota_is_set_on_the_project_that_is_named(world, api):
    tenant, nothing = world.caller("prj_b"), {"limits": {"sandboxes": 0}}
    await tenant.create()
    assert (await api.UpdateQuota(project_id="b", quota=nothing)).used.sandboxes == 1
    assert await api.GetProjectQuota(project_id="prj_b") == await tenant.GetQuota()
    assert (await refusal(tenant.create())).reason is Reason.QUOTA_EXCEEDED
    await api.create()
    for name, reason in (("misspelt", Reason.NOT_FOUND), ("", Reason.INVALID_FIELD)):
        error = await refusal(api.UpdateQuota(project_id=name, quota=nothing))
        assert (error.reason, error.field) == (reason, "project_id")


async def test_a_suspended_sandbox_counts_only_until_it_wakes(api):
    await api.UpdateQuota(project_id="a", quota={"limits": {"active_sandboxes": 1, "snapshots": 1}})
    asleep = await api.create()
    await api.do("suspend", asleep)
    awake = await api.create()
    await api.do("restart", awake)
    await api.result(api.CreateSnapshot(snapshot={"sandbox_id": awake}))
    for call in (
        api.WakeSandbox(sandbox_id=asleep),
        api.run(asleep),
        api.CreateSnapshot(snapshot={"sandbox_id": asleep}),
    ):
        assert (await refusal(call)).reason is Reason.QUOTA_EXCEEDED
    quota = await api.GetQuota()
    assert quota.used == QuotaAmounts(
        sandboxes=2,
        active_sandboxes=1,
        vcpus=1,
        memory_mib=512,
        disk_mib=8192,
        snapshots=1,
        **dict.fromkeys(limits.DEFAULT_QUOTA, 0),
    )

    lift = {"update_mask": {"paths": ["limits.active_sandboxes"]}, "etag": quota.etag}
    lifted = await api.UpdateQuota(project_id="a", **lift)
    assert lifted.limits == QuotaAmounts(snapshots=1, **limits.DEFAULT_QUOTA)
    assert (await refusal(api.UpdateQuota(project_id="a", **lift))).reason is Reason.ETAG_MISMATCH
    await api.do("wake", asleep)
