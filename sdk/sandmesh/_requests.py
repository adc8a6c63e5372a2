"""Parts of requests that several calls share."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any, Final

from sandmesh._convert import to_message
from sandmesh.records import NetworkPolicy, Rule, SecretAttachment
from sandmesh.v1 import network_pb2

Seconds = float | timedelta
Rules = Sequence[Rule | Mapping[str, Any]]
Secrets = Sequence[str | SecretAttachment]
# A user's name and password.
Login = tuple[str, str]
LabelFilter = Mapping[str, str | None]


class Unchanged(enum.Enum):
    """The default of an argument for which `None` means "remove it"."""

    UNCHANGED = enum.auto()


UNCHANGED: Final = Unchanged.UNCHANGED


def network_policy(
    policy: str | NetworkPolicy | None,
    allow: Sequence[str] | None,
    deny: Sequence[str] | None,
    rules: Rules | None,
    allow_public: bool | None,
) -> network_pb2.NetworkPolicy | None:
    """Merges a call's policy arguments into one message.

    Returns `None` if none was given, which leaves the choice to the project's default.
    """
    if all(part is None for part in (policy, allow, deny, rules, allow_public)):
        return None
    kind = network_pb2.NetworkPolicy
    if not isinstance(policy, NetworkPolicy):
        message = to_message(kind, name=policy)
    else:
        message = to_message(kind, **vars(policy) | {"effective_rules": None})
    message.MergeFrom(
        to_message(kind, allow=allow, deny=deny, rules=rules, allow_public=allow_public)
    )
    return message


def image_pull(login: Login | None, refresh: bool) -> dict[str, object] | None:
    """The `pull` that goes with an image."""
    username, password = login or (None, None)
    return drop_none(username=username, password=password, refresh=refresh or None) or None


def attachments(secrets: Secrets | None) -> list[SecretAttachment]:
    """Turns secrets' names into `SecretAttachment`s."""
    items = [secrets] if isinstance(secrets, str | SecretAttachment) else secrets or ()
    return [SecretAttachment(item) if isinstance(item, str) else item for item in items]


def label_filter(labels: LabelFilter | None) -> list[str]:
    """Formats labels for a list request: `key=value`, or `key` for any value."""
    return [key if value is None else f"{key}={value}" for key, value in (labels or {}).items()]


def field_mask(paths: Iterable[str]) -> dict[str, list[str]]:
    return {"paths": list(paths)}


def drop_none(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not None}


def drop_unchanged(**values: object) -> dict[str, object]:
    return {name: value for name, value in values.items() if value is not UNCHANGED}


def expiry(ttl: object, expire_time: object) -> dict[str, object]:
    """Returns an update's expiry field. `None` for either removes the deadline that both set."""
    given = drop_unchanged(ttl=ttl, expire_time=expire_time)
    return drop_none(**given) or ({"expire_time": None} if given else {})
