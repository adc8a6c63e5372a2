"""The result of one check of a host."""

import dataclasses
from typing import Literal, Self


@dataclasses.dataclass(frozen=True)
class Finding:
    """A check's name and result, what it found, and how to fix that."""

    name: str
    result: Literal["ok", "warning", "failed"]
    detail: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.detail}; {self.fix}" if self.fix else self.detail

    def as_warning(self) -> Self:
        """Downgrades a failure to a warning."""
        return dataclasses.replace(self, result="warning") if self.result == "failed" else self

    def as_row(self) -> str:
        return f"{self.result:<9}{self.name:<10}{self}"
