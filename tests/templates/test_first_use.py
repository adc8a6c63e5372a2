"""Images and built-in templates that a create builds, and their quotas, on the real controller."""

import asyncio

import pytest

from sandmesh.v1.templates_pb2 import Template
from sandmesh_common.errors import Reason
from sandmesh_controller.templates import limits
from tests.controller.fleets import create_on, share_a_store, silence
from tests.controller.world import refusal, until
from tests.support import databases
from tests.templates.fake_builds import api, backend, world
from tests.templates.images import digest_of

__all__ = ["api", "backend", "world"]

PYTHON = "docker.io/library/python:3.12"
DOCKER = digest_of(b"docker")
WAIT = {"seconds": 60}


@pytest.fixture
def builder(world):
    return world.caller(scopes="read write exec templates")


async def create(caller, request_id="", **sandbox):
    call = caller.CreateSandbox(sandbox=sandbox, wait=WAIT, request_id=request_id)
    return await caller.result(call)


async def building(call):
    """The id of the build that a call is told to wait for."""
    error = await refusal(call)
    assert error.reason is Reason.TEMPLATE_BUILDING, error.message
    return error.metadata["build_id"]


async def offer_docker(world):
    for worker in world.workers:
        worker.unbuilt_templates = [Template(name="docker", resources={"memory_mib": 1024})]
        worker.recipes = {"docker": "docker-0123"}
    await world.report()


async def finish_docker(world, worker):
    """As a worker does: it reports the template, and then ends its build."""
    worker.unbuilt_templates = []
    worker.templates.append(Template(name="docker", digest=DOCKER, resources={"memory_mib": 1024}))
    await world.report()
    world.builds.may_finish.set()


@databases.on_both
async def test_many_creates_of_an_image_share_one_build_and_later_ones_need_none(world, builder):
    spellings = ["python:3.12", "library/python:3.12", PYTHON] * 3
    boxes = await asyncio.gather(*(create(builder, image=each) for each in spellings))
    boxes.append(await create(world.caller(scopes="write"), image="python:3.12"))

    assert [order.spec.image for order in world.builds.orders] == [PYTHON]
    assert {(box.template, box.template_digest) for box in boxes} == {
        (PYTHON, digest_of(PYTHON.encode()))
    }
    assert len({box.id for box in boxes}) == len(boxes)
    other = world.caller(project="prj_b")
    assert (await refusal(create(other, image=PYTHON))).reason is Reason.MISSING_SCOPE


@pytest.mark.parametrize("request_id", ["mine", ""])
async def test_a_repeat_gets_its_builds_own_error_and_a_new_request_builds_again(
    world, builder, request_id
):
    def ask():
        return builder.CreateSandbox(sandbox={"image": "failing"}, request_id=request_id)

    world.builds.may_finish.clear()
    build_id = await building(ask())
    assert await building(ask()) == build_id
    world.builds.may_finish.set()
    assert [event async for event in builder.ReadBuildLog(build_id=build_id)][-1].HasField("end")

    error = await refusal(ask())
    assert (error.reason, error.message) == (Reason.BUILD_FAILED, "it failed")
    again = await refusal(create(builder, image="failing"))
    assert error.metadata["build_id"] == build_id != again.metadata["build_id"]
    assert not (await builder.ListSandboxes()).sandboxes


async def test_a_refresh_builds_once_with_its_login_and_moves_the_name(world, builder):
    old = await create(builder, image="python")
    world.builds.pushed = "later"
    pull = {"refresh": True, "username": "me", "password": "secret"}
    new, repeat = [await create(builder, "one", image="python", pull=pull) for _ in "12"]

    assert (new.id, len(world.builds.orders)) == (repeat.id, 2)
    (login,) = world.builds.orders[-1].spec.registry_logins
    assert (login.registry, login.username, login.password) == ("docker.io", "me", "secret")
    prepared = await builder.PrepareTemplate(image="python:latest")
    assert old.template_digest != new.template_digest == prepared.digest
    assert not new.HasField("pull")
    await builder.result(builder.BuildTemplate(name="x", dockerfile=f"FROM {prepared.name}"))
    assert not world.builds.orders[-1].templates


async def test_a_create_that_would_be_refused_starts_no_build(world, builder):
    for sandbox, field in (
        ({"image": "No/Such"}, "sandbox.image"),
        ({"image": "a", "template": "base"}, "sandbox.image"),
        ({"pull": {"refresh": True}}, "sandbox.pull"),
        ({"image": "a", "pull": {"password": "only"}}, "sandbox.pull.username"),
        ({"image": "a", "env": {"a=b": ""}}, "sandbox.env"),
    ):
        assert (await refusal(create(builder, **sandbox))).field.startswith(field)
    assert "--image" in (await refusal(create(builder, template="python:3.12"))).message
    await builder.SetTemplateRestriction(enforced=True)
    assert (await refusal(create(builder, image="a"))).reason is Reason.TEMPLATE_NOT_ALLOWED
    assert not world.builds.orders


