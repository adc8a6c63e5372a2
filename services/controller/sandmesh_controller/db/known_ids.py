"""The sandboxes, stored snapshots and builds that this database has had.

That no row refers to a thing does not make it garbage: the database may be an old backup, or the
wrong one. So only what is also in the ledger is removed from a worker or a store.
"""

from collections.abc import Sequence

import sqlalchemy as sa

from sandmesh_controller import limits
from sandmesh_controller.db import stored_snapshots
from sandmesh_controller.db.models import LedgerEntry, Sandbox, Snapshot
from sandmesh_controller.db.template_models import BuiltTemplate
from sandmesh_controller.db.transaction import Transaction

_ENTERED = sa.select(LedgerEntry.id).where(LedgerEntry.id.in_(sa.bindparam("ids", expanding=True)))
_DUE = (
    sa.select(LedgerEntry)
    .where(LedgerEntry.review_time <= sa.bindparam("before"))
    .order_by(LedgerEntry.review_time)
    .limit(limits.TIMER_BATCH)
)
_DIGESTS = sa.bindparam("digests", expanding=True, type_=sa.String)
_USED_DIGESTS = sa.union(
    *(
        sa.select(column).where(column.in_(_DIGESTS))
        for column in (BuiltTemplate.digest, Sandbox.template_digest, Snapshot.template_digest)
    )
)


def enter(tx: Transaction, entry_id: str, template_digest: str = "") -> None:
    """A snapshot before it is made, a sandbox as its row goes, and a build as it ends."""
    tx.sql.add(LedgerEntry(id=entry_id, template_digest=template_digest, review_time=tx.now))


def sort(tx: Transaction, ids: Sequence[str]) -> tuple[list[str], list[str]]:
    """Of ids that nothing refers to: the garbage, and the unknown, which must be kept."""
    if tx.settings.remove_unknown:
        return list(ids), []
    entered: set[str] = set()
    for start in range(0, len(ids), limits.PRUNE_BATCH):
        entered.update(tx.sql.scalars(_ENTERED, {"ids": ids[start : start + limits.PRUNE_BATCH]}))
    return [each for each in ids if each in entered], [each for each in ids if each not in entered]


def review(tx: Transaction) -> bool:
    """Forgets one batch of what two reviews in a row found unused. Says if there may be more."""
    due = tx.sql.scalars(_DUE, {"before": tx.now - limits.LEDGER_SECONDS}).all()
    unreferenced = set(stored_snapshots.unreferenced(tx, [entry.id for entry in due]))
    digests = [entry.template_digest for entry in due if entry.template_digest]
    used = set(tx.sql.scalars(_USED_DIGESTS, {"digests": digests})) if digests else set()
    for entry in due:
        unused = entry.id in unreferenced and entry.template_digest not in used
        if unused and entry.unused:
            tx.sql.delete(entry)
        else:
            entry.unused, entry.review_time = unused, tx.now
    return bool(due)
