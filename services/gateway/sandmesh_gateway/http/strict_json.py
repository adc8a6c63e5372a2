"""Checks an HTTP request's body and query, since the transcoder drops what it does not know.

No message quotes a value, which may be a secret.
"""

import difflib
import json
import re
from collections.abc import Mapping
from typing import Any, NoReturn
from urllib.parse import parse_qsl, unquote

from google.protobuf import json_format, message_factory

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.http.routes import Route
from sandmesh_gateway.methods import Descriptor
from sandmesh_gateway.rpc.strict_binary import ValueBudget, is_map, join

_BASE64 = re.compile(r"[\w+/-]*={0,2}", re.ASCII)
_FIELD_MASK = "google.protobuf.FieldMask"
# Messages that JSON writes as one string.
_TEXTUAL = {
    "google.protobuf.Duration": 'seconds with an "s", such as "90s" or "0.5s"',
    "google.protobuf.Timestamp": 'a time such as "2030-01-31T12:00:00Z"',
    _FIELD_MASK: "field names joined by commas",
}


def check_request(
    route: Route,
    variables: Mapping[str, str],
    query: str,
    body: bytes,
    values: ValueBudget | None = None,
) -> None:
    values = values or ValueBudget()
    request = route.method.descriptor.input_type
    try:
        in_path = {name: unquote(value, errors="strict") for name, value in variables.items()}
        parameters = parse_qsl(query, keep_blank_values=True, errors="strict")
    except UnicodeDecodeError:
        raise ServiceError(Reason.MALFORMED_REQUEST, "the URL is not valid UTF-8") from None
    document = _parse(body)
    given: dict[str, object] = {}
    if route.body == "*":
        _check_message(request, document, "", values, given)
    elif route.body:
        field = request.fields_by_name[route.body]
        _check_message(field.message_type, document, field.name, values, given)
    elif document:
        raise ServiceError(
            Reason.MALFORMED_REQUEST, "this route takes query parameters, and no body"
        )
    for name, value in in_path.items():
        if given.setdefault(name, value) != value:
            _refuse(name, "differs from the one in the path")
    for name, value in parameters:
        _check_parameter(request, name, value, given)


def is_textual(field: Descriptor) -> bool:
    """Whether a value of the field is one JSON scalar, and so can be a query parameter."""
    return not field.message_type or field.message_type.full_name in _TEXTUAL


