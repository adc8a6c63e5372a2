"""Which replica talks to a sandbox's worker: the one that committed what there is to say.

A claim only spares the worker a second call. Nothing depends on it being exclusive, since any
command may be repeated and carries a fence.
"""

import sqlalchemy as sa

from sandmesh_common.database import Database
from sandmesh_controller.db.models import Command, Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import TIMER_BATCH
from sandmesh_controller.sandboxes.state_machine import needs_egress

HELD_BY = sa.select(Sandbox).where(Sandbox.replica == sa.bindparam("replica"))
_HOLDERS = sa.select(Sandbox.replica).where(Sandbox.replica.is_not(None)).distinct()


def command_key(sandbox: Sandbox) -> tuple[Command | None, int, int, str | None]:
    """Tells one command of a sandbox from its others."""
    return sandbox.command, sandbox.generation, sandbox.command_sequence, sandbox.worker_id


def goals(sandbox: Sandbox) -> tuple[object, object]:
    """The command to carry out and the revision of policy to put in force, where there is one."""
    return (
        command_key(sandbox) if sandbox.command else None,
        sandbox.egress_revision if needs_egress(sandbox) else None,
    )


def claim_changed(tx: Transaction) -> None:
    for sandbox in tx.changed.values():
        wanted = goals(sandbox)
        goal = repr(wanted) if any(wanted) else None
        if goal != sandbox.replica_goal:
            sandbox.replica, sandbox.replica_goal = tx.replica if goal else None, goal


def absent_holders(tx: Transaction, database: Database) -> list[int]:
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
