"""What has happened so far in a run."""

import collections
import contextlib
import sys
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field

from sandmesh import SandmeshError


@dataclass
class Tally:
    operations: collections.Counter[str] = field(default_factory=collections.Counter)
    kills: collections.Counter[str] = field(default_factory=collections.Counter)
    fills: collections.Counter[str] = field(default_factory=collections.Counter)
    # Steps that failed for a reason that the run had given them, by that reason.
    excused: collections.Counter[str] = field(default_factory=collections.Counter)
    problems: list[str] = field(default_factory=list)
    # Callers go on until then, so that no fault meets an idle stack.
    over: bool = False
    progress: threading.Condition = field(default_factory=threading.Condition)

    def add_problem(self, problem: str) -> None:
        self.problems.append(problem)
        print(f"after {self.operations.total()} operations: {problem}", file=sys.stderr)

    @contextlib.contextmanager
    def judging(self, what: str) -> Iterator[None]:
        """Records the block's failure as a problem, and goes on."""
        try:
            yield
        except (SandmeshError, AssertionError) as error:
            self.add_problem(f"{what}: {error!r}")
