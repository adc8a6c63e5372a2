"""Stores what workers say of sandboxes' stays, and keeps a report when its sandbox is deleted."""

import zlib
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from sandmesh_common.internal.v1.stays_pb2 import Stay
from sandmesh_controller import limits
from sandmesh_controller.db import project_limit, report_retention
from sandmesh_controller.db.enums import Order, State
from sandmesh_controller.db.report_models import CONTENT_ROW_BYTES, ReportContent, SandboxReport
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.sandbox_reports import joining

MOVED = "it left a worker that had not handed over what it did there"

_IDS = sa.bindparam("ids", expanding=True, type_=sa.String)
_ON_WORKER = (
    sa.select(Sandbox.id, Sandbox.project_id, SandboxReport)
    .outerjoin(SandboxReport, SandboxReport.sandbox_id == Sandbox.id)
    .where(
        Sandbox.id.in_(_IDS),
        Sandbox.worker_id == sa.bindparam("worker_id"),
        Sandbox.state != State.DELETED,
    )
)
_UNDELETED = sa.select(Sandbox.id).where(Sandbox.id.in_(_IDS))
_AWAITED = sa.select(SandboxReport.sandbox_id).where(
    SandboxReport.sandbox_id.in_(_IDS), SandboxReport.awaited_worker_id == sa.bindparam("worker_id")
)


def load(tx: Transaction, sandbox: Sandbox) -> SandboxReport:
    """Loads a sandbox's report, or makes an empty one that is not in the session."""
    with tx.sql.no_autoflush:
        found = tx.sql.get(SandboxReport, sandbox.id)
    return found or SandboxReport(sandbox_id=sandbox.id, project_id=sandbox.project_id)


def load_content(tx: Transaction, sandbox_id: str) -> Stay:
    return _open(tx, tx.sql.get(ReportContent, sandbox_id))


def _open(tx: Transaction, row: ReportContent | None) -> Stay:
    if row is None:
        return Stay()
    return Stay.FromString(zlib.decompress(tx.vault.open(row.sealed_content, row.sandbox_id)))


def describe(report: SandboxReport, sandbox: Sandbox) -> None:
    """Copies what a report says of the sandbox itself."""
    report.alias, report.labels = sandbox.alias, sandbox.labels
    report.template, report.create_time = sandbox.template, sandbox.create_time
    if sandbox.report_has_gap and MOVED not in report.gaps:
        report.gaps = [*report.gaps, MOVED]


def keep_after_delete(tx: Transaction, sandbox: Sandbox) -> None:
    """Call it just before a sandbox is marked as deleted."""
    if not tx.settings.report_retention_days:
        report_retention.remove(tx, [sandbox.id])
        return
    report = load(tx, sandbox)
    describe(report, sandbox)
    report.delete_time = tx.now
    if not sandbox.report_is_stored or joining.NO_NETWORK in report.gaps:
        report.awaited_worker_id = sandbox.worker_id
    tx.sql.add(report)


def store_suspended(tx: Transaction, asked: Sandbox, stay: Stay, snapshot_id: str) -> None:
    """Stores the stay that came with the answer to a suspend."""
    sandbox = tx.sandbox(asked.id)
    if sandbox and sandbox.state is not State.DELETED and sandbox.worker_id == asked.worker_id:
        _store(tx, load(tx, sandbox), stay)
        sandbox.reported_snapshot_id = snapshot_id


def store_deleted(tx: Transaction, sandbox_id: str, worker_id: str, stay: Stay) -> None:
    """Stores the stay that came with the answer to a delete, unless the report has been purged."""
    sandbox = tx.sandbox(sandbox_id)
    if sandbox and sandbox.order is Order.DELETE_IF_IDLE and sandbox.worker_id == worker_id:
        # It is marked as deleted next. A worker of an earlier release cannot be asked again.
        _store(tx, load(tx, sandbox), stay)
        return
    report = tx.sql.get(SandboxReport, sandbox_id)
    if report is not None and report.awaited_worker_id == worker_id:
        report.awaited_worker_id = None
        _store(tx, report, stay)


def _store(tx: Transaction, report: SandboxReport, stay: Stay) -> None:
    row = tx.sql.get(ReportContent, report.sandbox_id)
    content = joining.join(report, _open(tx, row), stay).SerializeToString()
    sealed = tx.vault.seal(zlib.compress(content, 1), report.sandbox_id)
    growth = len(sealed) - (len(row.sealed_content) if row else -CONTENT_ROW_BYTES)
    # Before the write, which only SQLite would count at once.
    excess = project_limit.excess(tx, report.project_id, growth if content else 0)
    tx.sql.add(report)
    if row:
        row.sealed_content = sealed
    elif content:
        owner = {"sandbox_id": report.sandbox_id, "project_id": report.project_id}
        tx.sql.add(ReportContent(**owner, sealed_content=sealed))
    report_retention.evict(tx, report.project_id, excess)


def store_usage(tx: Transaction, worker_id: str, stays: Iterable[Stay]) -> None:
    """Stores the usage of a worker's live sandboxes. A row that would not change is not written."""
    by_id = {stay.sandbox_id: stay for stay in stays}
    for ids in _batches([*by_id]):
        rows = tx.sql.execute(_ON_WORKER, {"ids": ids, "worker_id": worker_id}).all()
        for sandbox_id, project_id, report in rows:
            row = report or SandboxReport(sandbox_id=sandbox_id, project_id=project_id)
            joining.join_usage(row, by_id[sandbox_id])
            joining.join_gaps(row, by_id[sandbox_id])
            tx.sql.add(row)


def sort_ended_stays(
    tx: Transaction, worker_id: str, sandbox_ids: Sequence[str]
) -> tuple[list[str], list[str]]:
    """Splits the stays that a worker keeps into those to fetch, and those that it may drop.

    One whose delete is still under way is in neither list.
    """
    awaited: list[str] = []
    spare: list[str] = []
    for ids in _batches(sandbox_ids):
        if gone := sorted(set(ids).difference(tx.sql.scalars(_UNDELETED, {"ids": ids}))):
            found = set(tx.sql.scalars(_AWAITED, {"ids": gone, "worker_id": worker_id}))
            awaited += found
            spare += (each for each in gone if each not in found)
    return awaited, spare


def _batches(ids: Sequence[str]) -> list[Sequence[str]]:
    return [ids[at : at + limits.PRUNE_BATCH] for at in range(0, len(ids), limits.PRUNE_BATCH)]
