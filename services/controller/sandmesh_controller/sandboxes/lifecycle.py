"""Moves sandboxes through their operations. It changes rows; the reconciler tells the workers."""

import sqlalchemy as sa
from google.protobuf.empty_pb2 import Empty

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.worker_pb2 import StoredSnapshot
from sandmesh_controller import limits
from sandmesh_controller.db import known_ids, label_index, stored_snapshots
from sandmesh_controller.db.models import (
    STARTS,
    Cause,
    Event,
    Operation,
    Order,
    Sandbox,
    SecretUse,
    Snapshot,
    State,
    Verb,
)
from sandmesh_controller.db.session_models import SandboxToken, Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import load_worker
from sandmesh_controller.resources import operations, rate_limits, sizes, views
from sandmesh_controller.sandbox_reports import storing
from sandmesh_controller.sandboxes import resizing, rollback, state_machine
from sandmesh_controller.sandboxes.ownership import claim_changed
from sandmesh_controller.scheduling import capacity, placement, quotas

_ANY_WAITING = sa.select(sa.exists().where(Sandbox.awaits_capacity == sa.true()))
_WAITING = (
    sa.select(Sandbox)
    .where(
        Sandbox.awaits_capacity == sa.true(),
        Sandbox.id > sa.bindparam("after"),
        Sandbox.vcpus <= sa.bindparam("vcpus"),
        Sandbox.memory_mib <= sa.bindparam("memory_mib"),
    )
    .order_by(Sandbox.id)
    .limit(limits.WAITING_BATCH)
)
# These wait for another size than their rows have.
_WAITING_TO_RESIZE = (
    sa.select(Sandbox)
    .where(
        Sandbox.awaits_capacity == sa.true(),
        sa.exists().where(
            Operation.sandbox_id == Sandbox.id,
            Operation.end_time.is_(None),
            Operation.size.is_not(None),
        ),
    )
    .order_by(Sandbox.id)
)


def events_signal(project_id: str) -> str:
    """The key that is signalled when a project has a new event."""
    return f"events/{project_id}"


def settle(tx: Transaction) -> None:
    """Runs the state machine on every touched sandbox, as far as it goes without a worker."""
    while tx.unsettled or tx.capacity_changed:
        if tx.unsettled:
            _advance(tx, tx.unsettled.pop(next(iter(tx.unsettled))))
        else:
            tx.capacity_changed = False
            _offer_capacity(tx)
    # Claim before recounting: the recount flushes the session.
    claim_changed(tx)
    capacity.recount(tx)


def set_state(tx: Transaction, sandbox: Sandbox, state: State, cause: str) -> None:
    """Changes a sandbox's state and what depends on that, and records the event."""
    previous = sandbox.state
    if state is previous:
        return
    sandbox.state = state
    sandbox.update_time = tx.now
    if {previous, state} != {State.RUNNING, State.PAUSED}:
        capacity.note_load(tx, sandbox)
    if state is not State.FAILED:
        sandbox.failure = None
    if state is not State.RUNNING:
        sandbox.ready = False
    if state is not State.PAUSED:
        sandbox.held = False
    if state is not State.SUSPENDED:
        sandbox.state_before_shutdown = None
    # A move does not begin the run anew.
    ends_run = state is State.SUSPENDED and cause != Cause.DRAIN
    if state is State.DELETED or ends_run or cause == Cause.RUN_TIMEOUT:
        sandbox.run_end_time = None
    elif sandbox.run_seconds and (sandbox.run_end_time is None or previous is State.FAILED):
        after_use = sandbox.use_run_seconds if cause == Cause.USED else None
        sandbox.run_end_time = tx.now + (after_use or sandbox.run_seconds)
    record_event(tx, sandbox, previous, cause)


def record_event(tx: Transaction, sandbox: Sandbox, previous: State | None, cause: str) -> None:
    project = tx.project(sandbox.project_id)
    project.event_sequence += 1
    tx.sql.add(
        Event(
            project_id=project.id,
            sequence=project.event_sequence,
            time=tx.now,
            sandbox_id=sandbox.id,
            state=sandbox.state,
            previous_state=previous,
            cause=cause,
            labels=sandbox.labels,
        )
    )
    tx.signals.add(events_signal(project.id))


