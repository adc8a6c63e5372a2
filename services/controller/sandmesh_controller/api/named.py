"""What policies and secrets share: a name in a project, and the sandboxes that use them."""

from collections.abc import Sequence
from typing import TypeVar

import sqlalchemy as sa

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller.db.models import Operation, Policy, Sandbox, Secret, Verb
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, fields
from sandmesh_controller.sandboxes import network_policy, state_machine
from sandmesh_controller.scheduling import quotas

Named = TypeVar("Named", Policy, Secret)


def find(
    tx: Transaction, table: type[Named], caller: Principal, name: str, *, lock: bool = False
) -> Named:
    found = tx.sql.get(table, (caller.project_id, name), with_for_update=lock)
    if found is None:
        raise access.not_found(table.__name__.lower(), name, "name")
    return found


def admit(tx: Transaction, table: type[Named], caller: Principal, name: str, most: int) -> None:
    kind = table.__name__.lower()
    fields.check_name(name, f"{kind}.name")
    tx.project(caller.project_id)
    if tx.sql.get(table, (caller.project_id, name)) is not None:
        raise ServiceError(
            Reason.ALREADY_EXISTS, f"there already is a {kind} {name!r}", field=f"{kind}.name"
        )
    count = sa.select(sa.func.count()).where(table.project_id == caller.project_id)
    quotas.check_count(tx.sql.execute(count).scalar_one() + 1, most, table.__tablename__)


def spread(tx: Transaction, verb: Verb, sandbox: Sandbox, whole: Operation) -> None:
    """Takes a change to one of its users. Only one that may be running has to be waited for."""
    if state_machine.is_enforced(sandbox, sandbox.egress_revision + 1):
        sandbox.egress_revision += 1
    else:
        network_policy.begin_change(tx, verb, sandbox, whole)


def out_of_sight(kind: str, name: str) -> ServiceError:
    return ServiceError(
        Reason.PERMISSION_DENIED,
        f"the {kind} {name!r} also applies to sandboxes outside this key's labels",
    )


def check_all_in_sight(caller: Principal, kind: str, name: str, users: Sequence[Sandbox]) -> None:
    if not all(access.sees(caller, sandbox.labels) for sandbox in users):
        raise out_of_sight(kind, name)


def check_unused(caller: Principal, row: Policy | Secret, users: Sequence[Sandbox]) -> None:
    if not users:
        return
    kind = type(row).__name__.lower()
    check_all_in_sight(caller, kind, row.name, users)
    others = f" and {len(users) - 1} more" if len(users) > 1 else ""
    call = "SetNetworkPolicy" if isinstance(row, Policy) else "SetSecrets"
    raise ServiceError(
        Reason.IN_USE,
        f"the {kind} {row.name!r} is used by sandbox {users[0].id}{others}; "
        f"change that with {call}, or delete the sandbox",
        field="name",
    )
