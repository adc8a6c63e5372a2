"""Joins a worker's stay into a report. Joining it again changes nothing, and nothing does I/O."""

import math

from sandmesh.v1.reports_pb2 import CumulativeUsage, ReportedCommand
from sandmesh_common import stays
from sandmesh_common.internal.v1.stays_pb2 import Stay
from sandmesh_controller.db.report_models import SandboxReport

SUMMED = ("cpu_seconds", "running_seconds", "memory_byte_seconds", "commands")
NO_NETWORK = "the egress service did not answer, so network decisions may be missing"
# No honest count is near it, and the sum of very many still fits its column.
_MAX_COUNT = 1 << 42


def usage_of(report: SandboxReport) -> CumulativeUsage:
    summed = {name: getattr(report, name) for name in SUMMED}
    return CumulativeUsage(peak_memory_bytes=report.peak_memory_bytes, **summed)


def join_usage(report: SandboxReport, stay: Stay) -> None:
    """A stay's usage replaces what it said before, and is added to that of earlier stays."""
    if stay.first_generation < report.first_generation:
        return
    if stay.first_generation > report.first_generation:
        report.first_generation = stay.first_generation
        report.earlier_usage = usage_of(report).SerializeToString()
    earlier = CumulativeUsage.FromString(report.earlier_usage)
    for name in SUMMED:
        amount = getattr(stay.usage, name)
        if math.isfinite(amount) and (name != "commands" or amount < _MAX_COUNT):
            # The higher, since two readings can arrive out of order.
            setattr(report, name, max(getattr(report, name), getattr(earlier, name) + amount))
    report.peak_memory_bytes = max(report.peak_memory_bytes, stay.usage.peak_memory_bytes)


def join_gaps(report: SandboxReport, stay: Stay) -> None:
    new = dict.fromkeys(gap[: stays.MAX_GAP_LENGTH] for gap in stay.gaps)
    room = max(0, stays.MAX_GAPS - len(report.gaps))
    report.gaps = report.gaps + [gap for gap in new if gap not in report.gaps][:room]


def join(report: SandboxReport, content: Stay, stay: Stay) -> Stay:
    """Updates `report`, and returns its new content."""
    join_usage(report, stay)
    report.network_entries = max(report.network_entries, stay.network_entries)
    report.gaps = [gap for gap in report.gaps if gap != NO_NETWORK]
    join_gaps(report, stay)
    report.gaps = report.gaps + [NO_NETWORK] * stay.lacks_network
    commands = stays.join_commands([*content.commands, *stay.commands])
    # An outcome alone is of a process that the sandbox inherited, or of one of the worker's own.
    commands = sorted((each for each in commands if each.argv), key=_start_order)
    return Stay(
        commands=stays.latest_commands(commands),
        network=stays.latest_decisions([*content.network, *stay.network]),
    )


def _start_order(command: ReportedCommand) -> int:
    return command.start_time.ToNanoseconds()