def fail(tx: Transaction, sandbox: Sandbox, error: ServiceError) -> None:
    """Marks a sandbox as failed, and frees its capacity. It keeps its disk and last snapshot."""
    sandbox.failure = error.to_status().SerializeToString()
    set_state(tx, sandbox, State.FAILED, error.message)
    release(tx, sandbox)
    tx.touch(sandbox)


def release(tx: Transaction, sandbox: Sandbox) -> None:
    """Frees the capacity that a sandbox has reserved on its worker."""
    tx.capacity_changed |= sandbox.reserved
    capacity.note_load(tx, sandbox)
    sandbox.reserved = sandbox.needs_probe = False
    sandbox.enforced_revision = 0


def delete(tx: Transaction, sandbox: Sandbox, origin: Principal | Operation | Cause) -> Operation:
    """Deletes a sandbox, and aborts its queued operations.

    From here on it is `NOT_FOUND`. Its row stays until its worker has removed it.
    """
    # Only a start gives a worker anything of a sandbox. What a silent worker has of a suspended
    # one is collected when it reports again.
    needs_worker = sandbox.generation and not (
        sandbox.state is State.SUSPENDED
        and not sandbox.starting
        and capacity.is_silent(tx, sandbox)
    )
    storing.keep_after_delete(tx, sandbox)
    set_state(tx, sandbox, State.DELETED, origin if isinstance(origin, Cause) else Cause.REQUESTED)
    sandbox.desired_state = State.DELETED
    sandbox.alias = sandbox.policy_name = sandbox.expire_time = None
    sandbox.awaits_capacity = False
    sandbox.sealed_env, sandbox.sealed_secrets, sandbox.attachments = b"", None, b""
    sandbox.order = Order.DELETE if needs_worker else None
    label_index.forget(tx, sandbox)
    quotas.account(tx, sandbox)
    aborted = ServiceError(Reason.OPERATION_ABORTED, f"sandbox {sandbox.id} was deleted")
    for operation in tx.open_operations(sandbox):
        # A wider change of policy holds once the VM is gone, and a fork that has its snapshot
        # no longer needs its parent.
        if operation.sequence is not None or (
            operation.egress_revision and not operation.parent_id
        ):
            abandon(tx, sandbox, operation, aborted)
    # They stay until the VM is gone, since their tokens must be revoked if its worker is lost.
    tx.sql.execute(sa.update(Session).where(Session.sandbox_id == sandbox.id).values(revoked=True))
    for table in (SecretUse, SandboxToken):
        tx.sql.execute(sa.delete(table).where(table.sandbox_id == sandbox.id))
    return operations.begin(tx, Verb.DELETE, sandbox, origin)


def abandon(tx: Transaction, sandbox: Sandbox, operation: Operation, error: ServiceError) -> None:
    """Ends an operation with an error, and frees what was reserved for it."""
    operations.finish(tx, operation, error)
    if operation.sequence == sandbox.order_sequence:
        sandbox.awaits_capacity = False
        if sandbox.order is Order.PROBE:
            sandbox.order = None
    if operation.verb is Verb.FORK:
        for child in _waiting_children(tx, operation):
            delete(tx, child, operation.cause)
    elif operation.verb is Verb.CREATE and sandbox.state is not State.DELETED:
        if operation.parent_id:
            # The fork's result has only the error, so nobody would know to delete this child.
            delete(tx, sandbox, operation.cause)
        elif sandbox.state is State.PENDING and not sandbox.starting:
            fail(tx, sandbox, error)
    elif operation.cause is Cause.SHUTDOWN:
        sandbox.state_before_shutdown = None
    elif operation.cause is Cause.DRAIN:
        # The rest of the move would only disturb it.
        rest = [
            each for each in tx.operation_queue(sandbox) if each.parent_id == operation.parent_id
        ]
        if rest:
            abandon(tx, sandbox, rest[0], error)


def _waiting_children(tx: Transaction, fork: Operation) -> list[Sandbox]:
    children = (tx.sandbox(child_id) for child_id in fork.child_ids)
    return [c for c in children if c and c.awaits_snapshot and c.state is not State.DELETED]


