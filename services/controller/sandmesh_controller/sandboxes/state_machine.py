"""The state machine's decisions. Everything here is a pure function of rows."""

from collections.abc import Iterable
from dataclasses import dataclass

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_controller.db.enums import Cause, Order, State, Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.resources.views import stored_error

TARGETS = {
    Verb.CREATE: State.RUNNING,
    Verb.WAKE: State.RUNNING,
    Verb.RESTART: State.RUNNING,
    Verb.ROLLBACK: State.RUNNING,
    Verb.PAUSE: State.PAUSED,
    Verb.SUSPEND: State.SUSPENDED,
}


@dataclass(frozen=True)
class Finish:
    """End the operation: the sandbox is as it wants."""


@dataclass(frozen=True)
class Refuse:
    """End the operation with an error."""

    error: ServiceError


@dataclass(frozen=True)
class Issue:
    """Send an order to the sandbox's worker."""

    order: Order


Step = Finish | Refuse | Issue


def next_step(sandbox: Sandbox, operation: Operation) -> Step | None:
    """What to do for the first operation in a sandbox's queue. `None` is to wait."""
    if sandbox.order is not None or sandbox.awaits_snapshot:
        return None
    verb = operation.verb
    match verb, sandbox.state:
        case Verb.RESTART, _ if not operation.begun:
            # One that has never run has no disk to keep, so it starts from its source again.
            # A snapshot's memory fits no other size, so then only its disk is used.
            boots_disk = sandbox.has_run or (operation.size and sandbox.snapshot_id)
            return Issue(Order.RESTART if boots_disk else Order.START)
        case Verb.ROLLBACK, _ if not operation.begun:
            return Issue(Order.ROLLBACK)
        case _, State.FAILED if sandbox.failure and (operation.begun or verb is Verb.CREATE):
            return Refuse(stored_error(sandbox.failure))
        case Verb.CREATE | Verb.WAKE | Verb.RESTART | Verb.ROLLBACK, State.RUNNING:
            return Finish() if sandbox.ready else None
        case Verb.CREATE | Verb.RESTART | Verb.ROLLBACK, State.PAUSED if sandbox.held:
            return Finish()
        case Verb.PAUSE, State.PAUSED if sandbox.held:
            # Or it would run again when there is room.
            return Issue(Order.PAUSE)
        case Verb.SUSPEND | Verb.SNAPSHOT, State.SUSPENDED if (
            operation.disk_only
            and operation.cause is Cause.REQUESTED
            and not sandbox.snapshot_is_disk_only
        ):
            return Refuse(wrong_state(sandbox, sandbox.state, "save its disk alone"))
        case Verb.WAKE, State.SUSPENDED if sandbox.snapshot_is_disk_only:
            return Issue(Order.RESTART)
        case (Verb.PAUSE, State.PAUSED) | (Verb.SUSPEND, State.SUSPENDED):
            return Finish()
        case Verb.FORK | Verb.SNAPSHOT, State.SUSPENDED:
            return Finish()
        case (Verb.CREATE, State.PENDING) | (Verb.WAKE, State.SUSPENDED):
            return Issue(Order.START)
        case Verb.WAKE, State.PAUSED:
            return Issue(Order.RESUME)
        case Verb.PAUSE, State.RUNNING:
            return Issue(Order.PAUSE)
        case Verb.SUSPEND, State.RUNNING | State.PAUSED:
            return Issue(Order.SUSPEND)
        case Verb.FORK | Verb.SNAPSHOT, State.RUNNING | State.PAUSED:
            return Issue(Order.SNAPSHOT)
    return Refuse(wrong_state(sandbox, sandbox.state, f"{verb} it"))


def wrong_state(sandbox: Sandbox, state: State, action: str) -> ServiceError:
    """The error for an action that the state does not allow, with what to do about it."""
    if state is State.FAILED:
        cause = f" ({stored_error(sandbox.failure).message[:300]})" if sandbox.failure else ""
        advice = f"failed{cause}; restart it or roll it back to {action}, or delete it"
    elif state is State.PENDING:
        advice = f"pending; wait for its create operation to {action}"
    else:
        advice = f"{state}; wake it first to {action}"
    return ServiceError(Reason.WRONG_STATE, f"sandbox {sandbox.id} is {advice}")


def desired_state(sandbox: Sandbox, first: Operation | None) -> State:
    """The state that the sandbox is heading for, given the first operation in its queue."""
    if first is not None and first.verb in TARGETS:
        return TARGETS[first.verb]
    if sandbox.starting or sandbox.state is State.PENDING:
        return State.RUNNING
    return sandbox.desired_state if sandbox.state is State.FAILED else sandbox.asked_state


def eventual_state(sandbox: Sandbox, queue: Iterable[Operation]) -> State:
    """Where the sandbox ends up, if all that is queued and allowed succeeds."""
    state = sandbox.asked_state
    if sandbox.starting or sandbox.order is Order.RESUME or state is State.PENDING:
        state = State.RUNNING
    elif sandbox.order is Order.PAUSE:
        state = State.PAUSED
    elif sandbox.order is Order.SUSPEND:
        state = State.SUSPENDED
    for operation in queue:
        refused = (operation.verb, state) == (Verb.PAUSE, State.SUSPENDED) or (
            state is State.FAILED and operation.verb not in (Verb.RESTART, Verb.ROLLBACK)
        )
        if not refused:
            state = TARGETS.get(operation.verb, state)
    return state


def is_enforced(sandbox: Sandbox, revision: int) -> bool:
    """Whether no packet of the sandbox can still pass under an older policy."""
    may_run = sandbox.has_vm or sandbox.starting or sandbox.order is Order.STOP
    return not may_run or sandbox.enforced_revision >= revision


def needs_egress(sandbox: Sandbox) -> bool:
    """Whether the worker must be given the current policy."""
    if sandbox.enforced_revision >= sandbox.egress_revision:
        return False
    if sandbox.starting:
        return sandbox.start_revision < sandbox.egress_revision
    return sandbox.has_vm


def due_time(sandbox: Sandbox, operations: Iterable[Operation], now: float) -> float | None:
    """When a timer must next look at the sandbox, if ever."""
    times = [time for time in (sandbox.expire_time, sandbox.run_end_time) if time is not None]
    for operation in operations:
        waits = sandbox.awaits_capacity and operation.capacity_time > now
        times.append(operation.capacity_time if waits else operation.deadline_time)
    return min(times, default=None)
