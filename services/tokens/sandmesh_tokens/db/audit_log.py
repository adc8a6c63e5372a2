"""The audit log's table. Nothing changes an entry, and the oldest are removed first."""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import islice

import sqlalchemy as sa
import structlog

from sandmesh.v1.audit_pb2 import AuditEntry, ListAuditEntriesRequest, ListAuditEntriesResponse
from sandmesh_common.database import Database, stored_bytes
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import first_id_at, from_dns_label, is_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.paging import Page
from sandmesh_tokens import limits
from sandmesh_tokens.db.schema import audit_entries

log = structlog.get_logger()

# An entry's id begins with its time, so one index serves both paging and a range of times.
_PREFIX = "aud"
_ID = audit_entries.c.id


def append(sql: sa.Connection, entries: Sequence[AuditEntry], limit_bytes: int) -> int:
    """Inserts the entries that are not there yet, so a batch is safe to send again.

    Those of a project at its limit take the place of its oldest. Returns how many were evicted.
    """
    existing = set(sql.scalars(sa.select(_ID).where(_ID.in_([entry.id for entry in entries]))))
    rows = [
        {
            "id": entry.id,
            "project_id": entry.project_id,
            "subject": entry.subject,
            "sandbox_id": entry.resources.get("sandbox_id", ""),
            "entry": entry.SerializeToString(),
        }
        for entry in entries
        if entry.id not in existing
    ]
    sizes: dict[str, list[int]] = {}
    for entry in entries:
        if entry.id not in existing:
            sizes.setdefault(entry.project_id, []).append(entry.ByteSize())
    evicted = sum(
        _evict(sql, project_id, len(new), sum(new))
        for project_id, new in sizes.items()
        if stored_bytes.of_project(sql, project_id, stored_bytes.AUDIT) >= limit_bytes
    )
    if rows:
        sql.execute(audit_entries.insert(), rows)
    return evicted


def _evict(sql: sa.Connection, project_id: str, count: int, size: int) -> int:
    """Deletes the project's oldest entries: at least `count` of them, and `size` bytes."""
    own = audit_entries.c.project_id == project_id
    oldest = sa.select(_ID, sa.func.length(audit_entries.c.entry)).where(own).order_by(_ID)
    evicted = 0
    while (evicted < count or size > 0) and (found := sql.execute(oldest.limit(count)).all()):
        ids = []
        for entry_id, length in found:
            if evicted < count or size > 0:
                ids.append(entry_id)
                evicted, size = evicted + 1, size - length
        sql.execute(audit_entries.delete().where(_ID.in_(ids)))
    return evicted


def list_page(
    sql: sa.Connection, caller: Principal, request: ListAuditEntriesRequest
) -> ListAuditEntriesResponse:
    if request.all_projects and not caller.operator:
        raise ServiceError(
            Reason.PERMISSION_DENIED,
            "only an operator can read every project's entries",
            field="all_projects",
        )
    request.sandbox_id = from_dns_label(request.sandbox_id)
    if request.sandbox_id and not is_id(request.sandbox_id, "sbx"):
        raise ServiceError(
            Reason.INVALID_FIELD, "sandbox_id must be an id, not an alias", field="sandbox_id"
        )
    if request.subject and not any(is_id(request.subject, kind) for kind in ("usr", "key")):
        raise ServiceError(
            Reason.INVALID_FIELD, "subject must be a user's id or an API key's", field="subject"
        )
    start, end = (_bound(request, name) for name in ("start_time", "end_time"))
    wanted = {
        "project_id": "" if request.all_projects else caller.project_id,
        "sandbox_id": request.sandbox_id,
        "subject": request.subject,
    }
    filters = ("audit", wanted, start, end)
    page = Page.of(request.page_size, request.page_token, *filters, descending=request.newest_first)
    query = sa.select(_ID, audit_entries.c.entry).where(
        page.follows(_ID),
        start <= _ID,
        end > _ID if end else sa.true(),
        *(audit_entries.c[name] == value for name, value in wanted.items() if value),
    )
    searched = replace(page, size=limits.AUDIT_ENTRIES_PER_SEARCH) if request.hide_reads else page
    found = sql.execute(query.order_by(page.order(_ID)).limit(searched.fetch)).all()
    rows, search_token = searched.cut(found, key=lambda row: row.id)
    parsed = (AuditEntry.FromString(row.entry) for row in rows)
    shown = (entry for entry in parsed if not (request.hide_reads and _is_read(entry)))
    entries, token = page.cut(list(islice(shown, page.fetch)), key=lambda entry: entry.id)
    return ListAuditEntriesResponse(audit_entries=entries, next_page_token=token or search_token)


def _is_read(entry: AuditEntry) -> bool:
    return entry.outcome == "OK" and entry.method.partition("/")[2].startswith(("Get", "List"))


def _bound(request: ListAuditEntriesRequest, name: str) -> str:
    if not request.HasField(name):  # type: ignore[arg-type]
        return ""
    moment = getattr(request, name)
    # Entries are timed to the millisecond, so a bound between two of them means the later.
    return first_id_at(_PREFIX, moment.seconds * 1000 - (-moment.nanos // 1_000_000))


def prune_batch(sql: sa.Connection, before: float) -> int:
    """Deletes one batch of entries older than `before`, and returns how many."""
    old = sa.select(_ID).where(first_id_at(_PREFIX, int(before * 1000)) > _ID)
    some = old.order_by(_ID).limit(limits.AUDIT_ENTRIES_PER_PRUNE)
    return sql.execute(audit_entries.delete().where(_ID.in_(some))).rowcount


async def prune_forever(database: Database, days: float) -> None:
    """Periodically deletes the entries that are older than `days`."""

    def prune(sql: sa.Connection) -> int:
        return prune_batch(sql, time.time() - days * 86400)

    while True:
        try:
            while (
                await database.write(prune, allow_on_full_disk=True)
                == limits.AUDIT_ENTRIES_PER_PRUNE
            ):
                pass
        except (ServiceError, sa.exc.OperationalError) as error:
            log.warning("old audit entries stay for now", error=str(error))
        await asyncio.sleep(limits.PRUNE_SECONDS)
