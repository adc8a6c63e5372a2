"""A benchmark's results, and how they are printed. Times are in milliseconds."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

# Raise it with any change to the JSON that a reader of the old would misread.
FORMAT = 1
MIB_A_SECOND, A_SECOND = "MiB/s", "a second"


def p95(samples: Sequence[float], unit: str = "") -> float:
    """What 95% of the samples were no worse than. For a rate, that is the low end."""
    if len(samples) == 1:
        return samples[0]
    cuts = statistics.quantiles(samples, n=20, method="inclusive")
    return cuts[0] if unit in (MIB_A_SECOND, A_SECOND) else cuts[-1]


class Laps:
    """A stopwatch for the stages of one sample."""

    def __init__(self) -> None:
        self.stages: dict[str, float] = {}
        self._began = self._last = time.perf_counter()

    @property
    def total(self) -> float:
        """The milliseconds from the start to the latest lap."""
        return (self._last - self._began) * 1000

    def lap(self, stage: str) -> None:
        earlier, self._last = self._last, time.perf_counter()
        self.stages[stage] = (self._last - earlier) * 1000


@dataclass
class Series:
    """The samples of one measurement."""

    title: str
    unit: str = "ms"
    samples: list[float] = field(default_factory=list)
    # The parts of a sample, in its unit unless the name says otherwise.
    stages: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    def add(self, sample: float, stages: Mapping[str, float] | None = None) -> None:
        self.samples.append(sample)
        for stage, amount in (stages or {}).items():
            self.stages[stage].append(amount)

    def add_laps(self, laps: Laps) -> None:
        self.add(laps.total, laps.stages)

    def to_json(self) -> dict[str, Any]:
        return {
            "title": self.title,
            "unit": self.unit,
            **_spread(self.samples, self.unit),
            "samples": [round(sample, 3) for sample in self.samples],
            "stages": {stage: _spread(amounts) for stage, amounts in self.stages.items()},
        }

    def lines(self, lead: str) -> Iterator[str]:
        yield _line(lead + self.title, self.samples, self.unit)
        for stage, amounts in self.stages.items():
            yield _line(f"      {stage}", amounts, "")


@dataclass(frozen=True)
class Target:
    """A measured figure, and the bound that it should meet."""

    what: str
    reached: float
    bound: float
    at_least: bool = False

    @property
    def met(self) -> bool:
        return self.reached >= self.bound if self.at_least else self.reached <= self.bound

    def to_json(self) -> dict[str, Any]:
        side = "at_least" if self.at_least else "at_most"
        return {
            "what": self.what,
            "reached": round(self.reached, 3),
            side: self.bound,
            "met": self.met,
        }

    def __str__(self) -> str:
        side = "at least" if self.at_least else "at most"
        verdict = "met" if self.met else "MISSED"
        return f"{verdict}: {self.what} is {_number(self.reached)}; {side} {self.bound:g}"


@dataclass(frozen=True)
class Row:
    """One line of the report: a measurement, its baselines (the floors) and its targets."""

    name: str
    measured: Series
    # The first is what the targets compare with.
    floors: Sequence[Series] = ()
    # What the services, the SDK and their calls add to the same work on the bare driver.
    own_ms: float | None = None
    targets: Sequence[Target] = ()
    facts: Mapping[str, float] = field(default_factory=dict)

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "measured": self.measured.to_json(),
            "floors": [floor.to_json() for floor in self.floors],
            "own_ms": None if self.own_ms is None else round(self.own_ms, 3),
            "targets": [target.to_json() for target in self.targets],
            "facts": {name: round(value, 3) for name, value in self.facts.items()},
        }

    def __str__(self) -> str:
        lines = [*self.measured.lines("")]
        for floor in self.floors:
            lines += floor.lines("  floor: ")
        if self.own_ms is not None:
            lines.append(f"  the platform's own share: {_number(self.own_ms)} ms")
        lines += (f"  {name}: {_number(value)}" for name, value in self.facts.items())
        return "\n".join([*lines, *(f"  {target}" for target in self.targets)])


def _spread(samples: Sequence[float], unit: str = "") -> dict[str, float]:
    return {"median": round(statistics.median(samples), 3), "p95": round(p95(samples, unit), 3)}


def _line(label: str, samples: Sequence[float], unit: str) -> str:
    median, high = _number(statistics.median(samples)), _number(p95(samples, unit))
    return f"{label:<62} median {median:>7}  p95 {high:>7} {unit}".rstrip()


def _number(value: float) -> str:
    return f"{value:.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"
