"""Parses a binary request, and refuses unknown fields and unknown enum values."""

from google.protobuf.message import DecodeError, Message
from google.protobuf.unknown_fields import UnknownFieldSet

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway import limits
from sandmesh_gateway.methods import Descriptor


class ValueBudget:
    """Counts a request's values, and refuses it once there are too many."""

    def __init__(self) -> None:
        self._left = limits.MAX_REQUEST_VALUES

    @property
    def spent(self) -> int:
        return limits.MAX_REQUEST_VALUES - self._left

    def spend(self, values: int, path: str) -> None:
        self._left -= values
        if self._left < 0:
            raise ServiceError(
                Reason.LIMIT_EXCEEDED,
                f"the request holds more than {limits.MAX_REQUEST_VALUES} values",
                field=path,
            )


def join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def is_map(field: Descriptor) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def parse(request_type: type[Message], data: bytes, values: ValueBudget | None = None) -> Message:
    try:
        request = request_type.FromString(data)
    except DecodeError:
        raise ServiceError(
            Reason.MALFORMED_REQUEST,
            f"the request is not a valid {request_type.DESCRIPTOR.full_name}",
        ) from None
    _check(request, "", values or ValueBudget())
    return request


def _check(message: Message, path: str, budget: ValueBudget) -> None:
    if len(unknown := UnknownFieldSet(message)):
        number = unknown[0].field_number
        raise ServiceError(
            Reason.UNKNOWN_FIELD,
            f"{message.DESCRIPTOR.full_name} has no field {number} of this type; "
            "the client may be newer than the server",
            field=join(path, str(number)),
        )
    field: Descriptor
    for field, value in message.ListFields():
        name = join(path, field.name)
        budget.spend(len(value) if field.is_repeated else 1, name)
        if is_map(field):
            field, items = field.message_type.fields_by_name["value"], value.items()
        elif field.is_repeated:
            items = enumerate(value)
        else:
            items = [(None, value)]
        if field.message_type or field.enum_type:
            for key, item in items:
                _check_value(field, item, name if key is None else f"{name}[{key}]", budget)


def _check_value(field: Descriptor, value: Message | int, path: str, budget: ValueBudget) -> None:
    if isinstance(value, Message):
        _check(value, path, budget)
    elif value not in field.enum_type.values_by_number:
        raise ServiceError(
            Reason.INVALID_FIELD, f"{path}: {field.enum_type.name} has no value {value}", field=path
        )
