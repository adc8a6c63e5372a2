"""What sandboxes ran, reached and used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime

from sandmesh.records.network import EgressLogEntry
from sandmesh.records.processes import Outcome
from sandmesh.records.sandboxes import State


@dataclass(frozen=True)
class ReportedCommand:
    """A command, cell or shell call, as a report keeps it."""

    id: str
    argv: Sequence[str]
    """With `***` for values of variables and secrets, and for URLs' queries and passwords."""
    argv_truncated: bool
    cwd: str
    """As the caller gave it, like `user`. Empty for the default."""
    user: str
    shell: str
    context: str
    start_time: datetime
    outcome: Outcome | None
    """`None` while it runs."""


@dataclass(frozen=True)
class CumulativeUsage:
    """What was used, summed across suspends, restarts, rollbacks and moves."""

    cpu_seconds: float
    running_seconds: float
    """Neither paused nor suspended."""
    peak_memory_bytes: int
    """In a total, the highest of any one sandbox."""
    memory_byte_seconds: float
    commands: int


@dataclass(frozen=True)
class SandboxReport:
    """One sandbox's commands, network decisions and usage. It outlives the sandbox."""

    sandbox_id: str
    alias: str
    labels: Mapping[str, str]
    template: str
    state: State
    create_time: datetime
    delete_time: datetime | None
    expire_time: datetime | None
    """When the report of a deleted sandbox goes."""
    usage: CumulativeUsage
    commands: Sequence[ReportedCommand]
    """The latest, oldest first."""
    commands_dropped: int
    network: Sequence[EgressLogEntry]
    """The latest, oldest first. Denials have a bound of their own."""
    network_dropped: int
    gaps: Sequence[str]
    """A sentence for each thing that it lacks, beyond its bounds. Empty if it is complete."""


@dataclass(frozen=True)
class UsageTotal:
    """The usage of a group of sandboxes."""

    group: str
    """Their value of the label, or their project's id. Empty for those without the label."""
    sandboxes: int
    usage: CumulativeUsage
