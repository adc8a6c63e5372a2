"""Decides which replica talks to a sandbox's worker: the one that committed the order or policy.

A claim only spares the worker a second call. Nothing depends on it being exclusive, since any order
may be repeated and carries a fence.
"""

import sqlalchemy as sa

from sandmesh_common.database import Database
from sandmesh_controller.db.enums import Order
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import TIMER_BATCH
from sandmesh_controller.sandboxes.state_machine import needs_egress

HELD_BY = sa.select(Sandbox).where(Sandbox.replica == sa.bindparam("replica"))
_HOLDERS = sa.select(Sandbox.replica).where(Sandbox.replica.is_not(None)).distinct()


OrderKey = tuple[Order | None, int, int, str | None]


def order_key(sandbox: Sandbox) -> OrderKey:
    """Identifies a sandbox's current order among all of its orders."""
    return sandbox.order, sandbox.generation, sandbox.order_sequence, sandbox.worker_id


def goals(sandbox: Sandbox) -> tuple[OrderKey | None, int | None]:
    """The order to carry out and the revision of policy to put in force, where there is one."""
    return (
        order_key(sandbox) if sandbox.order else None,
        sandbox.egress_revision if needs_egress(sandbox) else None,
    )


def _goals_as_text(sandbox: Sandbox) -> str | None:
    """What `replica_goal` holds. Another spelling only makes a replica claim the sandbox again."""
    order, revision = goals(sandbox)
    parts = [*(order or ()), *([revision] if revision else [])]
    return " ".join(map(str, parts)) or None


def claim_changed(tx: Transaction) -> None:
    """Claims for this replica each changed sandbox whose goals are new."""
    for sandbox in tx.changed.values():
        goal = _goals_as_text(sandbox)
        if goal != sandbox.replica_goal:
            sandbox.replica, sandbox.replica_goal = tx.replica if goal else None, goal


def absent_holders(tx: Transaction, database: Database) -> list[int]:
    """The replicas that have claims and are no longer connected to the database."""
    holders = tx.sql.scalars(_HOLDERS).all()
    return [
        holder
        for holder in holders
        if holder is not None and not database.is_present(tx.sql.connection(), holder)
    ]


def take_over(tx: Transaction, holder: int) -> int:
    """Claims one batch of an absent replica's sandboxes, and says how many that was."""
    found = tx.sql.scalars(HELD_BY.limit(TIMER_BATCH), {"replica": holder}).all()
    for sandbox in found:
        sandbox.replica = sandbox.replica_goal = None
        tx.touch(sandbox)
    return len(found)
