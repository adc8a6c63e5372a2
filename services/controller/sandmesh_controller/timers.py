"""What happens because time has passed: deadlines, expiry, lost workers, and forgetting."""

import asyncio
import math

import sqlalchemy as sa
import structlog
from sqlalchemy import orm

from sandmesh_common.errors import ServiceError
from sandmesh_common.internal.v1.authority_pb2 import RevokeSessionRequest
from sandmesh_controller import limits
from sandmesh_controller.clients import Peers, answer_of
from sandmesh_controller.db import known_ids
from sandmesh_controller.db.models import Event, Operation, Request, Sandbox, Session, State, Worker
from sandmesh_controller.db.preview_model import Preview
from sandmesh_controller.db.runner import Store
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.scheduling import drains
from sandmesh_controller.workers import observations
from sandmesh_controller.workers.reconciler import Reconciler
from sandmesh_controller.workers.uptime import Wakefulness

log = structlog.get_logger()

_IS_DUE = Sandbox.due_time <= sa.bindparam("now")
_DUE = sa.select(Sandbox).where(_IS_DUE).order_by(Sandbox.due_time).limit(limits.TIMER_BATCH)
_IS_SILENT = Worker.lease_expire_time <= sa.bindparam("silent_since")
# Also what was asked of a worker after it was lost, such as a delete.
_IS_STRANDED = (Sandbox.worker_id.in_(sa.select(Worker.id).where(_IS_SILENT))) & (
    Sandbox.command.is_not(None) | Sandbox.state.in_([State.RUNNING, State.PAUSED])
)
_STRANDED = sa.select(Sandbox).where(_IS_STRANDED).limit(limits.TIMER_BATCH)
_ANYTHING_DUE = sa.select(sa.exists().where(_IS_DUE) | sa.exists().where(_IS_STRANDED))
_UNREVOKED = sa.select(Session.id).where(Session.revoke_due == sa.true()).limit(limits.TIMER_BATCH)


class Timers:
    def __init__(self, store: Store, peers: Peers, reconciler: Reconciler) -> None:
        self._store = store
        self._peers = peers
        self._reconciler = reconciler
        self._awake = Wakefulness(store)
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
        self._store.vault.refresh()
        now = self._store.clock()
        silent_since = now - self._store.settings.worker_grace_seconds
        if silent_since < self._awake.since() + limits.LEASE_SECONDS:
            silent_since = 0.0
        times = {"now": now, "silent_since": silent_since}
        while await self._store.read(lambda tx: tx.sql.scalar(_ANYTHING_DUE, times)):
            await self._store.write(lambda tx: _fire(tx, times), allow_on_full_disk=True)
        await self._reconciler.take_over()
        if await self._store.read(drains.any_open):
            await self._store.write(drains.advance_all, allow_on_full_disk=True)
        if abs(now - self._backstop_time) >= limits.BACKSTOP_SECONDS:
            self._backstop_time = now
            await self._reconciler.resume()
            for session_id in await self._store.read(lambda tx: list(tx.sql.scalars(_UNREVOKED))):
                await revoke_session(self._store, self._peers, session_id)
        if abs(now - self._prune_time) >= limits.PRUNE_INTERVAL_SECONDS:
            self._prune_time = now
            while await self._store.write(_prune, durable=False):
                pass


async def revoke_session(store: Store, peers: Peers, session_id: str) -> None:
    request = RevokeSessionRequest(session_id=session_id)
    await answer_of(peers.tokens.RevokeSession(request, timeout=limits.BACKSTOP_SECONDS))
    done = sa.update(Session).where(Session.id == session_id).values(revoke_due=False)
    await store.write(lambda tx: tx.sql.execute(done).close(), durable=False)


def _fire(tx: Transaction, times: dict[str, float]) -> None:
    tx.now = max(tx.now, times["now"])
    for sandbox in tx.sql.scalars(_STRANDED, times).all():
        log.warning("a sandbox's worker is lost", sandbox=sandbox.id, worker=sandbox.worker_id)
        observations.lose(tx, sandbox)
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
