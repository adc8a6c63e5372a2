"""Runs the chosen benchmarks, and prints each row as it is measured."""

import importlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

import structlog
import uvloop

from sandmesh_bench import figures, machine
from sandmesh_bench.catalog import BENCHMARKS, WITHOUT_A_STACK
from sandmesh_bench.figures import Row
from sandmesh_bench.plan import Plan
from sandmesh_bench.rig import Rig, open_rig
from sandmesh_bench.settings import capacity_for, host_settings
from sandmesh_checks.harness.failure import NotTested
from sandmesh_checks.harness.stack import Stack, start_stack
from sandmesh_local.stack.layout import search_path


@dataclass
class Report:
    """Runs benchmarks, and collects their rows and errors."""

    as_json: bool
    driver: dict[str, str] | None = None
    rows: list[Row] = field(default_factory=list)
    # Why a benchmark could not be measured.
    errors: dict[str, str] = field(default_factory=dict)

    def say(self, text: object) -> None:
        print(text, file=sys.stderr if self.as_json else sys.stdout, flush=True)

    async def measure(self, name: str, given: Rig | Plan) -> None:
        module, function, _ = BENCHMARKS[name]
        try:
            rows = await getattr(importlib.import_module(f"sandmesh_bench.{module}"), function)(
                given
            )
        except NotTested as reason:
            self.say(f"\n{name} was left out: {reason}")
        except Exception as error:
            self.fail(name, error)
        else:
            self.rows += rows
            self.say("".join(f"\n{row}\n" for row in rows).rstrip())

    def fail(self, name: str, error: BaseException) -> None:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        self.errors[name] = str(error) or repr(error)
        self.say(f"\n{name} could not be measured: {self.errors[name]}")


def run(plan: Plan, names: Sequence[str], *, as_json: bool) -> bool:
    """Runs the benchmarks and prints the report. False if something could not be measured."""
    # The floor is made of the worker's parts, which log.
    structlog.configure(logger_factory=structlog.WriteLoggerFactory(sys.stderr))
    os.environ["PATH"] = search_path()
    report, version = Report(as_json), importlib.metadata.version("sandmesh")
    host = {
        "hardware": machine.hardware(),
        "kernel": os.uname().release,
        "load_at_start": round(os.getloadavg()[0], 2),
    }
    report.say(
        "Sandmesh {} on {hardware}, Linux {kernel}, load {load_at_start}".format(version, **host)
    )
    if on_a_stack := [name for name in names if name not in WITHOUT_A_STACK]:
        try:
            with start_stack(host_settings() | capacity_for(plan)) as stack:
                uvloop.run(_measure_on(stack, plan, on_a_stack, report))
        except Exception as error:
            report.fail("the stack", error)
    for name in names:
        if name in WITHOUT_A_STACK:
            uvloop.run(report.measure(name, plan))
    targets = [target for row in report.rows for target in row.targets]
    report.say(f"\n{sum(target.met for target in targets)} of {len(targets)} targets met")
    if as_json:
        result = {
            "format": figures.FORMAT,
            "version": version,
            "host": host,
            "driver": report.driver,
            "plan": asdict(plan),
            "rows": [row.to_json() for row in report.rows],
            "errors": report.errors,
        }
        print(json.dumps(result, indent=2))
    return not report.errors


async def _measure_on(stack: Stack, plan: Plan, names: Sequence[str], report: Report) -> None:
    async with open_rig(plan, stack) as rig:
        driver = rig.floor.driver
        isolation = "kvm" if driver.hardware_isolation else "emulated"
        report.driver = {"name": driver.name, "version": driver.version, "isolation": isolation}
        report.say(f"Driver: {driver.name} {driver.version}, {isolation}; 1 vCPU and 512 MiB")
        if not driver.hardware_isolation:
            report.say("Under emulation, only the platform's own share carries over to KVM.")
        for name in names:
            await report.measure(name, rig)
            await rig.clear()
