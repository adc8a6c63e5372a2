"""Carries out what the rows ask of the workers.

It holds nothing that matters: after a restart, `resume` finds all of its work in the database, and
`take_over` finds that of a replica that has gone.
"""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass

import structlog

from sandmesh._backoff import Backoff
from sandmesh_common.errors import ServiceError
from sandmesh_controller.clients import Clients
from sandmesh_controller.db.enums import Order
from sandmesh_controller.db.prepared_call import PreparedCall
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import RETRY_SECONDS
from sandmesh_controller.sandbox_reports import fetching, storing
from sandmesh_controller.sandboxes import ownership
from sandmesh_controller.workers import observations, orders

log = structlog.get_logger()


@dataclass
class _Job:
    """The task that pursues one goal of one sandbox."""

    goal: object
    # Of the row that the goal is from.
    version: int
    task: asyncio.Task[None]


class Reconciler:
    """Runs one task for each sandbox that has an order, and one for each policy to apply."""

    def __init__(self, db: TransactionRunner, clients: Clients, tasks: asyncio.TaskGroup) -> None:
        self._db = db
        self._replica = db.database.replica
        self._clients = clients
        self._tasks = tasks
        self._jobs: dict[tuple[str, str], _Job] = {}
        self._closed = False

    async def resume(self) -> None:
        """Finds this replica's work that no commit has announced, as when its answer was lost."""
        mine = {"replica": self._replica}
        held = await self._db.read(lambda tx: tx.sql.scalars(ownership.HELD_BY, mine).all())
        self.notice(held, {})

    async def take_over(self) -> None:
        """Claims the sandboxes of replicas that have gone."""
        database = self._db.database
        if not database.shared:
            return
        for holder in await self._db.read(lambda tx: ownership.absent_holders(tx, database)):
            take = functools.partial(ownership.take_over, holder=holder)
            while count := await self._db.write(take, lock_key="take_over"):
                log.info("took over from a replica that has gone", sandboxes=count)

    def close(self) -> None:
        self._closed = True
        for job in self._jobs.values():
            job.task.cancel()

    def notice(self, sandboxes: Iterable[Sandbox], prepared: Mapping[str, PreparedCall]) -> None:
        """Starts and cancels tasks to match these committed rows, which may come out of order."""
        for sandbox in sandboxes:
            is_mine = sandbox.replica == self._replica
            order, revision = ownership.goals(sandbox) if is_mine else (None, None)
            for kind, goal, load, send, first in (
                # The first item begins the log events of its task.
                ("order", order, orders.load_order, self._run_order, prepared.get(sandbox.id)),
                ("egress", revision, orders.load_egress, self._apply_egress, None),
            ):
                key = (sandbox.id, kind)
                if (job := self._jobs.get(key)) and sandbox.row_version >= job.version:
                    job.version = sandbox.row_version
                    if job.goal != goal:
                        # Whatever the worker is doing runs to its end; we only stop listening.
                        self._jobs.pop(key).task.cancel()
                if goal is not None and key not in self._jobs and not self._closed:
                    task = self._tasks.create_task(self._retry(key, load, send, first))
                    self._jobs[key] = _Job(goal, sandbox.row_version, task)

    async def _retry(
        self,
        key: tuple[str, str],
        load: Callable[[Transaction, str], PreparedCall | None],
        send: Callable[[PreparedCall], Awaitable[None]],
        first: PreparedCall | None,
    ) -> None:
        """Makes attempts until there is nothing left to do, or a commit replaces this job.

        Each reads its call afresh, unless it is the first and its commit has prepared that.
        """
        sandbox_id, kind = key
        last_problem = ""
        try:
            for delay in Backoff(*RETRY_SECONDS):
                try:
                    call = first or await self._db.read(lambda tx: load(tx, sandbox_id))
                    first = None
                    if call is None or call.sandbox.replica != self._replica:
                        return
                    await send(call)
                except ServiceError as error:
                    if error.message != last_problem:
                        log.warning(
                            f"{kind} will be retried", sandbox=sandbox_id, why=error.message
                        )
                    last_problem = error.message
                except Exception:
                    log.exception(f"{kind} failed unexpectedly", sandbox=sandbox_id)
                await asyncio.sleep(delay)
        finally:
            if key in self._jobs and self._jobs[key].task is asyncio.current_task():
                del self._jobs[key]

    async def _run_order(self, prepared: PreparedCall) -> None:
        answer = await orders.send_order(self._clients, prepared)
        asked = prepared.sandbox
        if answer.error is not None:
            log.warning(f"{asked.order} failed", sandbox=asked.id, why=answer.error.message)
        await self._store_stay(prepared, answer)
        # Allowed on a full disk, so that work which was accepted can end.
        # A VM does not outlive a power loss, so a resume need not wait for the disk. A start must:
        # if its answer were lost, it would be made again, or fail after it had succeeded.
        resumed = answer.error is None and asked.order is Order.RESUME
        await self._db.write(
            lambda tx: observations.record_answer(tx, asked, answer),
            durable=not resumed,
            allow_on_full_disk=True,
            lock_key=asked.project_id,
        )

    async def _store_stay(self, prepared: PreparedCall, answer: observations.Answer) -> None:
        """Stores what a suspend or a delete gave. The write of the answer then flushes it."""
        asked, seen = prepared.sandbox, answer.observation
        if answer.stay is not None:
            work = functools.partial(
                storing.store_deleted,
                sandbox_id=asked.id,
                worker_id=prepared.worker.id,
                stay=answer.stay,
            )
        elif seen is not None and seen.HasField("stay"):
            work = functools.partial(
                storing.store_suspended, asked=asked, stay=seen.stay, snapshot_id=seen.snapshot.id
            )
        else:
            return
        await fetching.store(self._db, work, lock_key=asked.project_id, durable=False)

    async def _apply_egress(self, prepared: PreparedCall) -> None:
        seen = await orders.send_egress(self._clients, prepared)

        def record(tx: Transaction) -> None:
            if sandbox := tx.sandbox(prepared.sandbox.id):
                observations.observe(tx, sandbox, seen)

        await self._db.write(record, allow_on_full_disk=True, lock_key=prepared.sandbox.project_id)
