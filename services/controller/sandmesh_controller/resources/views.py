"""Converts rows to the messages of the API."""

from google.longrunning import operations_pb2
from google.protobuf import any_pb2, duration_pb2, timestamp_pb2
from google.protobuf.message import Message
from google.rpc import status_pb2

from sandmesh.v1 import events_pb2, network_pb2, sandboxes_pb2, snapshots_pb2
from sandmesh.v1.operations_pb2 import OperationMetadata
from sandmesh_common.compatibility import DISK_ONLY
from sandmesh_common.errors import ServiceError
from sandmesh_controller.db.enums import Cause, IdleAction, State
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Event, Sandbox, Snapshot
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.vault import Vault
from sandmesh_controller.resources import rate_limits, sizes

WIRE_STATES = {state: sandboxes_pb2.State.Value(f"STATE_{state.name}") for state in State}
STATES = {number: state for state, number in WIRE_STATES.items()}
WIRE_IDLE_ACTIONS = {
    action: sandboxes_pb2.Lifecycle.IdleAction.Value(f"IDLE_ACTION_{action.name}")
    for action in IdleAction
}


def timestamp(time: float) -> timestamp_pb2.Timestamp:
    seconds, micros = divmod(round(time * 1e6), 10**6)
    return timestamp_pb2.Timestamp(seconds=seconds, nanos=micros * 1000)


def time_of(stamp: timestamp_pb2.Timestamp) -> float:
    return stamp.seconds + stamp.nanos / 1e9


def duration(seconds: float) -> duration_pb2.Duration:
    whole, micros = divmod(round(seconds * 1e6), 10**6)
    return duration_pb2.Duration(seconds=whole, nanos=micros * 1000)


def pack(message: Message) -> any_pb2.Any:
    packed = any_pb2.Any()
    packed.Pack(message)
    return packed


def stored_error(status: bytes) -> ServiceError:
    """Parses a serialised `google.rpc.Status`."""
    return ServiceError.from_status(status_pb2.Status.FromString(status))


def resources(row: Sandbox | Snapshot) -> sandboxes_pb2.Resources:
    return sandboxes_pb2.Resources(**sizes.of_row(row))


def sandbox_view(tx: Transaction, sandbox: Sandbox, *, with_env: bool) -> sandboxes_pb2.Sandbox:
    policy = network_pb2.NetworkPolicy.FromString(sandbox.network_policy)
    if policy.name:
        # In the form that a request takes, so that it can be sent back.
        policy = network_pb2.NetworkPolicy(
            name=policy.name,
            allow_public=policy.allow_public,
            effective_rules=policy.effective_rules,
        )
    after_use = sandbox.use_run_seconds
    return sandboxes_pb2.Sandbox(
        id=sandbox.id,
        alias=sandbox.alias or "",
        template=sandbox.template,
        snapshot=sandbox.source_snapshot,
        resources=resources(sandbox),
        env=tx.vault.open_env(sandbox.sealed_env, sandbox.id) if with_env else None,
        labels=sandbox.labels,
        annotations=sandbox.annotations,
        network_policy=policy,
        secrets=attachments_of(sandbox),
        lifecycle=sandboxes_pb2.Lifecycle(
            idle_timeout=duration(sandbox.idle_seconds),
            idle_action=WIRE_IDLE_ACTIONS[sandbox.idle_action],
            wake_on_use=sandbox.wake_on_use,
            expire_time=timestamp(sandbox.expire_time) if sandbox.expire_time else None,
            run_timeout=duration(sandbox.run_seconds) if sandbox.run_seconds else None,
            delete_on_run_timeout=sandbox.run_ends_in_delete,
            disk_only_on_run_timeout=sandbox.run_ends_disk_only,
            wake_on_use_run_timeout=duration(after_use) if after_use else None,
            run_end_time=timestamp(sandbox.run_end_time) if sandbox.run_end_time else None,
        ),
        isolation=sandboxes_pb2.Isolation.ValueType(sandbox.isolation),
        cold=sandbox.cold,
        offline=sandbox.offline,
        rate_limits=rate_limits.in_force(sandbox, tx.settings),
        state=WIRE_STATES[sandbox.state],
        desired_state=WIRE_STATES[sandbox.desired_state],
        ready=sandbox.ready,
        pause_cause=Cause.DISK_FULL if sandbox.held else "",
        failure=status_pb2.Status.FromString(sandbox.failure) if sandbox.failure else None,
        template_digest=sandbox.template_digest,
        parent_id=sandbox.parent_id,
        worker_id=sandbox.worker_id or "",
        create_time=timestamp(sandbox.create_time),
        update_time=timestamp(sandbox.update_time),
        last_active_time=timestamp(sandbox.last_active_time),
        etag=sandbox_etag(sandbox),
    )


