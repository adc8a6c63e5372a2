"""Names, projects, restrictions, uploads and the course of a build, on the real controller."""

import pytest

from sandmesh_common.errors import Reason
from sandmesh_controller.builds import lifecycle
from sandmesh_controller.builds.upload_storage import storage_for
from sandmesh_controller.db.template_models import Build
from sandmesh_controller.templates import limits
from tests.controller.fake_worker import BASE_DIGEST
from tests.controller.fleets import share_a_store
from tests.controller.world import metadata, refusal, until
from tests.support import databases
from tests.templates.fake_builds import api, backend, world

__all__ = ["api", "backend", "world"]


async def build(api, name, image):
    return (await api.result(api.BuildTemplate(name=name, image=image))).digest


async def names(api, **paging):
    return [template.name for template in (await api.ListTemplates(**paging)).templates]


async def wanted(world):
    return set((await world.report()).wanted_template_digests)


@pytest.mark.parametrize("shared", [True, False])
async def test_a_built_template_starts_wherever_its_store_can_be_read(world, api, shared):
    await (share_a_store(world, 2) if shared else world.add_worker())
    builder, other = world.workers
    digest = await build(api, "app", "one")
    assert await api.create(template="app") in builder.vms()
    await api.CordonWorker(worker_id=builder.id)
    derived = api.BuildTemplate(name="derived", dockerfile="FROM app")
    if shared:
        assert other.machines[await api.create(template="app")].start.template_digest == digest
        await api.result(derived)
    else:
        for call in (api.create(template="app"), derived):
            assert "is cordoned" in (await refusal(call)).message


async def test_another_project_finds_neither_a_template_nor_its_build(world, api):
    operation = await api.BuildTemplate(name="app", image="one")
    digest, build_id = (await api.result(operation)).digest, metadata(operation).build_id
    upload = await api.CreateUpload(size_bytes=1)
    other = world.caller(project="prj_b")
    for call in (
        other.GetTemplate(name="app"),
        other.GetTemplate(name=digest),
        other.DeleteTemplate(name=digest),
        other.CreateSandbox(sandbox={"template": digest}),
        other.BuildTemplate(name="x", dockerfile=f"FROM {digest}"),
        other.BuildTemplate(name="x", sandbox_id=await api.create()),
        other.BuildTemplate(name="x", archive_upload_id=upload.id),
        other.WriteUpload(upload_id=upload.id, data=b"x"),
        other.CancelBuild(build_id=build_id),
    ):
        assert (await refusal(call)).reason is Reason.NOT_FOUND
    assert await names(other) == ["base"]
    await other.result(other.BuildTemplate(name="x", dockerfile="FROM app\nCOPY --from=base a b"))
    assert dict(world.builds.orders[-1].templates) == {"base": BASE_DIGEST}
    events = [event async for event in api.ReadBuildLog(build_id=build_id, offset=4)]
    assert [event.chunk.data for event in events] == [b"log", b""]
    with pytest.raises(Exception, match="there is no build"):
        await other.ReadBuildLog(build_id=build_id).read()


async def test_a_moved_or_deleted_template_is_kept_for_as_long_as_something_has_it(world, api):
    old = await build(api, "app:v1", "one")
    sandbox = await api.create(template="app:v1")
    unused = await build(api, "app:v1", "two")
    new = await build(api, "app:v1", "three")
    assert (await refusal(build(api, "app:v1", "failing"))).reason is Reason.BUILD_FAILED
    assert (await api.GetTemplate(name="app:v1")).digest == new
    assert await names(api) == ["app:v1", "base", "", ""]
    token = (await api.ListTemplates(page_size=1)).next_page_token
    assert await names(api, page_size=1, page_token=token) == ["base"]

    await api.do("suspend", sandbox)
    await world.jump(limits.UNNAMED_SECONDS + 1)

    async def is_forgotten():
        return unused not in await wanted(world)

    await until(is_forgotten)
    await api.DeleteTemplate(name=old)
    assert await wanted(world) == {old, new}
    assert (await api.do("wake", sandbox)).template_digest == old
    await api.do("delete", sandbox)
    await api.DeleteTemplate(name="app:v1")
    assert await wanted(world) == set()


async def test_deleting_one_name_leaves_the_digests_others(api):
    digest = await build(api, "one", "same")
    await build(api, "two:latest", "same")
    await api.DeleteTemplate(name="one")
    assert (await api.GetTemplate(name=digest)).name == "two"
    assert "built-in" in (await refusal(api.DeleteTemplate(name="base"))).message


async def test_a_restriction_binds_creates_forks_and_snapshots_but_not_wakes(world, api):
    allowed, sandbox = await build(api, "app", "one"), await api.create()
    snapshot = await api.result(api.CreateSnapshot(snapshot={"sandbox_id": sandbox}))
    await api.SetTemplateRestriction(enforced=True, digests=[allowed])
    await api.create(template="app")
    await build(api, "app", "two")
    for call in (
        api.create(),
        api.create(template="app"),
        api.create(snapshot=snapshot.id),
        api.do("fork", sandbox),
    ):
        assert (await refusal(call)).reason is Reason.TEMPLATE_NOT_ALLOWED
    await api.create(template=allowed)
    await api.do("suspend", sandbox)
    await api.do("wake", sandbox)
    await world.caller(project="prj_b").create()
    assert (await refusal(api.SetTemplateRestriction(etag="1"))).reason is Reason.ETAG_MISMATCH


