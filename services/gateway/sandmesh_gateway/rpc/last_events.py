"""Makes and reads the event that ends a stream, which says how the call went."""

from typing import Any

from google.protobuf.message import Message

from sandmesh_common.errors import ServiceError
from sandmesh_common.rpc import as_service_error
from sandmesh_gateway.methods import Method


def error_event(method: Method, last: bytes, error: Exception) -> bytes:
    """Makes the event that ends a stream with an error.

    It is a copy of the last event, so that it keeps any field that says where to continue.
    """
    event: Any = method.response_type.FromString(last)
    event.error.CopyFrom(as_service_error(error, method.path).to_status())
    return bytes(event.SerializeToString())


def reason_in(method: Method, request: Message | None, last: bytes) -> str:
    """Returns `OK` or the error's reason if this event ends its stream, and otherwise ""."""
    event: Any = method.response_type.FromString(last)
    match event.WhichOneof(event.DESCRIPTOR.fields_by_name["error"].containing_oneof.name):
        case "error":
            return ServiceError.from_status(event.error).reason.name
        case "end" | "outcome" | "result":
            return "OK"
        case "started" if getattr(request, "detach", False):
            return "OK"
    return ""
