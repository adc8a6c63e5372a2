"""Waits for a sandbox that someone wants to use, and wakes it if its lifecycle allows."""

import asyncio
from dataclasses import dataclass

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_controller import limits
from sandmesh_controller.clients import load_worker
from sandmesh_controller.db.models import Cause, Command, Operation, Sandbox, State, Verb
from sandmesh_controller.db.runner import Store
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, operations, views
from sandmesh_controller.sandboxes import state_machine


@dataclass(frozen=True)
class Outlook:
    # Its worker, if it can be used now.
    worker: ReportRequest | None = None
    needs_wake: bool = False
    # The open operation that will make it run.
    awaited_id: str = ""


def outlook(tx: Transaction, sandbox: Sandbox) -> Outlook:
    """Raises if the sandbox is not going to run, and may not be woken."""
    if sandbox.ready and sandbox.command in (None, Command.OBSERVE):
        return Outlook(worker=load_worker(tx, sandbox.worker_id)[0])
    line = tx.line(sandbox)
    state = state_machine.eventual_state(sandbox, line)
    if state is State.RUNNING:
        starts = [each.id for each in line if state_machine.TARGETS.get(each.verb) is State.RUNNING]
        return Outlook(awaited_id=starts[-1] if starts else "")
    if state is State.FAILED:
        raise state_machine.wrong_state(sandbox, state, "use it")
    if not sandbox.wake_on_use:
        raise state_machine.wrong_state(sandbox, state, "use it, or set its lifecycle.wake_on_use")
    return Outlook(needs_wake=True)


async def until_ready(
    store: Store, caller: Principal, sandbox_id: str, *, parked: bool = False
) -> ReportRequest:
    """Returns the sandbox's worker. If the wake or start fails, raises why.

    `parked` is a hint that it needs a wake, which saves looking first.
    """
    awaited_id = ""

    def look(tx: Transaction) -> Outlook:
        return judge(tx, access.find_sandbox(tx, caller, sandbox_id))

    def judge(tx: Transaction, sandbox: Sandbox) -> Outlook:
        awaited = tx.sql.get(Operation, awaited_id) if awaited_id and not sandbox.ready else None
        if awaited is not None and awaited.error:
            raise views.stored_error(awaited.error)
        return outlook(tx, sandbox)

    def wake(tx: Transaction) -> Outlook:
        sandbox = access.find_sandbox(tx, caller, sandbox_id)
        found = judge(tx, sandbox)
        if not found.needs_wake:
            return found
        patience = 0.0 if tx.parked else limits.USE_CAPACITY_SECONDS
        operation = operations.enqueue(
            tx, Verb.WAKE, sandbox, Cause.USED, capacity_seconds=patience
        )
        return Outlook(awaited_id=operation.id)

    deadline = asyncio.get_running_loop().time() + limits.MAX_READY_WAIT_SECONDS
    with store.signals.listen(sandbox_id) as changes:
        while (left := deadline - asyncio.get_running_loop().time()) > 0:
            found = Outlook(needs_wake=True) if parked else await store.read(look)
            if found.needs_wake:
                found, parked = await store.write(wake), False
            if found.worker is not None:
                return found.worker
            awaited_id = found.awaited_id
            await changes.wait(left)
    raise ServiceError(Reason.UNAVAILABLE, f"sandbox {sandbox_id} is not ready yet; try again")
