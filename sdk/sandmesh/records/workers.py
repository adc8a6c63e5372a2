"""Workers, their disks and their VMMs."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sandmesh.records.sandboxes import (
    Isolation,
)


@dataclass(frozen=True)
class Capacity:
    """What a worker can hold, or has allocated."""

    sandboxes: int
    vcpus: int
    memory_mib: int
    disk_mib: int


@dataclass(frozen=True)
class Worker:
    """A service that runs sandboxes on one node, with its health and capacity."""

    id: str
    healthy: bool
    problem: str
    isolation: Isolation | None
    driver: str
    driver_version: str
    driver_reason: str
    capacity: Capacity
    allocated: Capacity
    heartbeat_time: datetime | None
    cordoned: bool
    draining: bool
    shared_store: bool
    host: str


@dataclass(frozen=True)
class DiskUse:
    """How much of a worker's disk one kind of data takes."""

    kind: str
    size_bytes: int


@dataclass(frozen=True)
class SandboxDiskUse:
    """How much of its worker's disk a sandbox takes. Deleting it frees `exclusive_bytes`."""

    sandbox_id: str
    size_bytes: int
    exclusive_bytes: int


@dataclass(frozen=True)
class WorkerDisk:
    """A worker's disk: what is free, how much of that is kept back, and what uses the rest."""

    worker_id: str
    volume: str
    free_bytes: int
    reserve_bytes: int
    uses: Sequence[DiskUse]
    largest_sandboxes: Sequence[SandboxDiskUse]
    held_sandboxes: int


@dataclass(frozen=True)
class Pruned:
    """What dropping a worker's caches freed, by kind."""

    worker_id: str
    freed: Sequence[DiskUse]


@dataclass(frozen=True)
class Vmm:
    """A VMM version, with counts of the sandboxes and snapshots that depend on it."""

    name: str
    running_sandboxes: int
    suspended_sandboxes: int
    snapshots: int
    is_default: bool
    retired: bool


@dataclass(frozen=True)
class VmmDependent:
    """A sandbox or snapshot that depends on a VMM version."""

    id: str
    project_id: str
    kind: Literal["running", "suspended", "snapshot"]


@dataclass(frozen=True)
class VmmRetirement:
    """The VMM versions that a `retire` covers, and what depends on them."""

    vmms: Sequence[Vmm]
    dependents: Sequence[VmmDependent]
    """The first 100 of each kind. `vmms` counts them all."""
