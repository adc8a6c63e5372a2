"""Every public method, read from the descriptors of the generated stubs."""

import importlib
import pkgutil
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from google.api import annotations_pb2, http_pb2
from google.protobuf import descriptor_pb2, message_factory
from google.protobuf.message import Message
from google.rpc import error_details_pb2

import sandmesh.v1
from sandmesh.v1 import handling_pb2, permissions_pb2
from sandmesh_common.errors import StartupError
from sandmesh_common.rpc import Service

# Protobuf's C and Python implementations have unrelated descriptor classes.
Descriptor = Any


class Plane(StrEnum):
    """A half of the public API. Each has its own port."""

    MANAGEMENT = "management"
    DATA = "data"


@dataclass(frozen=True, eq=False)
class Method:
    """A public RPC, with its permission, its HTTP routes and the service that answers it."""

    descriptor: Descriptor
    # `/sandmesh.v1.SandboxService/GetSandbox`.
    path: str
    permission: permissions_pb2.Permission
    handling: handling_pb2.Handling
    backend: Service
    http_rules: tuple[http_pb2.HttpRule, ...]
    request_type: type[Message]
    response_type: type[Message]
    streams: bool
    streams_requests: bool

    @property
    def carries_bytes(self) -> bool:
        """Whether its HTTP request or response is raw bytes, and not JSON."""
        return any(
            _is_http_body(self.descriptor.input_type, rule.body)
            or _is_http_body(self.descriptor.output_type, rule.response_body)
            for rule in self.http_rules
        )

    @property
    def only_reads(self) -> bool:
        """Whether it only reads metadata."""
        return self.handling.only_reads or self.permission.scope == permissions_pb2.SCOPE_READ

    @property
    def plane(self) -> Plane:
        return Plane.DATA if self.backend is Service.WORKER else Plane.MANAGEMENT


def _is_http_body(message: Descriptor, name: str) -> bool:
    kind = getattr(message.fields_by_name.get(name), "message_type", None)
    return kind is not None and kind.full_name == "google.api.HttpBody"


def public_files() -> list[Descriptor]:
    """The descriptors of the proto files in `sandmesh.v1`."""
    names = sorted(module.name for module in pkgutil.iter_modules(sandmesh.v1.__path__))
    return [
        importlib.import_module(f"sandmesh.v1.{name}").DESCRIPTOR
        for name in names
        if name.endswith("_pb2")
    ]


def load_methods(files: Iterable[Descriptor]) -> list[Method]:
    return [
        _load(method)
        for file in files
        for service in file.services_by_name.values()
        for method in service.methods
    ]


def service_names(methods: Iterable[Method], plane: Plane) -> list[str]:
    return sorted({m.descriptor.containing_service.full_name for m in methods if m.plane is plane})


def descriptor_set(files: Iterable[Descriptor]) -> descriptor_pb2.FileDescriptorSet:
    """The files, each after its imports, and the types that an error's `Any` fields hold."""
    result = descriptor_pb2.FileDescriptorSet()
    seen = set()

    def add(file: Descriptor) -> None:
        if file.name not in seen:
            seen.add(file.name)
            for dependency in file.dependencies:
                add(dependency)
            copy = result.file.add()
            file.CopyToProto(copy)
            _name_json_fields(copy.message_type, file.message_types_by_name)

    for file in (*files, error_details_pb2.DESCRIPTOR):
        add(file)
    return result


def _name_json_fields(copies: Iterable[descriptor_pb2.DescriptorProto], messages: Any) -> None:
    """Fills in each field's JSON name.

    Python's stubs leave these out, and grpcurl would then print other names than HTTP does.
    """
    for copy in copies:
        message = messages[copy.name]
        for field in copy.field:
            field.json_name = message.fields_by_name[field.name].json_name
        _name_json_fields(copy.nested_type, message.nested_types_by_name)


def _load(method: Descriptor) -> Method:
    options = method.GetOptions()
    permission = options.Extensions[permissions_pb2.permission]
    kind = permission.WhichOneof("kind")
    if kind is None or not getattr(permission, kind):
        raise StartupError(f"{method.full_name} declares no (permission); add one to its proto")
    if kind == "session" and "session_id" not in method.input_type.fields_by_name:
        raise StartupError(f"{method.full_name} needs a session_id in its request")
    error = method.output_type.fields_by_name.get("error")
    if method.server_streaming and not (error and error.containing_oneof):
        raise StartupError(f"{method.full_name} needs an `error` among its response's events")

    service = method.containing_service
    if kind == "session":
        backend = Service.WORKER
    elif service.GetOptions().Extensions[handling_pb2.backend] == handling_pb2.BACKEND_TOKENS:
        backend = Service.TOKENS
    else:
        backend = Service.CONTROLLER
    rule = options.Extensions[annotations_pb2.http]
    return Method(
        descriptor=method,
        path=f"/{service.full_name}/{method.name}",
        permission=permission,
        handling=options.Extensions[handling_pb2.handling],
        backend=backend,
        http_rules=(rule, *rule.additional_bindings) if rule.WhichOneof("pattern") else (),
        request_type=message_factory.GetMessageClass(method.input_type),
        response_type=message_factory.GetMessageClass(method.output_type),
        streams=method.server_streaming,
        streams_requests=method.client_streaming,
    )
