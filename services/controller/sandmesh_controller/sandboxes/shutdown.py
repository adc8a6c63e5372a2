"""Suspends every sandbox for `sandmesh down`, and brings them back for `sandmesh up`.

A sandbox is parked for as long as it has a `parked_state`. A wake that fails leaves that set, so
each `up` tries again until the sandbox runs, or its owner suspends or deletes it.
"""

from collections import defaultdict
from collections.abc import Sequence

import sqlalchemy as sa

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import controller_pb2 as pb
from sandmesh_controller import limits
from sandmesh_controller.clients import load_worker
from sandmesh_controller.db.models import Cause, Operation, Sandbox, State, Verb
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import operations, views
from sandmesh_controller.sandboxes import lifecycle
from sandmesh_controller.scheduling import placement, restores
from sandmesh_controller.scheduling.capacity import load_rooms

_HOUSED = sa.select(Sandbox).where(Sandbox.reserved == sa.true(), Sandbox.state != State.DELETED)
_PARKED = sa.select(Sandbox).where(Sandbox.parked_state.is_not(None)).order_by(Sandbox.id)
# A worker's errors of these kinds say only what went wrong.
_WITHOUT_WAY_OUT = (Reason.START_FAILED, Reason.INTERNAL, Reason.DEADLINE_EXCEEDED)


def park(tx: Transaction) -> list[str]:
    """Begins to suspend every sandbox that holds room, and returns those operations' ids."""
    aborted = ServiceError(Reason.OPERATION_ABORTED, "the stack went down again")
    for sandbox in tx.sql.scalars(_PARKED).all():
        if not sandbox.reserved:
            # The last `up` is still waiting for room. The next must not find that wait used up.
            for operation in _of_startup(tx, sandbox):
                lifecycle.abandon(tx, sandbox, operation, aborted)
                tx.touch(sandbox)
    suspends = []
    for sandbox in tx.sql.scalars(_HOUSED).all():
        line = tx.line(sandbox)
        if not line or line[-1].cause is not Cause.SHUTDOWN:
            line = [operations.enqueue(tx, Verb.SUSPEND, sandbox, Cause.SHUTDOWN)]
        suspends.append(line[-1].id)
    return suspends


def forecast(tx: Transaction) -> pb.Wakes:
    """Places every parked sandbox in the order of `unpark`, on copies of the workers' rooms."""
    wakes, rooms = pb.Wakes(), load_rooms(tx)
    for sandbox in tx.sql.scalars(_PARKED):
        need = placement.need_to_wake(sandbox, load_worker(tx, sandbox.worker_id)[0])
        if refusal := placement.set_aside(need, rooms):
            verdict = "cannot wake" if refusal.retry_after is None else "may not wake"
            wakes.failures.append(f"{_name(sandbox)} {verdict}: {refusal.message}")
        elif sandbox.parked_state is State.PAUSED:
            wakes.paused += 1
        else:
            wakes.running += 1
    return wakes


def unpark(tx: Transaction) -> pb.UnparkResponse:
    tx.room_changed = True
    response, patience = pb.UnparkResponse(), limits.UNPARK_CAPACITY_SECONDS
    for sandbox in tx.sql.scalars(_PARKED).all():
        verbs = [Verb.WAKE, Verb.PAUSE] if sandbox.parked_state is State.PAUSED else [Verb.WAKE]
        begun = _of_startup(tx, sandbox) or [
            operations.enqueue(tx, verb, sandbox, Cause.STARTUP, capacity_seconds=patience)
            for verb in verbs
        ]
        response.waking += 1
        response.operation_ids.extend(operation.id for operation in begun)
    return response


def outcome(tx: Transaction, operation_ids: Sequence[str]) -> pb.WaitForWakesResponse:
    """What has come of `unpark`'s operations so far."""
    by_sandbox: dict[str, list[Operation]] = defaultdict(list)
    for operation_id in operation_ids:
        if (operation := tx.sql.get(Operation, operation_id)) and operation.sandbox_id:
            by_sandbox[operation.sandbox_id].append(operation)
    response = pb.WaitForWakesResponse()
    for sandbox_id, parts in by_sandbox.items():
        sandbox = tx.sandbox(sandbox_id)
        if sandbox is None or sandbox.state is State.DELETED:
            continue
        if any(part.end_time is None for part in parts):
            response.waking += 1
        elif failed := next((part for part in parts if part.error), None):
            response.ended.failures.append(_failure(sandbox, failed))
        elif parts[-1].verb is Verb.PAUSE:
            response.ended.paused += 1
        else:
            response.ended.running += 1
    return response


def _failure(sandbox: Sandbox, operation: Operation) -> str:
    error = views.stored_error(operation.error or b"")
    if sandbox.state is State.FAILED:
        return f"{_name(sandbox)} has failed: {error.message}; restart it, which keeps its disk"
    if operation.verb is Verb.PAUSE:
        return f"{_name(sandbox)} woke, but was not paused again: {error.message}"
    advice = f"; wake it again, or {restores.RESTART}" if error.reason in _WITHOUT_WAY_OUT else ""
    return (
        f"{_name(sandbox)} did not wake: {error.message}{advice}. It stays suspended, and the "
        "next `sandmesh up` tries again"
    )


def _of_startup(tx: Transaction, sandbox: Sandbox) -> list[Operation]:
    return [operation for operation in tx.line(sandbox) if operation.cause is Cause.STARTUP]


def _name(sandbox: Sandbox) -> str:
    return f"{sandbox.id} ({sandbox.alias})" if sandbox.alias else sandbox.id
