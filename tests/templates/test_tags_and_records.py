"""Tags, records of builds and uploads with keys, on the real controller."""

import asyncio

from sandmesh.v1.templates_pb2 import Build
from sandmesh_common.errors import Reason
from sandmesh_common.ids import new_id
from sandmesh_controller.builds import records
from sandmesh_controller.templates import limits
from tests.controller.world import metadata, refusal, until
from tests.templates.fake_builds import api, backend, world

__all__ = ["api", "backend", "world"]

COPYING = {"name": "app", "dockerfile": "FROM base\nCOPY . /"}


async def upload(api, key, data):
    made = await api.CreateUpload(size_bytes=len(data), key=key)
    return (await api.WriteUpload(upload_id=made.id, data=data)).id


async def test_names_move_together_and_a_builds_id_keeps_naming_its_template(
    world, api, monkeypatch
):
    first = await api.result(api.BuildTemplate(name="app", extra_names=["app:v1"], image="one"))
    second = await api.result(api.BuildTemplate(name="app", extra_names=["app-b"], image="two"))
    await api.TagTemplate(name="app", new_names=["app:v2"])
    assert (
        "invalid tag" in (await refusal(api.TagTemplate(name="app", new_names=["a", "b:"]))).message
    )
    listed = (await api.ListTemplates(name="app")).templates
    assert [(each.name, each.build_id) for each in listed] == [
        ("app", second.build_id),
        ("app:v1", first.build_id),
        ("app:v2", second.build_id),
    ]
    await api.TagTemplate(name="app:v2", new_names=["app:v1"])
    assert (await api.GetTemplate(name=f"app:{first.build_id}")).digest == first.digest

    monkeypatch.setattr(limits, "BUILD_RETENTION_SECONDS", -1)
    await world.controller.db.write(records.forget_old, lock_key="builds")
    assert (await api.GetTemplate(name=f"app:{second.build_id}")).digest == second.digest
    for call in (
        api.GetTemplate(name=f"app:{first.build_id}"),
        api.GetTemplate(name=f"other:{second.build_id}"),
        api.GetTemplate(name="a"),
        world.caller(project="prj_b").GetTemplate(name=f"app:{second.build_id}"),
    ):
        assert (await refusal(call)).reason is Reason.NOT_FOUND


async def test_a_slow_build_leaves_the_names_that_later_requests_have_moved(world, api):
    held = world.builds.may_finish
    held.clear()
    slow = await api.BuildTemplate(name="app", extra_names=["app:v1", "app:own"], image="old")
    await until(lambda: world.builds.orders)
    world.builds.may_finish = asyncio.Event()
    world.builds.may_finish.set()
    newer = await api.result(api.BuildTemplate(name="app", image="new"))
    await api.TagTemplate(name="app", new_names=["app:v1"])
    held.set()
    build_id = metadata(slow).build_id

    async def has_succeeded():
        return (await api.GetBuild(build_id=build_id)).state == Build.STATE_SUCCEEDED

    await until(has_succeeded)
    listed = (await api.ListTemplates(name="app")).templates
    assert {each.name: each.build_id for each in listed} == {
        "app": newer.build_id,
        "app:v1": newer.build_id,
        "app:own": build_id,
    }


async def test_a_reserved_build_begins_once_and_keeps_its_result(world, api):
    reserved = await api.ReserveBuild(name="app", extra_names=["app:v1"], resources={"vcpus": 2})
    assert await api.GetBuild(build_id=reserved.id) == reserved
    assert (reserved.state, reserved.names) == (Build.STATE_RESERVED, ["app", "app:v1"])
    begin = {"name": "app", "image": "failing", "build_id": reserved.id}
    stranger = world.caller(project="prj_b")
    assert (await refusal(stranger.BuildTemplate(**begin))).reason is Reason.NOT_FOUND
    assert (await refusal(api.result(api.BuildTemplate(**begin)))).reason is Reason.BUILD_FAILED
    assert (await refusal(api.BuildTemplate(**begin))).reason is Reason.WRONG_STATE
    await api.result(api.BuildTemplate(name="other", image="one"))
    [failed] = (await api.ListBuilds(name="app")).builds
    assert (failed.state, failed.failure.message) == (Build.STATE_FAILED, "it failed")
    newest = await api.ListBuilds(page_size=1)
    assert (await api.ListBuilds(page_token=newest.next_page_token)).builds == [failed]


async def test_builds_share_uploads_with_keys_and_only_unused_ones_are_evicted(
    world, api, monkeypatch
):
    monkeypatch.setattr(limits, "MAX_KEYED_UPLOADS", 3)
    used, _ = await upload(api, "a", b"first "), await upload(api, "b", b"second")
    await api.CreateUpload(size_bytes=9, key="a")
    world.builds.may_finish.clear()
    builds = [await api.BuildTemplate(**COPYING, context_keys=["a", "b", "a"]) for _ in range(2)]
    await until(lambda: len(world.builds.orders) == 2)
    assert [world.builds.inputs[metadata(each).build_id] for each in builds] == [
        b"first second"
    ] * 2
    assert (await refusal(api.DeleteUpload(upload_id=used))).reason is Reason.IN_USE

    await upload(api, "c", b"x")
    await upload(api, "d", b"x")
    assert (await api.FindUpload(key="a")).id == used
    for call in (
        api.FindUpload(key="c"),
        api.BuildTemplate(**COPYING, context_keys=["c"]),
        world.caller(project="prj_b").FindUpload(key="a"),
    ):
        assert (await refusal(call)).reason is Reason.NOT_FOUND


async def test_an_upload_evicts_others_only_as_its_bytes_arrive(world, api, monkeypatch):
    limited = world.controller.db.settings.model_copy(update={"template_max_mib": 1})
    monkeypatch.setattr(world.controller.db, "settings", limited)
    quarter = bytes(1 << 18)
    await upload(api, "old", quarter)
    recent = await upload(api, "recent", quarter)
    large = await api.CreateUpload(size_bytes=1 << 20, key="large")
    await api.WriteUpload(upload_id=large.id, data=quarter * 2)
    for key in ("old", "recent"):
        await api.FindUpload(key=key)
    await api.WriteUpload(upload_id=large.id, offset=1 << 19, data=quarter)
    assert (await refusal(api.FindUpload(key="old"))).reason is Reason.NOT_FOUND
    assert (await api.FindUpload(key="recent")).id == recent


async def test_an_older_worker_is_given_no_context_in_parts(world, api):
    await upload(api, "a", b"x")
    world.workers[0].protocol = 4
    await world.report()
    refused = await refusal(api.BuildTemplate(**COPYING, context_keys=["a"]))
    assert "need a worker of 0.7.0" in refused.message


async def test_an_upload_token_is_for_one_upload_and_expires(world, monkeypatch):
    api = world.caller(scopes="templates", key=new_id("key"))
    without_scope = world.caller(key=new_id("key")).IssueUploadToken(subject="one")
    assert (await refusal(without_scope)).reason is Reason.MISSING_SCOPE
    token = (await api.IssueUploadToken(subject="one")).token
    key, expiry, signature = token.split(".")
    for subject, sent in [("two", token), ("one", f"{key}.{int(expiry) + 1}.{signature}")]:
        refused = await refusal(api.RedeemUploadToken(subject=subject, token=sent))
        assert "not signed for this upload" in refused.message
    monkeypatch.setattr(limits, "UPLOAD_TOKEN_SECONDS", -1)
    late = (await api.IssueUploadToken(subject="one")).token
    assert "expired" in (await refusal(api.RedeemUploadToken(subject="one", token=late))).message