async def test_a_build_holds_capacity_until_it_is_cancelled_and_then_forgets_its_login(world, api):
    world.worker.capacity.memory_mib = 512
    await world.report()
    world.builds.may_finish.clear()
    login = {"username": "me", "password": "a password"}
    operation = await api.BuildTemplate(name="app", image="one", registry_logins=[login])
    build_id = metadata(operation).build_id
    assert list((await world.report()).open_build_ids) == [build_id]
    for call in (api.create(), build(api, "other", "two")):
        assert (await refusal(call)).reason is Reason.NO_CAPACITY

    await api.CancelBuild(build_id=build_id)
    world.builds.may_finish.set()
    assert (await refusal(api.result(operation))).reason is Reason.OPERATION_ABORTED
    assert not (await world.report()).open_build_ids
    await api.create()
    assert await names(api) == ["base"]
    row = await world.controller.db.read(lambda tx: tx.sql.get(Build, build_id))
    assert row.sealed_order == b""


async def test_a_build_counts_against_its_projects_quota(world, api):
    await api.UpdateQuota(project_id="a", quota={"limits": {"memory_mib": 512}})
    world.builds.may_finish.clear()
    operation = await api.BuildTemplate(name="app", image="one")
    for call in (api.create(), build(api, "other", "two")):
        assert (await refusal(call)).reason is Reason.QUOTA_EXCEEDED
    world.builds.may_finish.set()
    await api.result(operation)
    await api.create()


async def test_a_build_outlives_the_controller_but_not_its_deadline(world, api):
    world.builds.may_finish.clear()
    short = await api.BuildTemplate(name="short", image="one", timeout={"seconds": 100})
    long = await api.BuildTemplate(name="long", image="two")
    await world.restart(down_for=200)
    assert (await refusal(api.result(short))).reason is Reason.DEADLINE_EXCEEDED
    world.builds.may_finish.set()
    assert (await api.result(long)).provenance.builder == "key_a"


async def test_a_build_that_cannot_be_ended_holds_up_no_other(world, api, monkeypatch):
    world.builds.may_finish.clear()
    stuck = await api.BuildTemplate(name="stuck", image="one", timeout={"seconds": 100})
    end, attempts = lifecycle.end, []

    def faulty_end(tx, build_id, result):
        if build_id == metadata(stuck).build_id:
            attempts.append(result)
            raise RuntimeError("a fault")
        end(tx, build_id, result)

    with monkeypatch.context() as patch:
        patch.setattr(lifecycle, "end", faulty_end)
        await world.jump(200)
        await until(lambda: attempts)
        sound = await api.BuildTemplate(name="sound", image="two")
        await until(lambda: metadata(sound).build_id in [o.build_id for o in world.builds.orders])

    assert (await refusal(api.result(stuck))).reason is Reason.DEADLINE_EXCEEDED
    world.builds.may_finish.set()
    assert (await api.result(sound)).name == "sound"


