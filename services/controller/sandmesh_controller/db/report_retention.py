"""Removes sandboxes' reports: on request, with age, and when their project needs the room."""

from collections.abc import Sequence

import sqlalchemy as sa

from sandmesh_controller import limits
from sandmesh_controller.db.report_models import (
    CONTENT_ROW_BYTES,
    REPORT_ROW_BYTES,
    ReportContent,
    SandboxReport,
)
from sandmesh_controller.db.transaction import Transaction

EVICTED = "commands and decisions were removed from it, since its project was out of storage"

_CONTENT_BYTES = CONTENT_ROW_BYTES + sa.func.length(ReportContent.sealed_content)
_OF_DELETED = (
    sa.select(
        SandboxReport.sandbox_id,
        REPORT_ROW_BYTES + sa.func.length(sa.cast(SandboxReport.labels, sa.String)),
    )
    .where(
        SandboxReport.project_id == sa.bindparam("project"), SandboxReport.delete_time.is_not(None)
    )
    .order_by(SandboxReport.delete_time)
    .limit(limits.PRUNE_BATCH)
)
_CONTENTS = (
    sa.select(ReportContent.sandbox_id, _CONTENT_BYTES)
    .where(ReportContent.project_id == sa.bindparam("project"))
    .order_by(ReportContent.sandbox_id)
    .limit(limits.PRUNE_BATCH)
)
_CONTENTS_OF_DELETED = _CONTENTS.join(
    SandboxReport, SandboxReport.sandbox_id == ReportContent.sandbox_id
).where(SandboxReport.delete_time.is_not(None))


def kept_since(tx: Transaction) -> float:
    """The report of a sandbox that was deleted by this time has expired, even if it has a row."""
    return tx.now - tx.settings.report_retention_days * limits.DAY


def remove(tx: Transaction, sandbox_ids: Sequence[str]) -> None:
    tx.sql.flush()
    for table in (ReportContent, SandboxReport):
        tx.sql.connection().execute(sa.delete(table).where(table.sandbox_id.in_(sandbox_ids)))


def _remove_contents(tx: Transaction, sandbox_ids: Sequence[str]) -> None:
    reports = sa.select(SandboxReport).where(SandboxReport.sandbox_id.in_(sandbox_ids))
    for report in tx.sql.scalars(reports).all():
        if EVICTED not in report.gaps:
            report.gaps = [EVICTED, *report.gaps]
    tx.sql.flush()
    contents = sa.delete(ReportContent).where(ReportContent.sandbox_id.in_(sandbox_ids))
    tx.sql.connection().execute(contents)


def remove_matching(tx: Transaction, *conditions: sa.ColumnElement[bool]) -> int:
    """Removes one batch of reports, oldest first, and returns how many."""
    query = sa.select(SandboxReport.sandbox_id).where(*conditions)
    batch = query.order_by(SandboxReport.delete_time).limit(limits.PRUNE_BATCH)
    if sandbox_ids := tx.sql.scalars(batch).all():
        remove(tx, sandbox_ids)
    return len(sandbox_ids)


def remove_expired(tx: Transaction) -> bool:
    """Removes one batch, and says whether there may be more."""
    return remove_matching(tx, SandboxReport.delete_time <= kept_since(tx)) == limits.PRUNE_BATCH


def evict(tx: Transaction, project_id: str, wanted_bytes: int) -> bool:
    """Frees that much of a project's storage, and says whether it could.

    Commands and decisions go first, those of deleted sandboxes before those of live ones. Usage
    goes last, so that one label's long commands cannot erase what another is billed by.
    """
    for query, drop in (
        (_CONTENTS_OF_DELETED, _remove_contents),
        (_CONTENTS, _remove_contents),
        (_OF_DELETED, remove),
    ):
        while wanted_bytes > 0 and (rows := tx.rows(query, project=project_id)):
            chosen = []
            for sandbox_id, size in rows:
                if wanted_bytes > 0:
                    chosen.append(sandbox_id)
                    wanted_bytes -= size
            drop(tx, chosen)
    return wanted_bytes <= 0
