"""Checks a request to build, and fills in its effective values."""

import contextlib
import re
from collections.abc import Collection, Iterator

from sandmesh.dockerignore import MAX_IGNORE_BYTES
from sandmesh.v1.templates_pb2 import BuildTemplateRequest, CheckDockerfileRequest, StartCommand
from sandmesh_common import fields
from sandmesh_common.dockerfile.errors import DockerfileError
from sandmesh_common.dockerfile.parser import MAX_DOCKERFILE_BYTES
from sandmesh_common.dockerfile.references import parse_reference, parse_registry
from sandmesh_common.dockerfile.stages import Plan, make_plan
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.resources import sizes, views
from sandmesh_controller.templates import limits, names

_READY_PATH = re.compile(rf"/[!-~]{{0,{limits.MAX_READY_PATH_LENGTH}}}")
_OF_DOCKERFILES = (
    *("context_upload_id", "context_keys", "dockerignore"),
    *("build_args", "target", "secrets", "no_cache_from_line"),
)


def checked(request: BuildTemplateRequest) -> BuildTemplateRequest:
    """Returns a checked copy of the request, with every default but the size filled in."""
    spec = BuildTemplateRequest()
    spec.CopyFrom(request)
    spec.ClearField("wait")
    spec.name = names.checked_name(spec.name, "name")
    spec.extra_names[:] = names.checked_names(spec.extra_names, "extra_names")
    source = spec.WhichOneof("source")
    if source is None or not getattr(spec, source):
        problem = "is required, unless image, archive_upload_id or sandbox_id is given"
        raise fields.invalid(source or "dockerfile", "is empty" if source else problem)
    for field in _OF_DOCKERFILES:
        if getattr(spec, field) and source != "dockerfile":
            raise fields.invalid(field, "is only for a Dockerfile")
    fields.check_size(spec.dockerignore.encode(), MAX_IGNORE_BYTES, "bytes", "dockerignore")
    fields.check_size(spec.context_keys, limits.MAX_CONTEXT_PARTS, "keys", "context_keys")
    if spec.context_keys and spec.context_upload_id:
        raise fields.invalid("context_keys", "cannot be given with context_upload_id")
    fields.check_range(spec.no_cache_from_line, 0, MAX_DOCKERFILE_BYTES, "no_cache_from_line")
    _check_secrets(spec)
    with _as_field("image"):
        own_registry = parse_reference(spec.image).registry if spec.image else ""
    _check_logins(spec, own_registry)
    sizes.checked(spec.resources, "resources")
    if spec.HasField("start"):
        _check_start(spec.start)
    if not spec.HasField("timeout"):
        spec.timeout.CopyFrom(views.duration(limits.DEFAULT_BUILD_SECONDS))
    fields.seconds(spec.timeout, 1, limits.MAX_BUILD_SECONDS, "timeout")
    return spec


def plan_of(spec: BuildTemplateRequest) -> Plan | None:
    """The plan of the request's Dockerfile, if it has one."""
    if not spec.dockerfile:
        return None
    return checked_plan(spec, {secret.id for secret in spec.secrets})


def checked_plan(
    request: BuildTemplateRequest | CheckDockerfileRequest, secret_ids: Collection[str]
) -> Plan:
    """Plans a Dockerfile, or raises all of its mistakes."""
    fields.check_size(request.dockerfile.encode(), MAX_DOCKERFILE_BYTES, "bytes", "dockerfile")
    fields.check_env(request.build_args, "build_args")
    plan = make_plan(request.dockerfile, request.build_args, request.target, secret_ids)
    try:
        plan.problems.raise_any()
    except DockerfileError as error:
        raise ServiceError(Reason.INVALID_DOCKERFILE, str(error), field="dockerfile") from None
    return plan


def check_image_name(name: str, line: int) -> None:
    try:
        parse_reference(name)
    except ValueError as error:
        message = str(DockerfileError(line, f"there is no such template, and {error}"))
        raise ServiceError(Reason.INVALID_DOCKERFILE, message, field="dockerfile") from None


def _check_logins(spec: BuildTemplateRequest, own_registry: str) -> None:
    fields.check_size(spec.registry_logins, limits.MAX_REGISTRY_LOGINS, "logins", "registry_logins")
    for index, login in enumerate(spec.registry_logins):
        field = f"registry_logins[{index}]"
        with _as_field(f"{field}.registry"):
            login.registry = parse_registry(login.registry or own_registry)
        if not login.username or ":" in login.username:
            raise fields.invalid(f"{field}.username", "is required, and must have no ':'")
        for name in ("username", "password"):
            text = getattr(login, name)
            fields.check_size(text, limits.MAX_LOGIN_LENGTH, "characters", f"{field}.{name}")


def _check_secrets(spec: BuildTemplateRequest) -> None:
    fields.check_size(spec.secrets, limits.MAX_BUILD_SECRETS, "secrets", "secrets")
    values = b"".join(secret.value for secret in spec.secrets)
    fields.check_size(values, limits.MAX_BUILD_SECRET_BYTES, "bytes", "secrets")
    ids = [secret.id for secret in spec.secrets]
    for index, name in enumerate(ids):
        field = f"secrets[{index}].id"
        fields.check_size(name, limits.MAX_BUILD_SECRET_ID_LENGTH, "characters", field)
        if not name or not name.isprintable() or name in ids[:index]:
            raise fields.invalid(field, "must be printable, and neither empty nor repeated")


def _check_start(start: StartCommand) -> None:
    fields.check_size(start.SerializeToString(), limits.MAX_START_BYTES, "bytes", "start")
    for name in ("argv", "ready_argv"):
        argv = getattr(start, name)
        if argv and (not argv[0] or any("\0" in word for word in argv)):
            raise fields.invalid(f"start.{name}", "must name a program, and have no NUL")
    fields.check_range(start.ready_port, 1 if start.ready_path else 0, 65535, "start.ready_port")
    if start.ready_path and not _READY_PATH.fullmatch(start.ready_path):
        raise fields.invalid("start.ready_path", "must be a URL's path, such as /health")
    if not start.HasField("ready_timeout"):
        start.ready_timeout.CopyFrom(views.duration(limits.DEFAULT_READY_SECONDS))
    fields.seconds(start.ready_timeout, 1, limits.MAX_READY_SECONDS, "start.ready_timeout")


@contextlib.contextmanager
def _as_field(field: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise fields.invalid(field, f"is not valid: {error}") from None