@databases.on_postgres
async def test_replicas_share_an_upload_and_one_finishes_the_others_build(world, api):
    data = bytes(range(256)) * (limits.MAX_UPLOAD_PIECE_BYTES // 256)
    world.builds.may_finish.clear()
    async with world.replica() as replica:
        await replica.start()
        upload = (await api.CreateUpload(size_bytes=len(data) + 3)).id
        await replica.api.WriteUpload(upload_id=upload, data=data)
        await api.WriteUpload(upload_id=upload, offset=len(data), data=b"end")
        request = {"name": "app", "dockerfile": "FROM base", "context_upload_id": upload}
        operation = await api.BuildTemplate(**request)
        await until(lambda: world.builds.orders)
        db, build_id = world.controller.db, metadata(operation).build_id
        holder = await db.read(lambda tx: tx.sql.get_one(Build, build_id).replica)
        dying, left = (world, replica) if holder == db.database.replica else (replica, world)

        await dying.stop()
        world.builds.may_finish.set()

        assert (await left.api.result(operation)).name == "app"
    assert (len(world.builds.orders), world.builds.inputs[build_id]) == (2, data + b"end")


@databases.on_both
async def test_an_upload_arrives_in_order_once_and_goes_with_its_build(world, api):
    upload = (await api.CreateUpload(size_bytes=6)).id
    request = {"name": "app", "dockerfile": "FROM base", "context_upload_id": upload}
    for _ in range(2):
        assert (await api.WriteUpload(upload_id=upload, data=b"abc")).received_bytes == 3
    for offset, reason in ((4, Reason.OUT_OF_RANGE), (3, Reason.LIMIT_EXCEEDED)):
        call = api.WriteUpload(upload_id=upload, offset=offset, data=b"defg")
        assert (await refusal(call)).reason is reason
    assert "only 3 of its 6" in (await refusal(api.BuildTemplate(**request))).message
    await api.WriteUpload(upload_id=upload, offset=2, data=b"Xdef")
    await api.result(api.BuildTemplate(**request))
    assert list(world.builds.inputs.values()) == [b"abcdef"]
    storage = storage_for(world.settings)
    await until(lambda: world.controller.db.read(lambda tx: not storage.received(tx, upload)))
    assert (await refusal(api.CreateUpload(size_bytes=1 << 50))).reason is Reason.LIMIT_EXCEEDED


async def test_a_build_needs_the_scopes_that_its_policy_and_source_need(world, api):
    caller = world.caller(scopes="templates")
    for fields in (
        {"image": "one", "network_policy": {"allow": ["example.com"]}},
        {"sandbox_id": await api.create()},
    ):
        error = await refusal(caller.BuildTemplate(name="app", **fields))
        assert error.reason is Reason.MISSING_SCOPE
    await api.CreatePolicy(policy={"name": "default", "network_policy": {"allow": ["a.test"]}})
    await build(caller, "app", "one")
    assert list(world.builds.orders[-1].spec.network_policy.allow) == ["a.test"]


async def test_a_repeated_request_returns_its_first_result(world, api):
    async def twice(method, **fields):
        first, second = [await getattr(api, method)(**fields, request_id=method) for _ in "12"]
        assert getattr(first, "name", first) == getattr(second, "name", second), method
        return first

    operation = await twice("BuildTemplate", name="app", image="one")
    await api.result(operation)
    assert len(world.builds.orders) == 1
    await twice("CancelBuild", build_id=metadata(operation).build_id)
    await twice("DeleteTemplate", name="app")
    await twice("SetTemplateRestriction", enforced=True)
    upload = await twice("CreateUpload", size_bytes=2)
    await twice("WriteUpload", upload_id=upload.id, data=b"a")
    await twice("DeleteUpload", upload_id=upload.id)


async def test_a_bad_request_names_its_field(api):
    for fields, field in (
        ({"name": "base", "image": "a"}, "name"),
        ({"name": "a:b:c", "image": "a"}, "name"),
        ({}, "dockerfile"),
        ({"image": "oci:/etc"}, "image"),
        ({"image": "a", "target": "b"}, "target"),
        ({"dockerfile": "FROM base\nVOLUME"}, "dockerfile"),
        ({"image": "a", "secrets": [{"id": "a"}]}, "secrets"),
        ({"dockerfile": "FROM a", "secrets": [{"id": "a"}, {"id": "a"}]}, "secrets[1].id"),
        ({"dockerfile": "FROM a", "secrets": [{"id": "a", "value": bytes(1 << 20)}]}, "secrets"),
        ({"dockerfile": "FROM No/Such"}, "dockerfile"),
        ({"dockerfile": "FROM a", "registry_logins": [{}]}, "registry_logins[0].registry"),
        ({"image": "a", "resources": {"memory_mib": 1}}, "resources.memory_mib"),
        ({"image": "a", "start": {"ready_path": "/"}}, "start.ready_port"),
        ({"image": "a", "timeout": {"seconds": 1 << 20}}, "timeout"),
    ):
        assert (await refusal(api.BuildTemplate(**{"name": "app"} | fields))).field == field


def size_of(message):
    return message.resources.vcpus, message.resources.memory_mib, message.resources.disk_mib


async def test_a_create_takes_what_it_does_not_give_from_the_size_of_the_templates_build(api):
    size = {"vcpus": 2, "memory_mib": 768}
    await api.result(api.BuildTemplate(name="big", image="one", resources=size))
    await api.result(api.BuildTemplate(name="old", image="released", resources=size))

    listed = {each.name: size_of(each) for each in (await api.ListTemplates()).templates}
    assert listed == {"base": (1, 512, 4096), "big": (2, 768, 4096), "old": (1, 512, 4096)}
    for name, expected in listed.items():
        assert size_of(await api.GetTemplate(name=name)) == expected
        assert size_of(await api.result(api.CreateSandbox(sandbox={"template": name}))) == expected
    partly = {"template": "big", "resources": {"vcpus": 1, "disk_mib": 64}}
    assert size_of(await api.result(api.CreateSandbox(sandbox=partly))) == (1, 768, 64)


async def test_a_build_inherits_the_size_of_the_template_or_sandbox_that_it_is_built_on(api):
    async def built(**source):
        return size_of(await api.result(api.BuildTemplate(name="next", **source)))

    size = {"vcpus": 2, "memory_mib": 768, "disk_mib": 128}
    await api.result(api.BuildTemplate(name="big", image="one", resources=size))
    box = await api.result(api.CreateSandbox(sandbox={"resources": {"memory_mib": 256}}))

    assert await built(dockerfile="FROM big AS a\nFROM base\nFROM a") == (2, 768, 128)
    assert await built(dockerfile="FROM big", resources={"vcpus": 3}) == (3, 768, 128)
    assert await built(dockerfile="FROM debian\nCOPY --from=big /a /a") == (1, 512, 4096)
    assert await built(sandbox_id=box.id) == (1, 256, 4096)
