"""The routes that reserve a template's build, begin it, and tell how it goes."""

from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field

from sandmesh.v1 import templates_pb2 as pb
from sandmesh.v1.permissions_pb2 import SCOPE_POLICY
from sandmesh.v1.sandboxes_pb2 import Resources
from sandmesh_common.dockerfile.references import Reference, parse_reference
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import as_uuid, from_uuid
from sandmesh_gateway.e2b import limits, network, views
from sandmesh_gateway.e2b.bodies import Body, Count, parse, parse_query
from sandmesh_gateway.e2b.credentials import Account
from sandmesh_gateway.e2b.errors import invalid, unsupported
from sandmesh_gateway.e2b.native import NativeClient
from sandmesh_gateway.e2b.templates import logs, names
from sandmesh_gateway.e2b.templates.dockerfile import Steps, Translation
from sandmesh_gateway.e2b.templates.start_commands import start_of
from sandmesh_gateway.http.exchange import Exchange
from sandmesh_gateway.http.replies import Reply, json_reply

STATUSES = {
    pb.Build.STATE_RESERVED: "waiting",
    pb.Build.STATE_RUNNING: "building",
    pb.Build.STATE_SUCCEEDED: "ready",
    pb.Build.STATE_FAILED: "error",
}
# The builder's default. Ours has the same tools but a compiler, and needs no registry.
_BASE_IMAGE = parse_reference("e2bdev/base")


class _NewBuild(Body):
    name: str = ""
    # What older clients call the name.
    alias: str = ""
    tags: list[str] | None = None
    cpu_count: Count | None = None
    memory_mb: Count | None = Field(None, alias="memoryMB")
    min_free_disk_mb: Annotated[int, Field(ge=0, lt=2**30)] | None = None
    max_cpu_count: Any = None
    max_memory_mb: Any = Field(None, alias="maxMemoryMB")


class _Login(Body):
    # A cloud's login has other fields, and is refused by its type.
    model_config = ConfigDict(extra="ignore")

    type: str
    username: str = ""
    password: str = ""


class Source(Body):
    """The body of the request that begins a build."""

    from_image: str = ""
    from_template: str = ""
    from_image_registry: _Login | None = None
    steps: Steps = Field(default_factory=list)
    force: bool | None = None
    start_cmd: str | None = None
    ready_cmd: str | None = None


class _Progress(Body):
    logs_offset: Count = 0
    limit: Annotated[int, Field(ge=1, le=limits.MAX_LOG_ENTRIES)] = limits.MAX_LOG_ENTRIES
    # Every entry is `info`.
    level: Literal["debug", "info"] = "info"


async def reserve(account: Account, exchange: Exchange, _: str) -> Reply:
    new = parse(_NewBuild, await exchange.body())
    new.refuse("max_cpu_count", "max_memory_mb")
    stem, own_tag = names.split(new.name or new.alias)
    given = [*([] if own_tag is None else [own_tag]), *(new.tags or ())]
    tags = list(dict.fromkeys(given)) or [names.DEFAULT_TAG]
    first, *others = (names.native_name(stem, tag) for tag in tags)
    size = Resources(vcpus=new.cpu_count, memory_mib=new.memory_mb)
    if new.min_free_disk_mb:
        wanted = round(new.min_free_disk_mb / limits.FREE_DISK_SHARE)
        size.disk_mib = max(wanted, limits.LEAST_BUILD_DISK_MIB)
    build = await account.native.call(
        "ReserveBuild", name=first, extra_names=others, resources=size
    )
    view = {"templateID": stem, "buildID": as_uuid(build.id), "public": False, "tags": tags}
    return json_reply(202, view | {"names": [stem], "aliases": [stem]})


