"""Projects, quotas, users, credentials and the audit log."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

Scope = Literal["read", "write", "exec", "policy", "templates"]
Role = Literal["viewer", "member", "admin"]


@dataclass(frozen=True)
class QuotaAmounts:
    """An amount of each resource that a quota counts."""

    sandboxes: int | None
    active_sandboxes: int | None
    vcpus: int | None
    memory_mib: int | None
    disk_mib: int | None
    snapshots: int | None
    templates: int | None
    template_names: int | None
    builds: int | None
    uploads: int | None


@dataclass(frozen=True)
class Quota:
    """A project's limits, and how much of each it uses."""

    limits: QuotaAmounts
    """`None` is no limit."""
    used: QuotaAmounts
    etag: str


@dataclass(frozen=True)
class Project:
    """A tenant, which owns sandboxes, templates, users and keys."""

    id: str
    name: str
    disabled: bool
    create_time: datetime


@dataclass(frozen=True)
class User:
    """A person who can log in to a project."""

    id: str
    username: str
    role: Role
    operator: bool
    create_time: datetime
    etag: str
    oidc: bool


@dataclass(frozen=True)
class OidcProvider:
    """The deployment's OIDC provider, as a client needs it to start a login."""

    issuer: str
    authorization_url: str
    client_id: str
    scopes: Sequence[str]


@dataclass(frozen=True)
class AuditEntry:
    """One call in the audit log: who made it, on what, and how it ended."""

    id: str
    time: datetime
    project_id: str
    subject: str
    credential_id: str
    address: str
    method: str
    outcome: str
    resources: Mapping[str, str]
    request_id: str


@dataclass(frozen=True)
class ApiKey:
    """A credential for programs, limited by its scopes and sandbox labels."""

    id: str
    display_name: str
    scopes: Sequence[Scope]
    sandbox_labels: Mapping[str, str]
    expire_time: datetime | None
    secret: str = field(repr=False)
    """The key itself. Only `keys.create` returns it."""
    creator_id: str
    create_time: datetime
    revoke_time: datetime | None


@dataclass(frozen=True)
class Identity:
    """Who a client is: its project, its user or API key, and its scopes."""

    project: Project
    user: User | None
    api_key_id: str
    scopes: Sequence[Scope]
    sandbox_labels: Mapping[str, str]


@dataclass(frozen=True)
class AccessToken:
    """A login's token, for `Client(access_token=...)`."""

    access_token: str = field(repr=False)
    expire_time: datetime
