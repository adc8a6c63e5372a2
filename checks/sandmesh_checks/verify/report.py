"""What a run found, as a table or as JSON."""

from collections import Counter
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal

from sandmesh.cli.printing import print_json, say, show_table
from sandmesh_common.host.findings import Finding

FORMAT = 1
EMULATION = (
    "EMULATED: emulation is not a security boundary, whatever these checks say."
    " Run hostile code only with KVM."
)
NEVER_TESTED = (
    "Flaws in the VMM, KVM or the host's kernel, beyond a short table of known ones",
    "Side channels between VMs",
    "Exhaustion of the host's disk or bandwidth",
    "Template builds, previews, secrets that the proxy adds, and most E2B routes",
)

Outcome = Literal["passed", "failed", "not_tested"]


@dataclass(frozen=True)
class Result:
    """The outcome of one check on one worker."""

    check: str
    worker: str | None
    outcome: Outcome
    claim: str
    control: str
    # Why it failed, or was not tested.
    detail: str
    seconds: float


@dataclass
class Report:
    """Everything that one run found, and what it ran on."""

    mode: Literal["host", "deployed"]
    start_time: datetime = field(default_factory=lambda: datetime.now(UTC))
    versions: dict[str, str] = field(default_factory=dict)
    # Each has its `id`, `driver` and `isolation`, and the versions and digests of what it ran.
    workers: list[dict[str, str]] = field(default_factory=list)
    # The host's kernel and set-up, as `doctor` finds them. Empty for a deployment.
    host: list[Finding] = field(default_factory=list)
    boundaries: dict[str, list[Result]] = field(default_factory=dict)
    not_tested: list[str] = field(default_factory=lambda: [*NEVER_TESTED])
    # What went wrong outside any check, such as something that could not be removed.
    errors: list[str] = field(default_factory=list)

    @property
    def passed(self) -> bool:
        outcomes = {result.outcome for results in self.boundaries.values() for result in results}
        unfit = any(finding.result == "failed" for finding in self.host)
        return "passed" in outcomes and "failed" not in outcomes and not self.errors and not unfit

    @property
    def warnings(self) -> list[str]:
        return [EMULATION] if any(worker["isolation"] != "kvm" for worker in self.workers) else []

    def to_json(self) -> dict[str, Any]:
        boundaries = {
            name: {**_counts(results), "checks": results}
            for name, results in self.boundaries.items()
        }
        head = {"format": FORMAT, "passed": self.passed, "warnings": self.warnings}
        return head | asdict(self) | {"boundaries": boundaries}


def _counts(results: list[Result]) -> dict[str, int]:
    counts = Counter(result.outcome for result in results)
    return {outcome: counts[outcome] for outcome in ("passed", "failed", "not_tested")}


def print_report(report: Report, *, as_json: bool) -> None:
    if as_json:
        print_json(report.to_json())
        return
    rows = [(name, result) for name, results in report.boundaries.items() for result in results]
    words = {"passed": "passed", "failed": "FAILED", "not_tested": "not tested"}
    show_table(
        rows,
        False,
        {"BOUNDARY": lambda row: row[0], "CHECK": lambda row: row[1].check}
        | ({"WORKER": lambda row: row[1].worker} if report.mode == "deployed" else {})
        | {"RESULT": lambda row: words[row[1].outcome], "CLAIM": lambda row: row[1].claim},
    )
    _section("Versions", [f"{name}: {value}" for name, value in report.versions.items()])
    for worker in report.workers:
        facts = [f"{name}: {value}" for name, value in worker.items() if value and name != "id"]
        _section(f"Worker {worker['id']}", facts)
    _section("Host", [finding.as_row() for finding in report.host])
    untested = [f"{name} {r.check}: {r.detail}" for name, r in rows if r.outcome == "not_tested"]
    _section("Not tested", [*dict.fromkeys(untested), *report.not_tested])
    failures = [
        f"{name} {r.check}{f' on {r.worker}' if r.worker else ''}: {r.detail}"
        for name, r in rows
        if r.outcome == "failed"
    ]
    failures += [f"host {each.name}: {each}" for each in report.host if each.result == "failed"]
    _section("Failed", [*failures, *report.errors])
    line = "{passed} passed, {failed} failed, {not_tested} not tested"
    totals = [f"{name:<11}{line.format(**_counts(r))}" for name, r in report.boundaries.items()]
    _section("Boundaries", totals)
    for warning in report.warnings:
        say("", warning)


def _section(title: str, lines: list[str]) -> None:
    if lines:
        say("", f"{title}:", *(f"  {line}" for line in lines))
