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

_CONTENT_BYTES = CONTENT_ROW_BYTES + sa.func.length(ReportContent.sealed_content)
_OF_DELETED = (
    sa.select(
        SandboxReport.sandbox_id,
        REPORT_ROW_BYTES
        + sa.func.length(sa.cast(SandboxReport.labels, sa.String))
        + sa.func.coalesce(_CONTENT_BYTES, 0),
    )
    .outerjoin(ReportContent, ReportContent.sandbox_id == SandboxReport.sandbox_id)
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


def kept_since(tx: Transaction) -> float:
    """The report of a sandbox that was deleted by this time has expired, even if it has a row."""
    return tx.now - tx.settings.report_retention_days * limits.DAY


def remove(tx: Transaction, sandbox_ids: Sequence[str], *, only_content: bool = False) -> None:
    tx.sql.flush()
    for table in (ReportContent,) if only_content else (ReportContent, SandboxReport):
        tx.sql.connection().execute(sa.delete(table).where(table.sandbox_id.in_(sandbox_ids)))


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

    Deleted sandboxes' reports go first, oldest first. Live ones then lose all but their usage.
    """
    for query, only_content in ((_OF_DELETED, False), (_CONTENTS, True)):
        while wanted_bytes > 0 and (rows := tx.rows(query, project=project_id)):
            chosen = []
            for sandbox_id, size in rows:
                if wanted_bytes > 0:
                    chosen.append(sandbox_id)
                    wanted_bytes -= size
            remove(tx, chosen, only_content=only_content)
    return wanted_bytes <= 0
