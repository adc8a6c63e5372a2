"""Shells, and code cells with their contexts and results."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sandmesh.records.network import EgressLogEntry
from sandmesh.records.processes import OutcomeKind


@dataclass(frozen=True)
class ShellInfo:
    """A named shell. `user` and `cwd` are as its first call gave them."""

    name: str
    user: str
    cwd: str
    busy: bool


@dataclass(frozen=True)
class Context:
    """A named kernel, whose cells share its variables. `user` and `cwd` are as it was made."""

    name: str
    language: str
    user: str
    cwd: str
    busy: bool


@dataclass(frozen=True, eq=False)
class CellResult(Mapping[str, Any]):
    """One thing that a cell showed. It maps each MIME type to its data.

    Text is a `str`, JSON is parsed, and the rest, such as `image/png`, is `bytes`.
    """

    data: Mapping[str, Any] = field(repr=False)
    is_value: bool = False
    """Whether it is the value of the cell's last expression."""
    note: str = ""
    """What was cut or left out for its size."""

    def __getitem__(self, mime_type: str) -> Any:
        return self.data[mime_type]

    def __iter__(self) -> Iterator[str]:
        return iter(self.data)

    def __len__(self) -> int:
        return len(self.data)

    def __repr__(self) -> str:
        return f"<CellResult {', '.join(self.data) or self.note}>"


@dataclass(frozen=True)
class CellError:
    """What a cell raised, or else what ended it, such as `TimeoutError` or `DeadKernel`."""

    name: str
    value: str
    traceback: str


@dataclass(frozen=True)
class Execution:
    """What a cell printed and showed, and how it ended."""

    stdout: str
    stderr: str
    results: Sequence[CellResult]
    error: CellError | None
    outcome: OutcomeKind
    truncated: bool
    """Whether output was dropped, or a result was cut. Such a result has a `note`."""
    state_lost: bool
    """Whether the kernel has ended. The next cell gets a new one, with no variables."""
    execution_count: int
    process_id: str
    denials: Sequence[EgressLogEntry] = ()
    """As for a `Result`."""

    @property
    def text(self) -> str | None:
        """The plain text of the cell's last value, or `None` if it has none."""
        values = (each.get("text/plain") for each in reversed(self.results) if each.is_value)
        return next(values, None)
