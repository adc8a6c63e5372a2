"""Network policies, secrets, previews and the egress log."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

SecretFormat = Literal["bearer", "basic", "raw"]


@dataclass(frozen=True)
class Rule:
    """A network rule in full form. Give `host` or `cidr`."""

    host: str | None = None
    cidr: str | None = None
    ports: Sequence[int] = ()
    methods: Sequence[str] = ()
    path_prefix: str = ""
    action: Literal["allow", "deny"] | None = "allow"
    mode: Literal["http", "passthrough", "direct"] | None = None
    protocol: Literal["tcp", "udp"] | None = None
    guarantee: Literal["every_request", "tls_name", "address_and_port"] | None = None
    """Set by the server."""
    text: str = ""
    """Set by the server: the rule as the egress log names it."""
    every_port: bool = False
    """Allows `cidr` on every port."""


@dataclass(frozen=True)
class NetworkPolicy:
    """What a sandbox may reach: its own rules, or the `name` of a policy that it follows."""

    name: str = ""
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    rules: Sequence[Rule] = ()
    allow_public: bool = False
    effective_rules: Sequence[Rule] = ()
    """Set by the server: every rule in full form, with its guarantee."""


@dataclass(frozen=True)
class Policy:
    """A named network policy, which sandboxes can follow."""

    name: str
    description: str
    network_policy: NetworkPolicy
    create_time: datetime
    update_time: datetime
    etag: str


@dataclass(frozen=True)
class InlineSecret:
    """A secret that belongs to one sandbox, and ends with it. Its fields are a `Secret`'s.

    `value` is never returned. Sent back without one, and otherwise unchanged, it keeps its value.
    """

    value: str = field(repr=False)
    hosts: Sequence[str]
    header: str = ""
    format: SecretFormat | None = None
    username: str = ""


@dataclass(frozen=True)
class SecretAttachment:
    """Has the proxy add the secret named `secret` to a sandbox's requests.

    `placeholder_env` names a variable that gets a placeholder, for clients that demand a key.
    `methods` and `path_prefix` narrow the requests, as in a `Rule`. With `inline`, the secret is
    the sandbox's own, and not the project's of that name.
    """

    secret: str
    placeholder_env: str = ""
    methods: Sequence[str] = ()
    path_prefix: str = ""
    inline: InlineSecret | None = None


@dataclass(frozen=True)
class Secret:
    """A credential that the proxy adds to requests, without its value."""

    name: str
    hosts: Sequence[str]
    header: str
    format: SecretFormat
    username: str
    version: int
    create_time: datetime
    update_time: datetime


@dataclass(frozen=True)
class Preview:
    """A URL at which a browser can open a sandbox's port."""

    session_id: str
    sandbox_id: str
    port: int
    url: str = field(repr=False)
    """What to open. A private preview's has its ticket only when it is made."""
    origin: str
    public: bool
    expire_time: datetime


@dataclass(frozen=True)
class EgressLogEntry:
    """A decision of the network policy. It stands for `count` identical ones."""

    sequence: int
    time: datetime
    kind: Literal["dns", "http", "tls", "tcp", "udp", "other"]
    allowed: bool
    host: str
    port: int
    method: str
    path: str
    rule: str
    reason: str
    count: int
    explanation: str = ""
    """For a denial: a sentence that says what was denied, and why."""
    suggested_rule: str = ""
    """For a denial: the rule that would allow it, if one would. The guest chose its name."""


class EgressLog(list[EgressLogEntry]):
    """A list of decisions, oldest first."""

    dropped = 0
    """How many entries the log's bound has dropped."""