def use_snapshot(
    tx: Transaction, sandbox: Sandbox, operation: Operation, kept: StoredSnapshot
) -> None:
    """Gives a fork or a named snapshot the committed snapshot that it was waiting for."""
    size = sizes.of_row(sandbox)
    if operation.verb is Verb.SNAPSHOT:
        snapshot = tx.sql.get_one(Snapshot, operation.snapshot_id)
        stored_snapshots.assign_to_snapshot(snapshot, kept)
        snapshot.worker_id = sandbox.worker_id
        # A restart or a rollback that was ahead in the queue may have changed these.
        sizes.assign(snapshot, size)
        snapshot.template, snapshot.template_digest = sandbox.template, sandbox.template_digest
        operations.finish(tx, operation, views.snapshot_view(snapshot))
        return
    for child in _waiting_children(tx, operation):
        if sizes.counted(child) != size and not _resize_child(tx, child, size):
            continue
        expected = (child.snapshot_store_id, child.snapshot_compatibility)
        if expected != (kept.store_id, kept.compatibility):
            release(tx, child)
        stored_snapshots.assign_to_sandbox(child, kept)
        child.template, child.template_digest = sandbox.template, sandbox.template_digest
        if not child.reserved:
            child.worker_id = sandbox.worker_id
        child.awaits_snapshot = False
        tx.touch(child)
    operation.sequence = None
    operations.finish_if_parts_ended(tx, operation)


def _resize_child(tx: Transaction, child: Sandbox, size: sizes.Size) -> bool:
    """Gives a waiting child its parent's new size, or fails its create for lack of quota."""
    release(tx, child)
    try:
        quotas.admit_size(tx, child, size)
    except ServiceError as error:
        abandon(tx, child, tx.operation_queue(child)[0], error)
        return False
    resizing.count_as(tx, child, size)
    return True


def _advance(tx: Transaction, sandbox: Sandbox) -> None:
    if sandbox.expire_time is not None and sandbox.expire_time <= tx.now:
        delete(tx, sandbox, Cause.EXPIRED)
    if sandbox.run_end_time is not None and sandbox.run_end_time <= tx.now:
        _end_run(tx, sandbox)
    for operation in _own_operations(tx, sandbox):
        if operation.deadline_time <= tx.now and operation.end_time is None:
            late = f"{operation.verb} of sandbox {sandbox.id} did not end by its deadline"
            abandon(tx, sandbox, operation, ServiceError(Reason.DEADLINE_EXCEEDED, late))
    resizing.cancel_unless_ordered(tx, sandbox)
    while (queue := tx.operation_queue(sandbox)) and _take_step(tx, sandbox, queue[0]):
        pass
    if sandbox.reserved and not (queue or sandbox.has_vm or sandbox.order):
        # The start that it was probing for has been given up.
        release(tx, sandbox)
    quotas.account(tx, sandbox)
    if sandbox.state is not State.DELETED:
        sandbox.desired_state = state_machine.desired_state(sandbox, queue[0] if queue else None)
        for operation in tx.open_operations(sandbox):
            if operation.egress_revision and state_machine.is_enforced(
                sandbox, operation.egress_revision
            ):
                _succeed(tx, sandbox, operation)
    elif sandbox.order is None:
        _remove(tx, sandbox)
        return
    sandbox.due_time = state_machine.due_time(sandbox, _own_operations(tx, sandbox), tx.now)


def _end_run(tx: Transaction, sandbox: Sandbox) -> None:
    queue = tx.operation_queue(sandbox)
    state = state_machine.eventual_state(sandbox, queue)
    # Reaching `SUSPENDED` clears this, so it is only for a suspend that fails.
    sandbox.run_end_time = tx.now + limits.IDLE_RETRY_SECONDS
    if sandbox.state is State.SUSPENDED and not queue:
        sandbox.run_end_time = None
    if state is State.SUSPENDED or any(each.verb is Verb.SUSPEND for each in queue):
        return
    if sandbox.run_ends_in_delete:
        delete(tx, sandbox, Cause.RUN_TIMEOUT)
    elif state is State.FAILED or not park(tx, sandbox, Cause.RUN_TIMEOUT):
        sandbox.run_end_time = None


