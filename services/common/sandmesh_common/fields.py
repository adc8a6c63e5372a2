"""Checks of single fields. Each error names the field by its path in the request."""

import re
from collections.abc import Collection, Iterable, Mapping, Sized

from google.protobuf.duration_pb2 import Duration
from google.protobuf.field_mask_pb2 import FieldMask

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import from_dns_label
from sandmesh_common.labels import LABEL_KEY, LABEL_KEY_RULE, MAX_LABEL_VALUE_LENGTH

# Names go into URLs, logs and terminals.
MAX_NAME_LENGTH = 63
MAX_REQUEST_ID_LENGTH = 128
# Labels are copied into every event and operation.
MAX_LABELS = 64
# The environment travels to the guest in one frame, with a command's arguments.
MAX_ENV_VARIABLES = 256
MAX_ENV_BYTES = 128 << 10
MAX_CAPACITY_SECONDS = 3600.0
# Ten years is "never", and keeps every deadline a valid timestamp.
MAX_LIFETIME_SECONDS = 3650 * 24 * 3600.0

NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_ID_PREFIXES = ("sbx_", "snp_")
_NANOS = 10**9


def quoted(text: str) -> str:
    """A caller's text, short and safe to print."""
    return repr(text[:80]) + ("..." if len(text) > 80 else "")


def invalid(field: str, problem: str) -> ServiceError:
    return ServiceError(Reason.INVALID_FIELD, f"{field} {problem}", field=field)


def too_large(field: str, problem: str) -> ServiceError:
    return ServiceError(Reason.LIMIT_EXCEEDED, f"{field} {problem}", field=field)


def check_size(items: Sized, most: int, unit: str, field: str) -> None:
    if len(items) > most:
        raise too_large(field, f"has {len(items)} {unit}; the limit is {most}")


def check_range(value: int, least: int, most: int, field: str) -> int:
    if not least <= value <= most:
        error = invalid if value < least else too_large
        raise error(field, f"must be from {least} to {most}, not {value}")
    return value


def check_enum(value: int, known: Collection[int], field: str) -> None:
    if value not in known:
        raise invalid(field, f"has the unknown value {value}")


def check_text(text: str, most: int, field: str) -> None:
    check_size(text, most, "characters", field)
    if not text.isprintable():
        raise invalid(field, "must not have control characters")


def check_name(name: str, field: str) -> None:
    if not name:
        raise invalid(field, "is required")
    check_size(name, MAX_NAME_LENGTH, "characters", field)
    if not NAME.fullmatch(name):
        raise invalid(
            field,
            "must begin with a letter or digit and have only letters, digits, '.', '_' and '-', "
            f"unlike {quoted(name)}",
        )


def check_alias(alias: str, field: str) -> None:
    if alias:
        check_name(alias, field)
    if alias.startswith(_ID_PREFIXES):
        raise invalid(field, f"must not begin with {alias[:4]!r}, which marks an id")
    if from_dns_label(alias) != alias:
        raise invalid(field, "must not have the form of a sandbox's id")


def check_labels(labels: Mapping[str, str], field: str) -> None:
    check_size(labels, MAX_LABELS, "labels", field)
    for key, value in labels.items():
        _check_label_key(key, field)
        check_text(value, MAX_LABEL_VALUE_LENGTH, f"{field}[{key}]")


def _check_label_key(key: str, field: str) -> None:
    if not LABEL_KEY.fullmatch(key):
        raise invalid(field, f"has the key {quoted(key)}; {LABEL_KEY_RULE}")


def label_filters(filters: Collection[str], field: str = "label") -> list[dict[str, str | None]]:
    """Parses `key=value` and `key`. They stay apart, since two may name the same key."""
    check_size(filters, MAX_LABELS, "filters", field)
    parsed: list[dict[str, str | None]] = []
    for index, text in enumerate(filters):
        key, equals, value = text.partition("=")
        _check_label_key(key, f"{field}[{index}]")
        check_text(value, MAX_LABEL_VALUE_LENGTH, f"{field}[{index}]")
        parsed.append({key: value if equals else None})
    return parsed


def check_env(env: Mapping[str, str], field: str) -> None:
    check_size(env, MAX_ENV_VARIABLES, "variables", field)
    size = 0
    for name, value in env.items():
        # The name is not quoted when it has '=': what follows that is probably a secret.
        if not name or "=" in name or not name.isprintable():
            raise invalid(field, "has a name that is empty, or has '=' or a control character")
        if "\0" in value:
            raise invalid(field, f"has a NUL byte in the value of {quoted(name)}")
        size += len(f"{name}={value}\0".encode())
    if size > MAX_ENV_BYTES:
        raise too_large(field, f"has {size} bytes; the limit is {MAX_ENV_BYTES}")


def seconds(duration: Duration, least: float, most: float, field: str) -> float:
    """Converts a duration to seconds, and checks its range."""
    if abs(duration.nanos) >= _NANOS or duration.seconds * duration.nanos < 0:
        raise invalid(field, "is not a valid duration")
    value = duration.seconds + duration.nanos / _NANOS
    if value < least:
        raise invalid(field, f"must be at least {least:g}s")
    if value > most:
        raise too_large(field, f"must be at most {most:.0f}s")
    return value


def capacity_seconds(timeout: Duration) -> float:
    return seconds(timeout, 0, MAX_CAPACITY_SECONDS, "capacity_timeout")


def mask_paths(mask: FieldMask, implied: Iterable[str], changeable: Collection[str]) -> set[str]:
    """The leaves of `changeable` that an update names; a path stands for all below it."""
    leaves: set[str] = set()
    for path in mask.paths or implied:
        below = {leaf for leaf in changeable if path == "*" or f"{leaf}.".startswith(f"{path}.")}
        if not below:
            raise invalid(
                "update_mask",
                f"names {quoted(path)}, but only these can change: {', '.join(changeable)}",
            )
        leaves |= below
    return leaves
