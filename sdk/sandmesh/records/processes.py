"""Commands, their output and how they end."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from sandmesh.records.network import EgressLogEntry

OutcomeKind = Literal["exited", "signaled", "timed_out", "out_of_memory", "lost"]


@dataclass(frozen=True)
class Chunk:
    """Bytes exactly as a process wrote them. Both streams share one range of offsets."""

    data: bytes
    stream: Literal["stdout", "stderr"]
    offset: int
    gap: int = 0
    """How many bytes just before these passed the retention limit unread."""


@dataclass(frozen=True)
class Result:
    """How a command ended, and what it printed."""

    outcome: OutcomeKind
    exit_code: int | None
    """`None` unless the outcome is `"exited"`."""
    stdout: bytes
    stderr: bytes
    truncated: bool
    """Whether the oldest output was dropped, by the server or by `max_output_bytes`."""
    signal: int | None = None
    message: str = ""
    """Why, for `"lost"`. For a call in a shell, also what became of the shell."""
    denials: Sequence[EgressLogEntry] = ()
    """What the network policy denied the sandbox while the command ran: the latest 20."""
    denials_incomplete: bool = False
    """Whether there may have been others."""
    state_lost: bool = False
    """Whether its shell has ended. The next call gets a new one, with no variables or functions."""

    @property
    def text(self) -> str:
        """`stdout` as UTF-8, with U+FFFD for what is not."""
        return self.stdout.decode(errors="replace")


@dataclass(frozen=True)
class Outcome:
    """How and when a process ended."""

    kind: OutcomeKind
    exit_code: int | None
    signal: int | None
    message: str
    end_time: datetime | None
    denials: Sequence[EgressLogEntry] = ()
    denials_incomplete: bool = False
    state_lost: bool = False


@dataclass(frozen=True)
class Terminal:
    """The size of a process's terminal."""

    rows: int
    columns: int


@dataclass(frozen=True)
class ProcessInfo:
    """A process's command and status."""

    id: str
    sandbox_id: str
    argv: Sequence[str]
    cwd: str
    user: str
    timeout: float | None
    stdin: bool
    terminal: Terminal | None
    pid: int
    start_time: datetime | None
    outcome: Outcome | None
    """`None` while it runs."""
    output_size: int
    shell: str = ""
    """For a call in a shell, that shell's name."""
    context: str = ""
    """For a cell, its context's name."""
