"""The bounds of a sandbox's report, and how its parts are joined.

A worker records a sandbox's *stay* with it, and the controller joins the stays. Both use this, so
that the controller need not trust a worker to have kept to the bounds.
"""

from collections.abc import Iterable, Sequence
from typing import TypeVar

from sandmesh.v1.network_pb2 import EgressLogEntry
from sandmesh.v1.processes_pb2 import Outcome, Process
from sandmesh.v1.reports_pb2 import ReportedCommand
from sandmesh_guest.descriptors import AGENT_PATH

Item = TypeVar("Item", ReportedCommand, EgressLogEntry)

# A whole report must fit in one gRPC message of 4 MiB, also with each denial explained.
MAX_COMMANDS = 5000
MAX_COMMANDS_BYTES = 1 << 20
# Enough for most cells, and 250 of the longest still fit.
MAX_ARGV_BYTES = 4096
# Of allowed and of denied decisions each, so that a busy download cannot push a denial out.
MAX_DECISIONS = 500
MAX_DECISIONS_BYTES = 128 << 10
MAX_GAPS = 8
MAX_GAP_LENGTH = 200

DELETED = "the sandbox was deleted"
EARLIER_RELEASE = (
    "part of its life was not recorded, as under an earlier release: that time's usage may be "
    "missing, and its commands are missing or lack their arguments"
)


def join_commands(parts: Iterable[ReportedCommand]) -> list[ReportedCommand]:
    """Joins the parts that share an id. The first outcome stands, though a rollback may redo it."""
    joined: dict[str, ReportedCommand] = {}
    for part in parts:
        known = joined.setdefault(part.id, part)
        if part.HasField("outcome") and not known.HasField("outcome"):
            known.outcome.CopyFrom(part.outcome)
    return list(joined.values())


def latest_commands(commands: Sequence[ReportedCommand]) -> list[ReportedCommand]:
    return _latest(commands, MAX_COMMANDS, MAX_COMMANDS_BYTES)


def latest_decisions(entries: Iterable[EgressLogEntry]) -> list[EgressLogEntry]:
    """Joins readings of an egress log, and bounds them. A later reading has an entry's count."""
    joined: dict[tuple[int, int], EgressLogEntry] = {}
    for entry in entries:
        # With the time, since a log that was lost is numbered from 1 again.
        known = joined.setdefault((entry.time.ToNanoseconds(), entry.sequence), entry)
        known.count = max(known.count, entry.count)
    ordered = [joined[key] for key in sorted(joined)]
    kept = {
        id(entry)
        for allowed in (False, True)
        for entry in _latest(
            [each for each in ordered if each.allowed == allowed],
            MAX_DECISIONS,
            MAX_DECISIONS_BYTES,
        )
    }
    return [entry for entry in ordered if id(entry) in kept]


def _latest(items: Sequence[Item], most: int, most_bytes: int) -> list[Item]:
    kept = []
    for item in reversed(items[-most:]):
        if (most_bytes := most_bytes - item.ByteSize()) < 0:
            break
        kept.append(item)
    return kept[::-1]


def bare_outcome(outcome: Outcome) -> Outcome:
    """Copies an outcome without its denials, which a report has among its decisions.

    The message goes too: it may be the guest's, or quote a kernel's stderr or the console.
    """
    bare = Outcome()
    bare.CopyFrom(outcome)
    bare.ClearField("message")
    bare.ClearField("denials")
    bare.ClearField("denials_incomplete")
    return bare


def salvage(processes: Iterable[Process], sandbox_id: str) -> list[ReportedCommand]:
    """Makes commands of the process records of an earlier release, which kept no journal.

    Their environments are unknown, so no argument can be masked, and only the program is kept.
    Ids sort by time, which tells a sandbox's own processes from those that it inherited.
    """
    return [
        ReportedCommand(
            id=process.id,
            argv=[process.argv[0][:256]],
            argv_truncated=len(process.argv) > 1,
            start_time=process.start_time,
            outcome=bare_outcome(process.outcome) if process.HasField("outcome") else None,
        )
        for process in processes
        if process.id.removeprefix("prc") > sandbox_id.removeprefix("sbx")
        and process.argv
        and not process.argv[0].startswith(AGENT_PATH)
    ]
