"""Checks a rollback, and changes a sandbox's row once its worker says that it has succeeded.

Until then the row is as it was, and refers to both snapshots, so neither is collected.
"""

from sandmesh.v1.permissions_pb2 import SCOPE_EXEC
from sandmesh_common import fields
from sandmesh_common.compatibility import DISK_ONLY
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.internal.v1.worker_pb2 import Observation, StoredSnapshot
from sandmesh_controller.db import stored_snapshots
from sandmesh_controller.db.enums import State, Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import load_worker
from sandmesh_controller.db.worker_models import Worker
from sandmesh_controller.resources import access, operations, rate_limits, sizes
from sandmesh_controller.scheduling import capacity
from sandmesh_controller.templates import catalog

_FIELD = "snapshot_id"
_CREATE_INSTEAD = "create a new sandbox from the snapshot"


def enqueue(
    tx: Transaction, caller: Principal, sandbox_id: str, snapshot_id: str, capacity_seconds: float
) -> Operation:
    """Opens a rollback to a snapshot from which the caller could create a sandbox."""
    sandbox = access.find_sandbox(tx, caller, sandbox_id)
    if not snapshot_id:
        raise fields.invalid(_FIELD, "is required")
    snapshot = access.find_snapshot(tx, caller, snapshot_id, _FIELD)
    if snapshot.sandbox_id != sandbox.id and SCOPE_EXEC not in caller.scopes:
        _check_has_nothing_to_hide(tx, sandbox)
    operation = operations.enqueue(
        tx, Verb.ROLLBACK, sandbox, caller, capacity_seconds=capacity_seconds
    )
    operation.rollback_to = snapshot.id
    return operation


def _check_has_nothing_to_hide(tx: Transaction, sandbox: Sandbox) -> None:
    """Another sandbox's snapshot brings its programs, so to choose one is to run them here."""
    if sandbox.attachments or tx.vault.open_env(sandbox.sealed_env, sandbox.id):
        raise ServiceError(
            Reason.MISSING_SCOPE,
            "giving another sandbox's snapshot this one's secrets or env needs the exec scope",
            field=_FIELD,
        )


def checked_snapshot(tx: Transaction, sandbox: Sandbox, operation: Operation) -> Snapshot:
    """The snapshot of a rollback whose turn has come. Raises if the sandbox cannot take it."""
    assert operation.rollback_to is not None
    snapshot = tx.sql.get(Snapshot, operation.rollback_to)
    if snapshot is None:
        raise access.not_found("snapshot", operation.rollback_to, _FIELD)
    catalog.check_allowed(tx, snapshot, _FIELD)
    if snapshot.compatibility == DISK_ONLY:
        raise fields.invalid(_FIELD, f"has no memory to go back to; {_CREATE_INSTEAD}")
    saved = sizes.of_row(snapshot) | {"offline": snapshot.offline}
    own = sizes.of_row(sandbox) | {"offline": sandbox.offline}
    if differing := [name for name in saved if saved[name] != own[name]]:
        theirs, ours = (
            ", ".join(f"{name}={each[name]}" for name in differing) for each in (saved, own)
        )
        resizable = snapshot.offline == sandbox.offline and snapshot.disk_mib >= sandbox.disk_mib
        raise fields.invalid(
            _FIELD,
            f"was saved with {theirs}, and the sandbox has {ours}; "
            f"{'restart the sandbox with that size first, or ' * resizable}{_CREATE_INSTEAD}",
        )
    if _store_of(tx, sandbox) not in ("", snapshot.store_id):
        raise ServiceError(
            Reason.NO_SUITABLE_WORKER,
            f"snapshot {snapshot.id} is in a store that worker {sandbox.worker_id}, which has the "
            f"sandbox, does not use; {_CREATE_INSTEAD}",
            field=_FIELD,
        )
    return snapshot


def _store_of(tx: Transaction, sandbox: Sandbox) -> str:
    """The store that the sandbox is tied to, by its snapshot or by the worker with its disk."""
    if sandbox.state is State.SUSPENDED:
        return sandbox.snapshot_store_id
    if sandbox.has_run and not tx.sql.get_one(Worker, sandbox.worker_id).removed:
        return load_worker(tx, sandbox.worker_id).store_id
    return ""


def begin(sandbox: Sandbox, snapshot: Snapshot) -> None:
    """Notes that the sandbox's newest generation is a rollback to this snapshot."""
    sandbox.rollback_snapshot_id = snapshot.stored_id
    sandbox.rollback_changes = {
        "template": snapshot.template,
        "template_digest": snapshot.template_digest,
        "size_bytes": snapshot.size_bytes,
        "store_id": snapshot.store_id,
        "compatibility": snapshot.compatibility,
    }


def forget(sandbox: Sandbox) -> None:
    sandbox.rollback_snapshot_id = sandbox.rollback_changes = None


def must_ask_worker(tx: Transaction, sandbox: Sandbox) -> bool:
    """Whether a worker that was lost during a rollback is back, and has yet to give its outcome.

    No start may come first, since the disk there may belong to another template by now.
    """
    return sandbox.rollback_snapshot_id is not None and not capacity.is_silent(tx, sandbox)


def observe(tx: Transaction, sandbox: Sandbox, seen: Observation) -> bool:
    """Takes the outcome of a rollback, if it was awaited. Returns whether one has succeeded."""
    stored_id, changes = sandbox.rollback_snapshot_id, sandbox.rollback_changes
    if stored_id is None or changes is None or seen.rollback.generation != sandbox.generation:
        return False
    forget(sandbox)
    if seen.rollback.HasField("failure"):
        return False
    stored = {name: changes[name] for name in ("size_bytes", "store_id", "compatibility")}
    stored_snapshots.assign_to_sandbox(sandbox, StoredSnapshot(id=stored_id, **stored))
    if sandbox.template_digest != changes["template_digest"]:
        sandbox.template, sandbox.template_digest = changes["template"], changes["template_digest"]
        sandbox.template_store_id = ""
        sandbox.spec_version += 1
    sandbox.vm_rate_limits = rate_limits.for_start(sandbox, tx.settings).SerializeToString()
    sandbox.update_time = tx.now
    return True


def failure(sandbox: Sandbox, seen: Observation) -> ServiceError | None:
    """Why the rollback that this observation answers did not happen, if it did not."""
    if seen.rollback.generation != sandbox.generation:
        message = f"worker {sandbox.worker_id} has a later start of sandbox {sandbox.id}; try again"
        return ServiceError(Reason.OPERATION_ABORTED, message)
    if not seen.rollback.HasField("failure"):
        return None
    cause = ServiceError.from_status(seen.rollback.failure)
    message = f"sandbox {sandbox.id} was not rolled back: {cause.message}"
    return ServiceError(cause.reason, message, retry_after=cause.retry_after)