def _parse(body: bytes) -> dict[str, Any]:
    if not body.strip():
        return {}
    try:
        document = json.loads(body.decode(), object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        problem = f"is not valid JSON: {error.msg}, at line {error.lineno} column {error.colno}"
    except UnicodeDecodeError:
        problem = "is not valid UTF-8"
    except (ValueError, RecursionError):
        problem = "has a number that is too long, or is nested too deeply"
    else:
        if isinstance(document, dict):
            return document
        problem = "must be a JSON object"
    raise ServiceError(Reason.MALFORMED_REQUEST, f"the body {problem}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members: dict[str, Any] = {}
    for name, value in pairs:
        if name in members:
            _refuse(_printable(name), "is given twice")
        members[name] = value
    return members


def _printable(name: str) -> str:
    return name[:100] if name.isprintable() else ascii(name[:100])


def _refuse(path: str, problem: str) -> NoReturn:
    raise ServiceError(Reason.INVALID_FIELD, f"{path} {problem}", field=path)


def _find_field(message: Descriptor, name: str, path: str, what: str) -> Descriptor:
    if field := message.fields_by_camelcase_name.get(name) or message.fields_by_name.get(name):
        return field
    name = _printable(name)
    known = [field.json_name for field in message.fields]
    close = difflib.get_close_matches(name, known, n=1)
    hint = f"did you mean {close[0]}?" if close else f"it has {', '.join(known) or 'none'}"
    raise ServiceError(
        Reason.UNKNOWN_FIELD,
        f'unknown {what} "{name}" in {message.name}; {hint}',
        field=join(path, name),
    )


def _check_message(
    message: Descriptor, document: object, path: str, budget: ValueBudget, given: dict[str, object]
) -> None:
    if not isinstance(document, dict):
        _refuse(path, "must be an object")
    budget.spend(len(document), path)
    chosen: dict[str, str] = {}
    for name, value in document.items():
        field = _find_field(message, name, path, "field")
        field_path = join(path, field.name)
        if value is None:
            continue
        if field_path in given:
            _refuse(field_path, "is given twice")
        given[field_path] = value
        oneof = field.containing_oneof
        if oneof and (other := chosen.setdefault(oneof.name, name)) != name:
            _refuse(field_path, f"cannot be given together with {other}")
        for item_field, item, item_path in _items(field, value, field_path, budget):
            if is_textual(item_field):
                _check_scalar(item_field, item, item_path)
            else:
                _check_message(item_field.message_type, item, item_path, budget, given)


def _items(
    field: Descriptor, value: object, path: str, budget: ValueBudget
) -> list[tuple[Descriptor, object, str]]:
    if not field.is_repeated:
        return [(field, value, path)]
    if not is_map(field):
        if not isinstance(value, list):
            _refuse(path, "must be a list")
        budget.spend(len(value), path)
        return [(field, item, f"{path}[{index}]") for index, item in enumerate(value)]
    if not isinstance(value, dict):
        _refuse(path, "must be an object")
    budget.spend(len(value), path)
    key_field, value_field = field.message_type.fields
    for key in value:
        _check_scalar(key_field, key, path)
    return [(value_field, item, f"{path}[{_printable(key)}]") for key, item in value.items()]


def _check_parameter(request: Descriptor, name: str, text: str, given: dict[str, object]) -> None:
    *parents, last = name.split(".")
    message, path = request, ""
    for part in parents:
        field = _find_field(message, part, path, "query parameter")
        message, path = field.message_type, join(path, field.name)
        if is_textual(field) or field.is_repeated:
            _refuse(path, "has no parts that a query parameter can set")
    field = _find_field(message, last, path, "query parameter")
    path = join(path, field.name)
    if not is_textual(field):
        _refuse(path, "cannot be a query parameter")
    if path in given and not field.is_repeated:
        _refuse(path, "is given twice")
    given[path] = text
    is_bool = field.type == field.TYPE_BOOL
    _check_scalar(field, {"true": True, "false": False}.get(text) if is_bool else text, path)


def _check_scalar(field: Descriptor, value: object, path: str) -> None:
    if not _fits(field, value):
        _refuse(path, f"must be {_expected(field)}")


def _fits(field: Descriptor, value: object) -> bool:
    if value is None or isinstance(value, list | dict):
        return False
    if field.type == field.TYPE_BYTES:
        return isinstance(value, str) and _BASE64.fullmatch(value) is not None
    if field.message_type and field.message_type.full_name == _FIELD_MASK:
        return isinstance(value, str)
    if field.enum_type:
        names, numbers = field.enum_type.values_by_name, field.enum_type.values_by_number
        return value in names if isinstance(value, str) else type(value) is int and value in numbers
    holder = message_factory.GetMessageClass(field.containing_type)()
    try:
        json_format.ParseDict({field.name: [value] if field.is_repeated else value}, holder)
    except (json_format.ParseError, OverflowError):
        return False
    return True


def _expected(field: Descriptor) -> str:
    if field.message_type:
        return _TEXTUAL[field.message_type.full_name]
    if field.enum_type:
        return "one of " + ", ".join(value.name for value in field.enum_type.values if value.number)
    return {
        field.TYPE_STRING: "a string of valid Unicode",
        field.TYPE_BYTES: "base64",
        field.TYPE_BOOL: "true or false",
        field.TYPE_DOUBLE: "a number",
        field.TYPE_FLOAT: "a number",
        field.TYPE_INT32: "a whole number that fits in 32 bits",
    }.get(field.type, "a whole number in its type's range")
