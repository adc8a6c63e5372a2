"""Does periodic work: deadlines, expiry, lost workers, drains, and pruning old rows."""

import asyncio
import math

import sqlalchemy as sa
import structlog
from sqlalchemy import orm

from sandmesh_common.errors import ServiceError
from sandmesh_controller import limits
from sandmesh_controller.clients import Clients
from sandmesh_controller.db import known_ids
from sandmesh_controller.db.models import Event, Operation, Request, Sandbox, State, Worker
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.session_models import Preview, Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.sandboxes import attachments
from sandmesh_controller.scheduling import drains
from sandmesh_controller.workers import observations
from sandmesh_controller.workers.reconciler import Reconciler
from sandmesh_controller.workers.uptime import Uptime

log = structlog.get_logger()

_IS_DUE = Sandbox.due_time <= sa.bindparam("now")
_DUE = sa.select(Sandbox).where(_IS_DUE).order_by(Sandbox.due_time).limit(limits.TIMER_BATCH)
_IS_SILENT = Worker.lease_expire_time <= sa.bindparam("silent_since")
# Also what was asked of a worker after it was lost, such as a delete.
_IS_STRANDED = (Sandbox.worker_id.in_(sa.select(Worker.id).where(_IS_SILENT))) & (
    Sandbox.order.is_not(None) | Sandbox.state.in_([State.RUNNING, State.PAUSED])
)
_STRANDED = sa.select(Sandbox).where(_IS_STRANDED).limit(limits.TIMER_BATCH)
_ANYTHING_DUE = sa.select(sa.exists().where(_IS_DUE) | sa.exists().where(_IS_STRANDED))


class Timers:
    """Runs the periodic work, on every replica."""

    def __init__(self, db: TransactionRunner, clients: Clients, reconciler: Reconciler) -> None:
        self._db = db
        self._clients = clients
        self._reconciler = reconciler
        self._uptime = Uptime(db)
        self._backstop_time = self._prune_time = -math.inf

    async def run(self) -> None:
        while True:
            try:
                await self.tick()
            except ServiceError as error:
                log.warning("a timer will be retried", why=error.message)
            except Exception:
                log.exception("a timer failed unexpectedly")
            await asyncio.sleep(limits.TICK_SECONDS)

    async def tick(self) -> None:
        """Does all that is due now."""
        self._db.vault.refresh()
        now = self._db.clock()
        silent_since = now - self._db.settings.worker_grace_seconds
        if silent_since < self._uptime.since() + limits.LEASE_SECONDS:
            silent_since = 0.0
        times = {"now": now, "silent_since": silent_since}
        while await self._db.read(lambda tx: tx.sql.scalar(_ANYTHING_DUE, times)):
            await self._db.write(
                lambda tx: _fire(tx, times), allow_on_full_disk=True, lock_key="deadlines"
            )
        await self._reconciler.take_over()
        if await self._db.read(drains.any_open):
            await self._db.write(drains.advance_all, allow_on_full_disk=True, lock_key="drains")
        if abs(now - self._backstop_time) >= limits.BACKSTOP_SECONDS:
            self._backstop_time = now
            await self._reconciler.resume()
            await attachments.send_revocations(self._db, self._clients, lock_key="revocations")
        if abs(now - self._prune_time) >= limits.PRUNE_INTERVAL_SECONDS:
            self._prune_time = now
            while await self._db.write(_prune, durable=False, lock_key="prune"):
                pass


def _fire(tx: Transaction, times: dict[str, float]) -> None:
    tx.now = max(tx.now, times["now"])
    for sandbox in tx.sql.scalars(_STRANDED, times).all():
        log.warning("a sandbox's worker is lost", sandbox=sandbox.id, worker=sandbox.worker_id)
        observations.mark_lost(tx, sandbox)
    for sandbox in tx.sql.scalars(_DUE, times).all():
        tx.touch(sandbox)


def _prune(tx: Transaction) -> bool:
    """Forgets one batch of what is past its retention, and says whether there may be more."""
    more = known_ids.review(tx)
    for table, time, seconds in (
        (Request, Request.create_time, limits.RETENTION_SECONDS),
        # Later than the requests that refer to them.
        (Operation, Operation.end_time, limits.RETENTION_SECONDS + limits.PRUNE_INTERVAL_SECONDS),
        (Event, Event.time, limits.RETENTION_SECONDS),
        (Preview, Preview.expire_time, 0),
        (Session, Session.token_time, limits.SESSION_RETENTION_SECONDS),
    ):
        key = orm.class_mapper(table).primary_key
        batch = sa.select(*key).where(time < tx.now - seconds).order_by(time)
        old = sa.delete(table).where(sa.tuple_(*key).in_(batch.limit(limits.PRUNE_BATCH)))
        if table is Operation:
            # An open operation still needs the results of its parts.
            parents = sa.select(Operation.id).where(Operation.end_time.is_(None))
            old = old.where(Operation.parent_id.is_(None) | Operation.parent_id.not_in(parents))
        more |= tx.sql.connection().execute(old).rowcount == limits.PRUNE_BATCH
    return more
