"""Begins and ends operations, including those that wait for their parts on many sandboxes."""

import sqlalchemy as sa
from google.protobuf.message import Message

from sandmesh.v1 import sandboxes_pb2
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller import limits
from sandmesh_controller.db import shared_results
from sandmesh_controller.db.enums import Cause, Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import views

_PARTS = sa.select(Operation).where(Operation.parent_id == sa.bindparam("parent_id"))
_OPEN_PART = _PARTS.where(Operation.end_time.is_(None)).limit(1)


def begin(
    tx: Transaction,
    verb: Verb,
    sandbox: Sandbox,
    origin: Principal | Operation | Cause,
    *,
    capacity_seconds: float = 0.0,
) -> Operation:
    """Opens an operation for a caller, as a part of another, or on the controller's own account."""
    requested = isinstance(origin, Principal) and verb is not Verb.DELETE
    if requested and len(tx.open_operations(sandbox)) >= limits.MAX_OPEN_OPERATIONS:
        raise ServiceError(
            Reason.RATE_LIMITED,
            f"sandbox {sandbox.id} has {limits.MAX_OPEN_OPERATIONS} open operations; "
            "wait for one to end",
        )
    operation = _new(tx, verb, sandbox.project_id, capacity_seconds)
    operation.sandbox_id = sandbox.id
    operation.labels = sandbox.labels
    if isinstance(origin, Cause):
        operation.cause = origin
    else:
        operation.credential_id = origin.credential_id
    if isinstance(origin, Operation):
        operation.parent_id = origin.id
    tx.add_operation(operation)
    tx.touch(sandbox)
    return operation


def enqueue(
    tx: Transaction,
    verb: Verb,
    sandbox: Sandbox,
    origin: Principal | Operation | Cause,
    *,
    capacity_seconds: float = 0.0,
) -> Operation:
    """Opens a lifecycle operation, at the end of the sandbox's queue."""
    operation = begin(tx, verb, sandbox, origin, capacity_seconds=capacity_seconds)
    # From the clock, so that it also passes those that a restored database has forgotten.
    sandbox.last_sequence = max(sandbox.last_sequence + 1, int(tx.now * 1000))
    operation.sequence = sandbox.last_sequence
    return operation


def begin_many(tx: Transaction, verb: Verb, caller: Principal, response: Message) -> Operation:
    """Opens an operation that gives `response` once its parts end.

    Call `finish_if_parts_ended` once they have all been begun.
    """
    operation = _new(tx, verb, caller.project_id, 0.0)
    operation.credential_id = caller.credential_id
    _keep(tx, operation, response)
    tx.add_operation(operation)
    return operation


def _new(tx: Transaction, verb: Verb, project_id: str, capacity_seconds: float) -> Operation:
    return Operation(
        id=new_id("op"),
        project_id=project_id,
        verb=verb,
        create_time=tx.now,
        capacity_time=tx.now + capacity_seconds,
        deadline_time=tx.now + capacity_seconds + tx.settings.operation_timeout_seconds,
    )


def _keep(tx: Transaction, operation: Operation, response: Message) -> None:
    if isinstance(response, sandboxes_pb2.Sandbox):
        response = shared_results.split_off(tx, operation, response)
    packed = views.pack(response).SerializeToString()
    operation.sealed_response = tx.vault.seal(packed, operation.id)


def finish(tx: Transaction, operation: Operation, result: Message | ServiceError | None) -> None:
    """Ends an operation. `None` gives the response that it was begun with."""
    if operation.end_time is not None:
        return
    operation.end_time = tx.now
    tx.ended.append(operation)
    tx.signals.add(operation.id)
    if isinstance(result, ServiceError):
        operation.error = result.to_status().SerializeToString()
        if operation.snapshot_id:
            tx.sql.execute(sa.delete(Snapshot).where(Snapshot.id == operation.snapshot_id))
    elif result is not None:
        _keep(tx, operation, result)
    if operation.parent_id and (parent := tx.sql.get(Operation, operation.parent_id)):
        finish_if_parts_ended(tx, parent)


def finish_if_parts_ended(tx: Transaction, operation: Operation) -> None:
    """Ends an operation if all of its parts have ended, with the result that they give."""
    if operation.verb is Verb.DRAIN:
        # It begins more parts as these end.
        return
    parameters = {"parent_id": operation.id}
    # A fork that is still queued has yet to take its snapshot, whatever became of its children.
    if operation.sequence is not None or tx.sql.scalar(_OPEN_PART, parameters):
        return
    parts = tx.sql.scalars(_PARTS, parameters).all()
    if operation.verb is Verb.FORK:
        finish(tx, operation, _fork_response(tx, operation, {p.sandbox_id: p for p in parts}))
    else:
        errors = (views.stored_error(part.error) for part in parts if part.error)
        finish(tx, operation, next(errors, None))


def _fork_response(
    tx: Transaction, fork: Operation, creates: dict[str | None, Operation]
) -> sandboxes_pb2.ForkSandboxResponse:
    response = sandboxes_pb2.ForkSandboxResponse()
    for child_id in fork.child_ids:
        create, result = creates[child_id], response.results.add()
        if create.error:
            result.error.ParseFromString(create.error)
        else:
            views.response_of(create, tx.vault).Unpack(result.sandbox)
    if response.ByteSize() > limits.MAX_RESULT_BYTES:
        for result in response.results:
            if result.HasField("sandbox"):
                result.sandbox.ClearField("env")
                result.sandbox.ClearField("network_policy")
                result.sandbox.ClearField("annotations")
    return response