@databases.on_both
async def test_builds_over_the_quota_wait_in_order_and_outlive_the_controller(world, builder):
    await builder.UpdateQuota(project_id="a", quota={"limits": {"builds": 1}})
    world.builds.may_finish.clear()
    ids = [await building(builder.PrepareTemplate(image=name)) for name in "abcd"]
    used = (await builder.GetQuota()).used
    assert (used.builds, used.memory_mib) == (1, 512)
    explicit = await refusal(builder.BuildTemplate(name="x", image="x"))
    assert "quota of builds is 1" in explicit.message
    await builder.CancelBuild(build_id=ids.pop(2))
    log = builder.ReadBuildLog(build_id=ids[-1])
    assert (await log.read()).HasField("heartbeat")
    log.cancel()

    await world.restart()
    world.builds.may_finish.set()
    await create(builder, image="d")
    assert list(dict.fromkeys(order.build_id for order in world.builds.orders)) == ids


async def test_a_build_waits_for_room_only_behind_another_or_when_asked_to(world, builder):
    world.worker.capacity.memory_mib = 512
    await world.report()
    box = await builder.create()
    assert (await refusal(create(builder, image="a"))).reason is Reason.NO_CAPACITY
    world.builds.may_finish.clear()
    await building(builder.CreateSandbox(sandbox={"image": "a"}, capacity_timeout=WAIT))
    await building(builder.PrepareTemplate(image="b"))

    await builder.do("delete", box)
    await until(lambda: world.builds.orders)
    world.builds.may_finish.set()
    assert (await builder.PrepareTemplate(image="b", wait=WAIT)).digest


async def test_a_create_that_joins_a_queued_build_keeps_its_own_wait_for_room(world, builder):
    world.worker.capacity.memory_mib = 512
    await world.report()
    box = await builder.create()
    await building(builder.CreateSandbox(sandbox={"image": "a"}, capacity_timeout=WAIT))
    patient = {"sandbox": {"image": "a"}, "capacity_timeout": {"seconds": 600}, "request_id": "b"}
    build_id = await building(builder.CreateSandbox(**patient))
    await world.jump(WAIT["seconds"] + 1)
    assert await building(builder.CreateSandbox(**patient, wait={"seconds": 1})) == build_id

    await builder.do("delete", box)
    assert (await builder.result(builder.CreateSandbox(**patient, wait=WAIT))).template_digest


async def test_a_queued_build_ends_when_its_turn_is_too_long_in_coming(world, builder):
    world.worker.problem = "it is a test"
    await world.report()
    await building(builder.PrepareTemplate(image="a"))
    await world.jump(limits.MAX_QUEUED_SECONDS - 100)
    await building(builder.PrepareTemplate(image="a", request_id="late"))
    await world.jump(101)
    error = await refusal(builder.PrepareTemplate(image="a", request_id="late", wait=WAIT))
    assert error.reason is Reason.DEADLINE_EXCEEDED


async def test_templates_names_and_uploads_have_quotas_with_defaults(world, builder):
    defaults = (await builder.GetQuota()).limits
    assert min(defaults.templates, defaults.template_names) >= 3000
    await builder.PrepareTemplate(image="a", wait=WAIT)
    await builder.CreateUpload(size_bytes=1)
    for name, call in (
        ("templates", lambda: builder.PrepareTemplate(image="b")),
        ("template_names", lambda: builder.BuildTemplate(name="b", image="a")),
        ("uploads", lambda: builder.CreateUpload(size_bytes=1)),
    ):
        quota = await builder.UpdateQuota(project_id="a", quota={"limits": {name: 1}})
        assert getattr(quota.used, name) == 1
        assert f"quota of {name} is 1" in (await refusal(call())).message
        mask = {"paths": [f"limits.{name}"]}
        assert (await builder.UpdateQuota(project_id="a", update_mask=mask)).limits == defaults


async def test_an_unbuilt_built_in_is_listed_and_built_once_for_all_projects(world, api):
    await offer_docker(world)
    listed = [(each.name, bool(each.digest)) for each in (await api.ListTemplates()).templates]
    assert listed == [("base", True), ("docker", False)]
    world.builds.may_finish.clear()
    other = world.caller(project="prj_b", scopes="write")
    build_id = await building(other.CreateSandbox(sandbox={"template": "docker"}))
    for call in (
        api.CreateSandbox(sandbox={"template": "docker"}),
        api.PrepareTemplate(name="docker"),
        api.BuildTemplate(name="app", dockerfile="FROM docker"),
    ):
        assert await building(call) == build_id
    assert (await refusal(api.CancelBuild(build_id=build_id))).reason is Reason.PERMISSION_DENIED
    waiting = asyncio.create_task(create(other, template="docker"))

    await finish_docker(world, world.worker)
    box = await waiting
    assert (box.template_digest, box.resources.memory_mib) == (DOCKER, 1024)
    assert [order.built_in for order in world.builds.orders] == [True]
    assert (await api.GetQuota()).used.templates == 0
    for origin, templates in (("docker", {"docker": DOCKER}), ("docker:latest", {})):
        await api.result(api.BuildTemplate(name="app", dockerfile=f"FROM {origin}"))
        assert dict(world.builds.orders[-1].templates) == templates


