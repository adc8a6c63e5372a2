"""Extracts the ids and names of the resources that a call named or made.

The audit log takes nothing else from a call's messages.
"""

import functools
import re
from typing import Any

from google.longrunning.operations_pb2 import Operation
from google.protobuf.message import Message

from sandmesh.v1.operations_pb2 import OperationMetadata
from sandmesh_common.ids import from_dns_label
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_gateway.methods import Descriptor, Method

_ID = re.compile(r"(?:operations/)?[a-z]{2,8}_[0-9a-hjkmnp-tv-z]{26}")
_NAME = re.compile(r"[\w.:@/+-]{1,200}", re.ASCII)
_NAMING_FIELDS = ("name", "username", "template", "snapshot")

Resources = dict[str, str]


def of_request(request: Message, *, succeeded: bool) -> Resources:
    """The resources that a request names.

    From a call that failed it takes only ids, since the cause may be a secret in the wrong field.
    """
    pattern = _NAME if succeeded else _ID
    return {key: value for key, value in _named_in(request).items() if pattern.fullmatch(value)}


def of_response(method: Method, answer: bytes) -> Resources:
    """The resource ids in a response. They replace any alias that the request used."""
    if not _paths(method.descriptor.output_type):
        # A list, which may be long, and so is not parsed.
        return {}
    response = method.response_type.FromString(answer)
    if not isinstance(response, Operation):
        return {key: value for key, value in _named_in(response).items() if _ID.fullmatch(value)}
    metadata = OperationMetadata()
    response.metadata.Unpack(metadata)
    found = {
        "operation": response.name,
        "sandbox_id": metadata.sandbox_id,
        "build_id": metadata.build_id,
        "child_ids": ",".join(metadata.child_ids),
    }
    return {key: value for key, value in found.items() if value}


def of_data_call(method: Method, request: Message, response: bytes | None) -> Resources:
    """The process that a call on the data plane names or starts. Its token says the rest."""
    process_id = getattr(request, "process_id", "")
    if response is not None and method.handling.audit_each_call:
        process_id = of_response(method, response).get("process_id", "")
    return {"process_id": process_id} if _ID.fullmatch(process_id) else {}


def of_attachment(attachment: Attachment) -> Resources:
    """The resources that an attachment token covers."""
    names = ("sandbox_id", "session_id", "process_id", "port")
    return {name: str(value) for name in names if (value := getattr(attachment, name))}


def _named_in(message: Message) -> Resources:
    found = {}
    for key, path in _paths(message.DESCRIPTOR):
        value: Any = functools.reduce(getattr, path, message)
        if value:
            found[key] = from_dns_label(value)
    return found


@functools.cache
def _paths(kind: Descriptor, depth: int = 0) -> list[tuple[str, tuple[str, ...]]]:
    """The key and the path of each naming field of a message, and of the messages in it."""
    paths = []
    for field in kind.fields:
        if field.is_repeated:
            continue
        if field.message_type and not depth:
            inner = _paths(field.message_type, 1)
            paths += [(key, (field.name, *path)) for key, path in inner]
        elif field.type == field.TYPE_STRING and field.name != "request_id":
            if field.name == "id":
                noun = re.sub(r"(?<!^)(?=[A-Z])", "_", kind.name).lower()
                paths.append((f"{noun}_id", ("id",)))
            elif field.name.endswith("_id") or field.name in _NAMING_FIELDS:
                paths.append((field.name, (field.name,)))
    return paths