def park(tx: Transaction, sandbox: Sandbox, cause: Cause) -> bool:
    """Suspends a sandbox for a timer, or pauses it if it could never wake.

    Returns whether there was anything to do.
    """
    if not (sandbox.has_vm and placement.obstacle_to_wake(tx, sandbox)):
        suspend = operations.enqueue(tx, Verb.SUSPEND, sandbox, cause)
        suspend.disk_only = cause is Cause.RUN_TIMEOUT and sandbox.run_ends_disk_only
    elif state_machine.eventual_state(sandbox, tx.operation_queue(sandbox)) is not State.PAUSED:
        operations.enqueue(tx, Verb.PAUSE, sandbox, cause)
    else:
        return False
    return True


def _own_operations(tx: Transaction, sandbox: Sandbox) -> list[Operation]:
    """The open operations, less forks that have left the queue: those end with their children."""
    found = tx.open_operations(sandbox)
    return [each for each in found if each.verb is not Verb.FORK or each.sequence is not None]


def _take_step(tx: Transaction, sandbox: Sandbox, operation: Operation) -> bool:
    """Takes an operation's next step, and returns whether it has left the queue."""
    match state_machine.next_step(sandbox, operation):
        case state_machine.Finish() if operation.verb in (Verb.FORK, Verb.SNAPSHOT):
            assert sandbox.snapshot_id is not None
            use_snapshot(tx, sandbox, operation, stored_snapshots.of_sandbox(sandbox))
        case state_machine.Finish():
            if operation.verb is Verb.SUSPEND and operation.cause is Cause.REQUESTED:
                sandbox.state_before_shutdown = None
            _succeed(tx, sandbox, operation)
        case state_machine.Refuse(error):
            abandon(tx, sandbox, operation, error)
        case state_machine.Issue(order):
            try:
                _issue(tx, sandbox, operation, order)
            except ServiceError as error:
                resizing.cancel_unless_ordered(tx, sandbox)
                if order is Order.ROLLBACK and not sandbox.has_vm:
                    # Its worker was chosen for the snapshot, and may not suit the next start.
                    release(tx, sandbox)
                sandbox.awaits_capacity = True
                if error.retry_after is None or operation.capacity_time <= tx.now:
                    abandon(tx, sandbox, operation, error)
    return operation.end_time is not None or operation.sequence is None


def _succeed(tx: Transaction, sandbox: Sandbox, operation: Operation) -> None:
    if operation.sequence is not None:
        sandbox.awaits_capacity = False
        sandbox.desired_state = state_machine.desired_state(sandbox, operation)
    operations.finish(tx, operation, views.sandbox_view(tx, sandbox, with_env=True))


def _issue(tx: Transaction, sandbox: Sandbox, operation: Operation, order: Order) -> None:
    assert operation.sequence is not None
    sandbox.order_sequence = operation.sequence
    if sandbox.held and order in (Order.RESUME, Order.RESTART, Order.ROLLBACK):
        raise placement.held_error(tx, sandbox)
    if order in STARTS:
        if first := _prepare_start(tx, sandbox, operation, order):
            sandbox.order, sandbox.awaits_capacity = first, False
            return
    elif order in (Order.SUSPEND, Order.SNAPSHOT):
        if operation.disk_only and operation.cause is Cause.REQUESTED:
            placement.check_drops_memory(load_worker(tx, sandbox.worker_id))
        # At a shutdown the VM ends anyway, and `down` names what cannot wake.
        elif order is Order.SUSPEND and operation.cause is not Cause.SHUTDOWN:
            _check_can_wake(tx, sandbox)
        sandbox.new_snapshot_id = new_id("snp")
        known_ids.record(tx, sandbox.project_id, sandbox.new_snapshot_id)
        if operation.cause is Cause.SHUTDOWN:
            sandbox.state_before_shutdown = sandbox.asked_state
    sandbox.order = order
    sandbox.awaits_capacity = False
    operation.begun = True