@pytest.mark.parametrize("index", [0, 1])
async def test_a_build_on_a_built_in_goes_to_the_worker_that_has_it(world, api, index):
    await world.add_worker()
    await offer_docker(world)
    await finish_docker(world, holder := world.workers[index])
    await api.result(api.BuildTemplate(name="app", dockerfile="FROM docker"))
    assert await api.create(template="app") in holder.vms()


async def test_a_projects_own_template_hides_the_built_in_of_its_name(world, api):
    await offer_docker(world)
    own = await api.result(api.BuildTemplate(name="docker", image="mine"))
    assert (await create(api, template="docker")).template_digest == own.digest
    assert [each.name for each in (await api.ListTemplates()).templates] == ["base", "docker"]
    await api.DeleteTemplate(name="docker")
    assert not (await api.GetTemplate(name="docker")).digest


@pytest.mark.parametrize("shared", [True, False])
async def test_a_built_in_is_built_again_only_where_no_bucket_has_it(world, api, shared):
    await (share_a_store(world, 2) if shared else world.add_worker())
    first, second = world.workers
    await offer_docker(world)
    world.builds.may_finish.clear()
    build_id = await building(api.PrepareTemplate(name="docker"))
    await finish_docker(world, first)
    assert [event async for event in api.ReadBuildLog(build_id=build_id)][-1].HasField("end")
    assert await api.create(template="docker") in first.vms()

    await api.CordonWorker(worker_id=first.id)
    if shared:
        await world.lose(first)
        box = await api.create(template="docker")
        assert second.machines[box].start.template_digest == DOCKER
    else:
        world.builds.may_finish.clear()
        again = await building(api.create(template="docker"))
        assert await building(create_on(world, second, template="docker")) == again != build_id
        assert await create_on(world, first, template="docker") in first.vms()


@databases.on_both
async def test_a_built_in_that_waits_for_one_worker_holds_up_no_other_create(world, api):
    await world.add_worker()
    first, second = world.workers
    await offer_docker(world)
    world.builds.may_finish.clear()
    await silence(world, first)
    operator = world.caller()
    operator.principal.operator = True
    pinned = {"template": "docker"}
    waiting = await building(
        operator.CreateSandbox(sandbox=pinned, worker_id=first.id, capacity_timeout=WAIT)
    )
    assert await building(api.create(template="docker")) != waiting
    await finish_docker(world, second)
    assert await api.create(template="docker") in second.vms()


async def cache_docker(world):
    """As on a node image: every worker has the disk, and none has booted it."""
    await offer_docker(world)
    for worker in world.workers:
        worker.unbooted_templates = ["docker"]
        await finish_docker(world, worker)


async def test_prepare_waits_for_a_boot_on_each_worker_that_lacks_one(world, api):
    for _ in range(3):
        await world.add_worker()
    first, second, booted, cordoned = world.workers
    await cache_docker(world)
    booted.unbooted_templates = []
    await world.report()
    await api.CordonWorker(worker_id=cordoned.id)
    world.builds.may_finish.clear()

    await building(api.PrepareTemplate(name="docker", request_id="same"))
    await until(lambda: len(world.builds.orders) == 2)
    await building(api.PrepareTemplate(name="docker"))
    world.builds.may_finish.set()
    assert (await api.PrepareTemplate(name="docker", request_id="same", wait=WAIT)).digest == DOCKER

    first.unbooted_templates = second.unbooted_templates = []
    await world.report()
    assert (await api.PrepareTemplate(name="docker")).digest == DOCKER
    asked = sorted((order.only_worker_id, order.built_in) for order in world.builds.orders)
    assert asked == sorted([(first.id, True), (second.id, True)])


async def test_prepare_fails_for_lack_of_room_only_if_no_worker_has_any(world, api):
    await world.add_worker()
    first, second = world.workers
    first.available_disk_mib = second.available_disk_mib = 1
    await cache_docker(world)
    assert (await refusal(api.PrepareTemplate(name="docker"))).reason is Reason.DISK_FULL

    second.available_disk_mib = 1 << 20
    await world.report()
    await api.PrepareTemplate(name="docker", wait=WAIT)
    assert [order.only_worker_id for order in world.builds.orders] == [second.id]


async def test_pages_have_each_name_then_each_unnamed_digest_once(world, api):
    for name, image in (("a", "1"), ("a", "2"), ("a", "3"), ("c", "3"), ("z", "4")):
        await api.result(api.BuildTemplate(name=name, image=image))
    seen, token = [], ""
    while True:
        page = await api.ListTemplates(page_size=1, page_token=token)
        seen += [each.name or each.digest for each in page.templates]
        if not (token := page.next_page_token):
            break
    assert seen == ["a", "base", "c", "z", *sorted(map(digest_of, (b"1", b"2")))]
