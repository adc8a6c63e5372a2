"""Sandboxes, their snapshots, and the operations and events that change them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Literal

from sandmesh.records.network import (
    NetworkPolicy,
    SecretAttachment,
)

State = Literal["pending", "running", "paused", "suspended", "failed", "deleted"]
Isolation = Literal["kvm", "emulated"]
IdleAction = Literal["none", "pause", "suspend", "delete"]


@dataclass(frozen=True)
class Resources:
    """A VM's shape: its vCPUs, memory and writable disk."""

    vcpus: int
    memory_mib: int
    disk_mib: int


@dataclass(frozen=True)
class RateLimits:
    """How fast a guest may use its host's disk and network.

    `None` is no limit, which only a VM that a worker of 0.1.0 started has.
    """

    disk_mib_per_second: int | None = None
    disk_operations_per_second: int | None = None
    network_mib_per_second: int | None = None


@dataclass(frozen=True)
class Lifecycle:
    """A sandbox's timers: for idleness, expiry and running time."""

    idle_timeout: float | None
    idle_action: IdleAction
    wake_on_use: bool
    expire_time: datetime | None
    run_timeout: float | None = None
    delete_on_run_timeout: bool = False
    run_end_time: datetime | None = None
    disk_only_on_run_timeout: bool = False
    wake_on_use_run_timeout: float | None = None


@dataclass(frozen=True)
class Failure:
    """Why a sandbox or an operation failed."""

    reason: str
    message: str


@dataclass(frozen=True)
class SandboxInfo:
    """A sandbox's settings and state, as of one read."""

    id: str
    alias: str
    state: State
    desired_state: State
    ready: bool
    failure: Failure | None
    template: str
    template_digest: str
    snapshot: str
    resources: Resources
    isolation: Isolation | None
    env: Mapping[str, str] = field(repr=False)
    labels: Mapping[str, str]
    network_policy: NetworkPolicy
    secrets: Sequence[SecretAttachment]
    lifecycle: Lifecycle
    parent_id: str
    worker_id: str
    create_time: datetime
    update_time: datetime
    last_active_time: datetime | None
    etag: str
    cold: bool = False
    offline: bool = False
    rate_limits: RateLimits = RateLimits()
    # `disk_full` while its worker has paused it for lack of disk. It then goes on by itself.
    pause_cause: str = ""
    annotations: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class ForkChild:
    """What differs for one child of a fork."""

    alias: str = ""
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    labels: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    """A sandbox's CPU time, memory and disk use, measured from outside the guest."""

    cpu_time: float
    memory_bytes: int
    disk_bytes: int
    measure_time: datetime


@dataclass(frozen=True)
class UsageSample:
    """A sandbox's mean CPU use in one interval, and the most memory and disk that it had."""

    start_time: datetime
    interval: float
    # Of all its vCPUs: from 0 to 100.
    cpu_percent: float
    memory_bytes: int
    disk_bytes: int
    resources: Resources


@dataclass(frozen=True)
class Event:
    """One change of a sandbox's state."""

    sequence: int
    time: datetime
    sandbox_id: str
    state: State
    previous_state: State | None
    cause: str
    labels: Mapping[str, str]


@dataclass(frozen=True)
class Operation:
    """A change that takes time, such as a create or a suspend."""

    name: str
    done: bool
    failure: Failure | None
    verb: str
    build_id: str
    sandbox_id: str
    child_ids: Sequence[str]
    create_time: datetime
    deadline_time: datetime | None
    end_time: datetime | None


@dataclass(frozen=True)
class Snapshot:
    """A sandbox's saved memory and disk, which new sandboxes can start from."""

    id: str
    alias: str
    sandbox_id: str
    labels: Mapping[str, str]
    template_digest: str
    resources: Resources
    size_bytes: int
    create_time: datetime
    offline: bool = False
    expire_time: datetime | None = None
    disk_only: bool = False