def sandbox_etag(sandbox: Sandbox) -> str:
    # With a part of the id, since an alias may have moved to another sandbox.
    return f"{sandbox.id[-8:]}-{sandbox.spec_version}"


def attachments_of(sandbox: Sandbox) -> list[network_pb2.SecretAttachment]:
    return list(sandboxes_pb2.Sandbox.FromString(sandbox.attachments).secrets)


def snapshot_view(snapshot: Snapshot) -> snapshots_pb2.Snapshot:
    return snapshots_pb2.Snapshot(
        id=snapshot.id,
        alias=snapshot.alias or "",
        sandbox_id=snapshot.sandbox_id,
        labels=snapshot.labels,
        template_digest=snapshot.template_digest,
        resources=resources(snapshot),
        size_bytes=snapshot.size_bytes,
        create_time=timestamp(snapshot.create_time),
        offline=snapshot.offline,
        disk_only=snapshot.compatibility == DISK_ONLY,
        expire_time=None if snapshot.expire_time is None else timestamp(snapshot.expire_time),
    )


def event_view(event: Event) -> events_pb2.Event:
    previous = event.previous_state
    return events_pb2.Event(
        sequence=event.sequence,
        time=timestamp(event.time),
        sandbox_id=event.sandbox_id,
        state=WIRE_STATES[event.state],
        previous_state=WIRE_STATES[previous] if previous else sandboxes_pb2.STATE_UNSPECIFIED,
        cause=event.cause,
        labels=event.labels,
    )


def response_of(operation: Operation, vault: Vault) -> any_pb2.Any:
    """Opens an operation's sealed response."""
    assert operation.sealed_response is not None
    response = any_pb2.Any.FromString(vault.open(operation.sealed_response, operation.id))
    if operation.shared_id and (shared := operation.shared):
        # Protobuf reads two messages end to end as one.
        response.value += vault.open(shared.sealed_fields, shared.id)
    return response


def operation_view(
    operation: Operation, vault: Vault, *, with_env: bool
) -> operations_pb2.Operation:
    metadata = OperationMetadata(
        sandbox_id=operation.sandbox_id or "",
        verb=operation.verb,
        build_id=operation.build_id or "",
        create_time=timestamp(operation.create_time),
        deadline_time=timestamp(operation.deadline_time),
        end_time=timestamp(operation.end_time) if operation.end_time else None,
        child_ids=operation.child_ids if operation.sandbox_id else None,
    )
    view = operations_pb2.Operation(
        name=f"operations/{operation.id}",
        metadata=pack(metadata),
        done=operation.end_time is not None,
    )
    if operation.error is not None:
        view.error.ParseFromString(operation.error)
    elif view.done:
        response = response_of(operation, vault)
        view.response.CopyFrom(response if with_env else _without_env(response))
    return view


def _without_env(response: any_pb2.Any) -> any_pb2.Any:
    sandbox, fork = sandboxes_pb2.Sandbox(), sandboxes_pb2.ForkSandboxResponse()
    if response.Unpack(sandbox):
        sandbox.ClearField("env")
        return pack(sandbox)
    if response.Unpack(fork):
        for result in fork.results:
            if result.HasField("sandbox"):
                result.sandbox.ClearField("env")
        return pack(fork)
    return response
