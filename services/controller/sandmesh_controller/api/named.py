"""What policies and secrets share: a name in a project, and the sandboxes that use them."""

from collections.abc import Sequence
from typing import TypeVar

import sqlalchemy as sa

from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller.db.enums import Verb
from sandmesh_controller.db.network_models import Policy, Secret
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access
from sandmesh_controller.sandboxes import network_policy, state_machine
from sandmesh_controller.scheduling import quotas

Named = TypeVar("Named", Policy, Secret)


def find(
    tx: Transaction, table: type[Named], caller: Principal, name: str, *, lock: bool = False
) -> Named:
    """Loads a policy or a secret of the caller's project, or raises `NOT_FOUND`."""
    found = tx.sql.get(table, (caller.project_id, name), with_for_update=lock)
    if found is None:
        raise access.not_found(table.__name__.lower(), name, "name")
    return found


def admit(tx: Transaction, table: type[Named], caller: Principal, name: str, most: int) -> None:
    """Checks that a new name is valid and free, and that the project stays within `most`."""
    kind = table.__name__.lower()
    fields.check_name(name, f"{kind}.name")
    tx.project(caller.project_id)
    if tx.sql.get(table, (caller.project_id, name)) is not None:
        raise ServiceError(
            Reason.ALREADY_EXISTS, f"there already is a {kind} {name!r}", field=f"{kind}.name"
        )
    count = sa.select(sa.func.count()).where(table.project_id == caller.project_id)
    quotas.check_count(tx.sql.execute(count).scalar_one() + 1, most, table.__tablename__)


def propagate(tx: Transaction, verb: Verb, sandbox: Sandbox, parent: Operation) -> None:
    """Passes a changed policy or secret on to one sandbox that uses it.

    `parent` waits only for a sandbox that may be running.
    """
    if state_machine.is_enforced(sandbox, sandbox.egress_revision + 1):
        sandbox.egress_revision += 1
    else:
        network_policy.begin_change(tx, verb, sandbox, parent)


def outside_labels(kind: str, name: str) -> ServiceError:
    """The error for a change that would reach sandboxes which the caller's key cannot see."""
    return ServiceError(
        Reason.PERMISSION_DENIED,
        f"the {kind} {name!r} also applies to sandboxes outside this key's labels",
    )


def check_all_visible(caller: Principal, kind: str, name: str, users: Sequence[Sandbox]) -> None:
    """Raises unless the caller's key sees every one of `users`."""
    if not all(access.sees(caller, sandbox.labels) for sandbox in users):
        raise outside_labels(kind, name)


def check_unused(caller: Principal, row: Policy | Secret, users: Sequence[Sandbox]) -> None:
    """Raises `IN_USE` if any sandbox uses the policy or secret."""
    if not users:
        return
    kind = type(row).__name__.lower()
    check_all_visible(caller, kind, row.name, users)
    others = f" and {len(users) - 1} more" if len(users) > 1 else ""
    call = "SetNetworkPolicy" if isinstance(row, Policy) else "SetSecrets"
    raise ServiceError(
        Reason.IN_USE,
        f"the {kind} {row.name!r} is used by sandbox {users[0].id}{others}; "
        f"change that with {call}, or delete the sandbox",
        field="name",
    )
