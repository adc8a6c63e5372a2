"""Converts between plain Python values and protobuf messages, matching fields by name."""

import dataclasses
import functools
import types
import typing
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime, timedelta
from typing import Any, TypeVar

from google.protobuf.message import Message

from sandmesh import records
from sandmesh._status import error_from_status
from sandmesh.errors import InvalidArgumentError

M = TypeVar("M", bound=Message)
T = TypeVar("T")

_DURATION = "google.protobuf.Duration"
_TIMESTAMP = "google.protobuf.Timestamp"


def to_message(kind: type[M], /, **values: object) -> M:
    """Makes a message from the values that are not `None`. An error names the bad field."""
    message = kind()
    _fill(message, values, "")
    return message


def to_record(kind: type[T], message: Message, /, **given: object) -> T:
    """Makes a record from a message. `given` supplies the fields that the message lacks."""
    values = {
        name: _read_field(message, name, hint)
        for name, hint in _type_hints(typing.cast(Any, kind)).items()
        if name not in given
    }
    return kind(**values, **given)


def _fill(message: Message, values: Mapping[str, object], prefix: str) -> None:
    for name, value in values.items():
        path = f"{prefix}{name}"
        field = message.DESCRIPTOR.fields_by_name.get(name)
        if field is None:
            raise InvalidArgumentError(f"{path}: no such field", reason="UNKNOWN_FIELD", field=path)
        try:
            if value is not None:
                _assign(message, field, value, path)
        except (TypeError, ValueError, OverflowError) as error:
            cause = "it is not valid Unicode" if isinstance(error, UnicodeError) else error
            raise InvalidArgumentError(f"{path}: {cause}", field=path) from None


def _assign(message: Message, field: Any, value: Any, path: str) -> None:
    target = getattr(message, field.name)
    if field.containing_oneof and (other := message.WhichOneof(field.containing_oneof.name)):
        raise ValueError(f"give it or {other}, not both")
    if field.message_type and field.message_type.GetOptions().map_entry:
        if not isinstance(value, Mapping):
            raise TypeError(f"expected a mapping, not {type(value).__name__}")
        for key, item in value.items():
            target[_text(key)] = _text(item)
    elif field.is_repeated:
        # One string is one item, never a list of letters.
        alone = isinstance(value, str | bytes | Mapping) or not isinstance(value, Iterable)
        for index, item in enumerate([value] if alone else value):
            if field.message_type:
                _fill_message(target.add(), item, f"{path}[{index}]")
            else:
                target.append(_scalar(field, item))
    elif field.message_type:
        _fill_message(target, value, path)
    else:
        setattr(message, field.name, _scalar(field, value))


def _fill_message(target: Any, value: Any, path: str) -> None:
    target.SetInParent()
    if isinstance(value, Message):
        target.CopyFrom(value)
    elif target.DESCRIPTOR.full_name == _DURATION:
        if not isinstance(value, int | float | timedelta):
            raise TypeError(f"expected seconds or a timedelta, not {type(value).__name__}")
        target.FromTimedelta(value if isinstance(value, timedelta) else timedelta(seconds=value))
    elif target.DESCRIPTOR.full_name == _TIMESTAMP:
        if not isinstance(value, datetime) or value.tzinfo is None:
            raise TypeError("expected a datetime with a time zone")
        target.FromDatetime(value)
    elif dataclasses.is_dataclass(value):
        _fill(target, vars(value), f"{path}.")
    elif isinstance(value, Mapping):
        _fill(target, value, f"{path}.")
    else:
        raise TypeError(f"expected a {target.DESCRIPTOR.name}, not {type(value).__name__}")


def _scalar(field: Any, value: Any) -> Any:
    if field.enum_type:
        numbers = {word: number for number, word in _enum_names(field.enum_type).items()}
        if str(value).lower() not in numbers:
            raise ValueError(f"{value!r} is not one of {', '.join(numbers)}")
        return numbers[str(value).lower()]
    return _text(value) if field.type == field.TYPE_STRING else value


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"expected a string, not {type(value).__name__}")
    value.encode()
    return value


@functools.cache
def _enum_names(enum: Any) -> dict[int, str]:
    """Maps an enum's numbers to their names, in lower case and without the prefix."""
    prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
    return {value.number: value.name.removeprefix(prefix).lower() for value in enum.values[1:]}


@functools.cache
def _type_hints(kind: Any) -> dict[str, Any]:
    return typing.get_type_hints(kind)


def _read_field(message: Message, name: str, hint: Any) -> object:
    field: Any = message.DESCRIPTOR.fields_by_name[name]
    value = getattr(message, name)
    if field.message_type and field.message_type.GetOptions().map_entry:
        return dict(sorted(value.items()))
    arguments = typing.get_args(hint)
    if field.is_repeated:
        return tuple(_read_value(field, item, arguments[0]) for item in value)
    if types.NoneType in arguments:
        if field.has_presence and not message.HasField(name):
            return None
        hint = arguments[0]
    return _read_value(field, value, hint)


def _read_value(field: Any, value: Any, hint: Any) -> object:
    if field.enum_type:
        # A newer server may have values that this client has not heard of.
        return _enum_names(field.enum_type).get(value, "unknown") if value else None
    if not field.message_type:
        return value
    if field.message_type.full_name == _DURATION:
        return value.ToTimedelta().total_seconds()
    if field.message_type.full_name == _TIMESTAMP:
        return value.ToDatetime(UTC)
    if hint is records.Failure:
        return to_failure(value)
    return to_record(hint, value)


def to_failure(status: Any) -> records.Failure:
    """Makes a `Failure` from a `google.rpc.Status`."""
    return records.Failure(error_from_status(status).reason, status.message)
