"""Templates and their builds."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sandmesh.records.sandboxes import (
    Failure,
    Resources,
)


@dataclass(frozen=True)
class StartCommand:
    """The command that a template has running in every new sandbox, and its readiness probe."""

    argv: tuple[str, ...]
    ready_port: int
    ready_path: str
    ready_argv: tuple[str, ...]
    ready_timeout: float


@dataclass(frozen=True)
class BuildStep:
    """One Dockerfile instruction of a build."""

    instruction: str
    line: int
    ran: bool
    digest: str


@dataclass(frozen=True)
class Provenance:
    """What a template was built from, and by whom."""

    kind: Literal["image", "archive", "dockerfile", "sandbox"]
    source: str
    source_digest: str
    context_digest: str
    steps: tuple[BuildStep, ...]
    builder: str
    build_id: str


@dataclass(frozen=True)
class TemplateRestriction:
    """The template digests that new sandboxes may use, if it is `enforced`."""

    enforced: bool
    digests: tuple[str, ...]
    etag: str


@dataclass(frozen=True)
class HealthCheck:
    """An image's `HEALTHCHECK`, which is only recorded. Times are in seconds."""

    test: tuple[str, ...]
    interval: float | None
    timeout: float | None
    start_period: float | None
    start_interval: float | None
    retries: int


@dataclass(frozen=True)
class Template:
    """The disk and defaults that a sandbox starts from."""

    name: str
    digest: str
    """Empty for a built-in template until its first use builds it."""
    user: str
    cwd: str
    env: Mapping[str, str]
    size_bytes: int
    create_time: datetime | None
    entrypoint: tuple[str, ...]
    cmd: tuple[str, ...]
    labels: Mapping[str, str]
    exposed_ports: tuple[str, ...]
    volumes: tuple[str, ...]
    health_check: HealthCheck | None
    stop_signal: str
    on_build: tuple[str, ...]
    start: StartCommand | None
    provenance: Provenance | None
    resources: Resources
    build_id: str
    """The build that `name` was given to. `NAME:BUILD_ID` names that build's template."""


@dataclass(frozen=True)
class Build:
    """One attempt to build a template."""

    id: str
    names: tuple[str, ...]
    state: Literal["reserved", "running", "succeeded", "failed"]
    resources: Resources
    digest: str
    failure: Failure | None
    create_time: datetime | None
    end_time: datetime | None