async def begin(account: Account, exchange: Exchange, build_id: str) -> Reply:
    native, source = account.native, parse(Source, await exchange.body())
    build = await native.call("GetBuild", build_id=from_uuid("bld", build_id))
    image, parent = _image_of(source), None
    if image is None or image == _BASE_IMAGE:
        parent = await _template(native, source.from_template or "base")
    request = request_of(source, parent, may_write_policy=account.has_scope(SCOPE_POLICY))
    request.name, *others = build.names
    request.extra_names.extend(others)
    inherited_mib = parent.resources.memory_mib if parent else 0
    request.resources.memory_mib = max(inherited_mib, limits.DEFAULT_BUILD_MEMORY_MIB)
    request.resources.MergeFrom(build.resources)
    request.build_id, request.request_id = build.id, f"e2b-{build.id}"
    try:
        await native.call("BuildTemplate", wait={}, **_fields(request))
    except ServiceError as error:
        raise _refusal(error, source) from None
    return Reply(202)


def request_of(
    source: Source, parent: pb.Template | None, *, may_write_policy: bool
) -> pb.BuildTemplateRequest:
    """Translates a build's source. `parent` is the template that it starts from, if it does."""
    image = None if parent else _image_of(source)
    policy = network.policy_of(network.Egress(), None, may_write=may_write_policy)
    origin = parent.digest if parent else str(image)
    translation = Translation(origin, parent, has_internet=policy is not None)
    for step in source.steps:
        translation.add(step)
    request = translation.finish()
    request.no_cache = bool(source.force)
    if policy is not None:
        request.network_policy.CopyFrom(policy)
    if start := start_of(source.start_cmd or "", source.ready_cmd or "", translation.variables):
        request.start.CopyFrom(start)
    if image and (login := source.from_image_registry):
        if login.type != "registry":
            raise unsupported(
                f"a registry login of the type {login.type[:20]!r}",
                "give `from_image` the username and the token that the cloud's own tool prints",
            )
        request.registry_logins.add(
            registry=image.registry, username=login.username, password=login.password
        )
    return request


async def status(account: Account, exchange: Exchange, build_id: str) -> Reply:
    native, progress = account.native, parse_query(_Progress, exchange.query)
    # First, so that the log of a build that has ended is whole.
    build = await native.call("GetBuild", build_id=from_uuid("bld", build_id))
    entries = []
    if build.state != pb.Build.STATE_RESERVED:
        entries = await logs.read(native, build.id, progress.logs_offset, progress.limit)
    view: views.Json = {
        "templateID": names.split(build.names[0])[0],
        "buildID": as_uuid(build.id),
        "status": STATUSES[build.state],
        "logEntries": entries,
        "logs": [entry["message"] for entry in entries],
    }
    if build.HasField("failure"):
        error = ServiceError.from_status(build.failure)
        view["reason"] = {"message": logs.in_steps(error.message), "step": logs.failed_step(error)}
    return json_reply(200, view)


def _image_of(source: Source) -> Reference | None:
    if bool(source.from_image) == bool(source.from_template):
        raise invalid("give either fromImage or fromTemplate")
    try:
        return parse_reference(source.from_image) if source.from_image else None
    except ValueError as error:
        raise invalid(f"fromImage is not valid: {error}") from None


async def _template(native: NativeClient, reference: str) -> pb.Template:
    """Finds a template, and waits if it is a built-in one that has yet to be built."""
    name = await names.resolve(native, reference)
    # Not prepared if it is built, since that would wait for a boot that the build may not use.
    template: pb.Template = await native.call("GetTemplate", name=name)
    while not template.digest:
        try:
            template = await native.call("PrepareTemplate", name=name)
        except ServiceError as error:
            if error.reason is not Reason.TEMPLATE_BUILDING:
                raise
    return template


def _fields(request: pb.BuildTemplateRequest) -> dict[str, object]:
    return {field.name: value for field, value in request.ListFields()}


def _refusal(error: ServiceError, source: Source) -> ServiceError:
    """A native refusal of a build, in E2B's terms."""
    message = logs.in_steps(error.message)
    if error.field == "context_keys":
        numbered = enumerate(source.steps, start=1)
        using = (
            number for number, step in numbered if step.files_hash and step.files_hash in message
        )
        message = "".join(f"step {number}: " for number in islice(using, 1)) + message
    if error.reason is Reason.QUOTA_EXCEEDED and "quota of builds" in message:
        # Clients look for these words, and then wait their turn.
        message = f"the maximum number of concurrent builds is reached: {message}"
    return ServiceError(error.reason, message, retry_after=error.retry_after)
