"""The routes that list, describe, tag and delete templates. A template is a name's tags."""

from pydantic import Field

from sandmesh.v1.templates_pb2 import Build, Template
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import limits, snapshots, views
from sandmesh_gateway.e2b.bodies import Body, parse, parse_query
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.errors import invalid
from sandmesh_gateway.e2b.listings import Paged, page
from sandmesh_gateway.e2b.native import NativeClient
from sandmesh_gateway.e2b.sandboxes import NO_CONTENT
from sandmesh_gateway.e2b.templates import names
from sandmesh_gateway.e2b.templates.builds import STATUSES
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply


class _Assignment(Body):
    target: str
    tags: list[str] = Field(min_length=1)


class _Removal(Body):
    name: str
    tags: list[str] = Field(min_length=1)


class _BuildFilters(Paged):
    statuses: str = ""
    tags: str = ""


async def find(account: Account, exchange: Exchange, _: str) -> Reply:
    native, paging = account.native, parse_query(Paged, exchange.query)
    found, token = list[views.Json](), paging.next_token
    while True:
        listed = await native.call("ListTemplates", page_size=paging.limit, page_token=token)
        # Images' templates and those that have lost their names have no form in E2B.
        on_page = [each.name for each in listed.templates if each.name and "/" not in each.name]
        for stem in dict.fromkeys(names.split(name)[0] for name in on_page):
            tagged = [each async for each in names.tagged(native, stem)]
            # Its tags may span pages, so it goes on the page of the first.
            if tagged and tagged[0].name in on_page:
                found.append(_view(stem, tagged))
        token = listed.next_page_token
        if found or not token:
            return page(found, token)


async def get(account: Account, _: Exchange, stem: str) -> Reply:
    tagged = await _tagged(account.native, stem)
    view = _view(stem, tagged)
    if tagged[0].name == stem:
        view["defaultBuild"] = _build_view(_build_of(tagged[0]))
    return json_reply(200, view)


async def exists(account: Account, _: Exchange, reference: str) -> Reply:
    native, (stem, tag) = account.native, names.split(reference)
    try:
        if tag is None:
            await _tagged(native, stem)
        else:
            await native.call("GetTemplate", name=await names.resolve(native, reference))
    except ServiceError as error:
        if error.reason is not Reason.NOT_FOUND or tag not in (None, names.DEFAULT_TAG):
            raise
        if (snapshot := await snapshots.named(native, stem)) is None:
            raise
        stem = snapshot.id
    return json_reply(200, {"templateID": stem, "public": False})


async def delete(account: Account, _: Exchange, reference: str) -> Reply:
    """Deletes a snapshot, or else a template with all of its tags, or the one that is named."""
    native, (stem, tag) = account.native, names.split(reference)
    if snapshot := await snapshots.named(native, reference):
        await native.call("DeleteSnapshot", snapshot_id=snapshot.id)
    elif tag is None:
        for template in await _tagged(native, stem):
            await native.call("DeleteTemplate", name=template.name)
    else:
        await native.call("DeleteTemplate", name=names.native_name(stem, tag))
    return NO_CONTENT


async def tags(account: Account, _: Exchange, reference: str) -> Reply:
    listed = [
        {
            "tag": names.tag_of(template.name),
            "buildID": names.shown_id(template.build_id),
            "createdAt": template.create_time.ToJsonString(),
        }
        for template in await _tagged(account.native, names.split(reference)[0])
    ]
    return json_reply(200, listed)


async def assign_tags(account: Account, exchange: Exchange, _: str) -> Reply:
    native, request = account.native, parse(_Assignment, await exchange.body())
    stem, new_tags = names.split(request.target)[0], list(dict.fromkeys(request.tags))
    template = await native.call(
        "TagTemplate",
        new_names=[names.native_name(stem, tag) for tag in new_tags],
        name=await names.resolve(native, request.target),
    )
    return json_reply(201, {"tags": new_tags, "buildID": names.shown_id(template.build_id)})


