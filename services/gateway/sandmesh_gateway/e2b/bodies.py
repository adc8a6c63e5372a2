"""Parses request bodies and queries strictly, so that no unknown option is silently ignored."""

import re
from typing import Annotated, TypeVar
from urllib.parse import parse_qsl

import pydantic
from pydantic.alias_generators import to_camel

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.errors import invalid, unsupported

Count = Annotated[int, pydantic.Field(ge=0, lt=2**31)]

# It matches an unfinished string too, so that no byte is looked at twice.
_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


class Body(pydantic.BaseModel):
    """The base class of request models: names are in camel case, and unknown fields are errors."""

    model_config = pydantic.ConfigDict(
        alias_generator=to_camel, extra="forbid", val_json_bytes="base64", defer_build=True
    )

    def refuse(self, *names: str) -> None:
        """Raises if any of these known but unsupported options asks for something."""
        for name in names:
            if getattr(self, name):
                raise unsupported(f"`{type(self).model_fields[name].alias}`")


B = TypeVar("B", bound=Body)


def parse(kind: type[B], data: bytes) -> B:
    _check_count(data)
    try:
        return kind.model_validate_json(data.decode("utf-8-sig").strip() or "{}")
    except UnicodeDecodeError:
        raise invalid("the body is not valid UTF-8") from None
    except pydantic.ValidationError as error:
        raise _to_service_error(error) from None


def parse_query(kind: type[B], query: str) -> B:
    """Parses a query. Only `state` may repeat, and its values are joined with commas."""
    try:
        pairs = parse_qsl(query, errors="strict")
    except UnicodeError:
        raise ServiceError(Reason.MALFORMED_REQUEST, "the query is not UTF-8") from None
    found: dict[str, str] = {}
    for name, value in pairs:
        if name in found and name != "state":
            raise invalid(f"{name[:80]!r} is given twice")
        found[name] = f"{found[name]},{value}" if name in found else value
    try:
        return kind.model_validate(found)
    except pydantic.ValidationError as error:
        raise _to_service_error(error) from None


def _check_count(data: bytes) -> None:
    """Refuses a body with too many values.

    This comes before parsing, which makes an error for each wrong value and blocks the event loop
    meanwhile.
    """
    most = limits.MAX_BODY_VALUES
    if len(data) > most:
        # A value and its name are two strings, so any beyond these are past the limit anyway.
        structure = _STRING.sub(b"", data, 2 * most)
        if sum(map(structure.count, b",[{")) > most:
            raise ServiceError(Reason.LIMIT_EXCEEDED, f"the request holds more than {most} values")


def _to_service_error(error: pydantic.ValidationError) -> ServiceError:
    # Without the value, which may be a secret.
    first = error.errors(include_input=False, include_url=False)[0]
    place = repr(".".join(map(str, first["loc"]))[:200])
    if first["type"] == "extra_forbidden":
        return ServiceError(Reason.UNKNOWN_FIELD, f"Sandmesh does not know the field {place}")
    return invalid(f"{place if first['loc'] else 'the body'}: {first['msg']}")