def _prepare_start(
    tx: Transaction, sandbox: Sandbox, operation: Operation, order: Order
) -> Order | None:
    """Admits a new VM and gives it a generation, or returns an order that must come first."""
    if rollback.must_ask_worker(tx, sandbox):
        return Order.STOP
    target = rollback.checked_snapshot(tx, sandbox, operation) if order is Order.ROLLBACK else None
    if operation.size:
        resizing.begin(tx, sandbox, operation.size)
    # What the platform itself suspended was admitted before.
    if operation.cause not in (Cause.DRAIN, Cause.STARTUP):
        quotas.admit_vm(tx, sandbox)
    reserve(tx, sandbox, restart=order is Order.RESTART, rollback_to=target)
    if sandbox.needs_probe:
        return Order.PROBE
    worker = load_worker(tx, sandbox.worker_id)
    placement.check_protocol(sandbox, worker)
    # It has its reservation already, so placement has not looked at its worker.
    if sandbox.has_vm and worker.problem:
        message = f"worker {worker.id} can start nothing now: {worker.problem}"
        raise ServiceError(Reason.NO_SUITABLE_WORKER, message)
    if target:
        rollback.begin(sandbox, target)
    else:
        rollback.forget(sandbox)
        rates = rate_limits.for_start(sandbox, tx.settings).SerializeToString()
        sandbox.vm_rate_limits = rates if worker.protocol else None
    sandbox.generation += 1
    sandbox.ready = False
    sandbox.start_revision, sandbox.enforced_revision = sandbox.egress_revision, 0
    return None


def _check_can_wake(tx: Transaction, sandbox: Sandbox) -> None:
    if obstacle := placement.obstacle_to_wake(tx, sandbox):
        message = f"sandbox {sandbox.id} is not suspended, since it could not wake: "
        raise ServiceError(obstacle.reason, message + obstacle.message)


def reserve(
    tx: Transaction, sandbox: Sandbox, *, restart: bool = False, rollback_to: Snapshot | None = None
) -> None:
    """Reserves capacity for a sandbox's VM, unless the stack is shutting down."""
    if tx.shutting_down:
        raise ServiceError(Reason.UNAVAILABLE, "the stack is shutting down, and starts nothing")
    if rollback_to:
        placement.reserve_for_rollback(tx, sandbox, rollback_to)
    else:
        placement.reserve(tx, sandbox, restart=restart)


def _offer_capacity(tx: Transaction) -> None:
    """Lets waiting sandboxes take freed capacity, oldest first, before any new request can."""
    if tx.shutting_down or not tx.sql.scalar(_ANY_WAITING):
        return
    for sandbox in tx.sql.scalars(_WAITING_TO_RESIZE).all():
        tx.touch(sandbox)
        _advance(tx, tx.unsettled.pop(sandbox.id))
    found, after = capacity.load_capacities(tx), ""
    while (most := capacity.largest_vm(found)) is not None:
        fits = {"after": after, "vcpus": most.vcpus, "memory_mib": most.memory_mib}
        if not (waiting := tx.sql.scalars(_WAITING, fits).all()):
            return
        after = waiting[-1].id
        for sandbox in waiting:
            try:
                # As for a restart, which asks the least. The step itself checks the rest.
                placement.choose(placement.need_of(sandbox, found, restart=True), found)
            except ServiceError as error:
                # A rollback can do without the disk that a restart would need.
                if error.reason is not Reason.WORKER_LOST:
                    continue
            tx.touch(sandbox)
            _advance(tx, tx.unsettled.pop(sandbox.id))
            found = capacity.load_capacities(tx)


def _remove(tx: Transaction, sandbox: Sandbox) -> None:
    release(tx, sandbox)
    for operation in _own_operations(tx, sandbox):
        operations.finish(tx, operation, Empty())
    tx.unsettled.pop(sandbox.id, None)
    known_ids.record(tx, sandbox.project_id, sandbox.id)
    # A row that this transaction added must reach the database before it can leave it.
    tx.sql.flush()
    settled = (Session.sandbox_id == sandbox.id) & (Session.revoke_due == sa.false())
    tx.sql.execute(sa.delete(Session).where(settled))
    tx.sql.delete(sandbox)
