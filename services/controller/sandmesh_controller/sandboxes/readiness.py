"""Waits for a sandbox that someone wants to use, and wakes it if its lifecycle allows."""

import asyncio
from dataclasses import dataclass

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller import limits
from sandmesh_controller.db import project_limit
from sandmesh_controller.db.enums import Cause, Order, State, Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import WorkerInfo, load_worker
from sandmesh_controller.resources import access, operations, views
from sandmesh_controller.sandboxes import state_machine


@dataclass(frozen=True)
class Readiness:
    """Whether a sandbox can be used now, and if not, what must happen first."""

    # Its worker, if it can be used now.
    worker: WorkerInfo | None = None
    needs_wake: bool = False
    # The open operation that will make it run.
    awaited_id: str = ""


def check(tx: Transaction, sandbox: Sandbox) -> Readiness:
    """Reads a sandbox's readiness. Raises if it is not going to run, and may not be woken."""
    # The worker of a held sandbox knows best whether it still is, and says why.
    if (sandbox.ready or sandbox.held) and sandbox.order in (None, Order.OBSERVE):
        return Readiness(worker=load_worker(tx, sandbox.worker_id))
    queue = tx.operation_queue(sandbox)
    state = state_machine.eventual_state(sandbox, queue)
    if state is State.RUNNING:
        starts = [
            each.id for each in queue if state_machine.TARGETS.get(each.verb) is State.RUNNING
        ]
        return Readiness(awaited_id=starts[-1] if starts else "")
    if state is State.FAILED:
        raise state_machine.wrong_state(sandbox, state, "use it")
    if any(each.disk_only and each.verb is Verb.SUSPEND for each in queue) or (
        sandbox.state is State.SUSPENDED and sandbox.snapshot_is_disk_only
    ):
        # Whoever uses it expects the programs that it ran, and a boot is never done unasked.
        raise state_machine.wrong_state(sandbox, state, "boot its disk, since it has no memory")
    if not sandbox.wake_on_use:
        raise state_machine.wrong_state(sandbox, state, "use it, or set its lifecycle.wake_on_use")
    return Readiness(needs_wake=True)


async def until_ready(db: TransactionRunner, caller: Principal, sandbox_id: str) -> WorkerInfo:
    """Waits until the sandbox is ready, and returns its worker.

    If the wake or start fails, raises why.
    """
    awaited_id = ""

    def look(tx: Transaction) -> Readiness:
        return judge(tx, access.find_sandbox(tx, caller, sandbox_id))

    def judge(tx: Transaction, sandbox: Sandbox) -> Readiness:
        awaited = tx.sql.get(Operation, awaited_id) if awaited_id and not sandbox.ready else None
        # A rollback that fails leaves the sandbox as it was, so it can still be woken.
        if awaited is not None and awaited.error and awaited.verb is not Verb.ROLLBACK:
            raise views.stored_error(awaited.error)
        return check(tx, sandbox)

    def wake(tx: Transaction) -> Readiness:
        sandbox = access.find_sandbox(tx, caller, sandbox_id)
        found = judge(tx, sandbox)
        if not found.needs_wake:
            return found
        project_limit.admit(tx, sandbox.project_id)
        wait_seconds = 0.0 if tx.shutting_down else limits.USE_CAPACITY_SECONDS
        operation = operations.enqueue(
            tx, Verb.WAKE, sandbox, Cause.USED, capacity_seconds=wait_seconds
        )
        return Readiness(awaited_id=operation.id)

    deadline = asyncio.get_running_loop().time() + limits.MAX_READY_WAIT_SECONDS
    with db.signals.listen(sandbox_id) as changes:
        while (left := deadline - asyncio.get_running_loop().time()) > 0:
            found = await db.read(look)
            if found.needs_wake:
                found = await db.write(wake, lock_key=caller.project_id)
            if found.worker is not None:
                return found.worker
            awaited_id = found.awaited_id
            await changes.wait(left)
    raise ServiceError(Reason.UNAVAILABLE, f"sandbox {sandbox_id} is not ready yet; try again")
