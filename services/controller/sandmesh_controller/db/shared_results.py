"""Stores a sandbox's large fields once, however many operations have it as their result.

An environment and a policy can take megabytes, and a suspend does not change them.
"""

import sqlalchemy as sa

from sandmesh.v1.sandboxes_pb2 import Sandbox
from sandmesh_controller import limits
from sandmesh_controller.db.operation_models import Operation, SharedResult
from sandmesh_controller.db.transaction import Transaction

_LARGE_FIELDS = ("env", "annotations", "network_policy", "secrets")
_UNUSED = (
    sa.select(SharedResult.id)
    .where(~sa.exists().where(Operation.shared_id == SharedResult.id))
    .limit(limits.TIMER_BATCH)
)


def split_off(tx: Transaction, operation: Operation, result: Sandbox) -> Sandbox:
    """Gives the operation a large result's large fields, and returns the rest."""
    if result.ByteSize() < limits.SHARED_RESULT_BYTES:
        return result
    rest, large = Sandbox(), Sandbox()
    for part in (rest, large):
        part.CopyFrom(result)
    for field, _ in result.ListFields():
        (rest if field.name in _LARGE_FIELDS else large).ClearField(field.name)  # type: ignore[arg-type]
    content = large.SerializeToString(deterministic=True)
    key = tx.vault.fingerprint(f"result/{operation.project_id}/".encode() + content).hex()
    if (shared := tx.sql.get(SharedResult, key)) is None:
        sealed = tx.vault.seal(content, key)
        shared = SharedResult(id=key, project_id=operation.project_id, sealed_fields=sealed)
        tx.sql.add(shared)
    operation.shared_id, operation.shared = key, shared
    return rest


def forget_unused(tx: Transaction) -> bool:
    """Deletes one batch of those whose operations are gone, and says whether there may be more."""
    unused = sa.delete(SharedResult).where(SharedResult.id.in_(_UNUSED))
    return tx.sql.connection().execute(unused).rowcount == limits.TIMER_BATCH