async def remove_tags(account: Account, exchange: Exchange, _: str) -> Reply:
    native, request = account.native, parse(_Removal, await exchange.body())
    stem, tag = names.split(request.name)
    if tag is not None:
        raise invalid("name must have no tag; give those to remove as tags")
    if names.DEFAULT_TAG in request.tags:
        raise invalid(f"the tag {names.DEFAULT_TAG!r} cannot be removed; delete the template")
    for template in await _tagged(native, stem):
        if names.tag_of(template.name) in request.tags:
            await native.call("DeleteTemplate", name=template.name)
    return NO_CONTENT


async def builds(account: Account, exchange: Exchange, stem: str) -> Reply:
    native, filters = account.native, parse_query(_BuildFilters, exchange.query)
    tagged = [each async for each in names.tagged(native, stem)]
    tags_of: dict[str, list[str]] = {}
    for template in tagged:
        tags_of.setdefault(template.build_id, []).append(names.tag_of(template.name))
    statuses = filters.statuses.split(",") if filters.statuses else STATUSES.values()
    found, token = list[views.Json](), filters.next_token
    while True:
        listed = await native.call(
            "ListBuilds", name=stem, page_size=filters.limit, page_token=token
        )
        if not (tagged or listed.builds or token):
            raise _not_found(stem)
        candidates, token = list(listed.builds), listed.next_page_token
        if not token:
            candidates += await _forgotten_builds(native, tagged)
        for build in candidates:
            own = tags_of.get(build.id, [])
            has_tag = not filters.tags or not set(own).isdisjoint(filters.tags.split(","))
            if has_tag and STATUSES[build.state] in statuses:
                found.append(_build_view(build) | {"tags": own})
        if found or not token:
            return page(found, token)


async def _forgotten_builds(native: NativeClient, tagged: list[Template]) -> list[Build]:
    """The builds that still have a tag, and are too old to have a record."""
    forgotten = []
    for build_id, template in {each.build_id: each for each in tagged if each.build_id}.items():
        try:
            await native.call("GetBuild", build_id=build_id)
        except ServiceError as error:
            if error.reason is not Reason.NOT_FOUND:
                raise
            forgotten.append(_build_of(template))
    return forgotten


async def _tagged(native: NativeClient, stem: str) -> list[Template]:
    if found := [each async for each in names.tagged(native, stem)]:
        return found
    raise _not_found(stem)


def _not_found(stem: str) -> ServiceError:
    return ServiceError(Reason.NOT_FOUND, f"there is no template {stem[:80]!r}")


def _build_of(template: Template) -> Build:
    return Build(
        id=template.build_id,
        state=Build.STATE_SUCCEEDED,
        resources=template.resources,
        create_time=template.create_time,
        end_time=template.create_time,
    )


def _build_view(build: Build) -> views.Json:
    ended = build.HasField("end_time")
    view: views.Json = {
        "buildID": names.shown_id(build.id),
        "status": STATUSES[build.state],
        "createdAt": build.create_time.ToJsonString(),
        "updatedAt": (build.end_time if ended else build.create_time).ToJsonString(),
        "cpuCount": build.resources.vcpus,
        "memoryMB": build.resources.memory_mib,
        "diskSizeMB": build.resources.disk_mib,
        "envdVersion": limits.AGENT_VERSION,
    }
    return view | ({"finishedAt": view["updatedAt"]} if ended else {})


def _view(stem: str, tagged: list[Template]) -> views.Json:
    """A template, with the size of its default tag, or else of its first."""
    times = sorted((each.create_time for each in tagged), key=lambda time: time.ToNanoseconds())
    return _build_view(_build_of(tagged[0])) | {
        "templateID": stem,
        "names": [stem],
        "aliases": [stem],
        "public": False,
        "isDefault": not tagged[0].HasField("provenance"),
        "buildStatus": "ready",
        "buildCount": len({each.build_id for each in tagged}),
        "createdAt": times[0].ToJsonString(),
        "updatedAt": times[-1].ToJsonString(),
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": 0,
    }
