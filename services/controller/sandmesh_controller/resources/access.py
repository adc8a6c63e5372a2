"""Decides what a caller can see: its project's resources, narrowed by its key's labels."""

from collections.abc import Mapping

import sqlalchemy as sa
from sqlalchemy.orm import InstrumentedAttribute

from sandmesh.v1.permissions_pb2 import SCOPE_EXEC, SCOPE_POLICY
from sandmesh_common import rpc
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.fields import invalid, quoted
from sandmesh_common.ids import from_dns_label, is_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.labels import LABEL_KEY
from sandmesh_controller.db.base import Labels
from sandmesh_controller.db.enums import State
from sandmesh_controller.db.sandbox_models import Sandbox, Snapshot
from sandmesh_controller.db.transaction import Transaction

_SANDBOX_BY_ID, _SANDBOX_BY_ALIAS = (
    sa.select(Sandbox).where(
        Sandbox.project_id == sa.bindparam("project_id"), column == sa.bindparam("name")
    )
    for column in (Sandbox.id, Sandbox.alias)
)


def caller_of(context: rpc.Context) -> Principal:
    """Reads the principal that the gateway put in the call's metadata."""
    caller = Principal()
    rpc.read_metadata(context, rpc.PRINCIPAL_KEY, caller)
    if not caller.project_id:
        raise ServiceError(Reason.PERMISSION_DENIED, "the token names no project")
    return caller


def sees(caller: Principal, labels: Mapping[str, str]) -> bool:
    """Whether the caller's key may see something that has these labels."""
    return all(labels.get(key) == value for key, value in caller.sandbox_labels.items())


def sees_env(caller: Principal) -> bool:
    """Whether the caller may read a sandbox's environment."""
    return SCOPE_EXEC in caller.scopes


def has_labels(
    column: InstrumentedAttribute[Labels], *wanted: Mapping[str, str | None]
) -> sa.ColumnElement[bool]:
    """The SQL for "has all of these labels". `None` matches any value."""
    conditions: list[sa.ColumnElement[bool]] = []
    for key, value in (pair for labels in wanted for pair in labels.items()):
        if not LABEL_KEY.fullmatch(key):
            return sa.false()
        found = column[key].as_string()
        conditions.append(found.is_not(None) if value is None else found == value)
    return sa.and_(sa.true(), *conditions)


def require_policy_scope(caller: Principal, action: str, field: str) -> None:
    if SCOPE_POLICY not in caller.scopes:
        raise ServiceError(Reason.MISSING_SCOPE, f"{action} needs the policy scope", field=field)


def require_visible(caller: Principal, labels: Mapping[str, str], field: str) -> None:
    """Raises unless the caller's key would still see something that has these labels."""
    for key, value in caller.sandbox_labels.items():
        if labels.get(key) != value:
            raise ServiceError(
                Reason.PERMISSION_DENIED,
                f"this key is limited to sandboxes with the label {key}={value}; keep that label",
                field=field,
            )


def not_found(kind: str, name: str, field: str = "") -> ServiceError:
    return ServiceError(Reason.NOT_FOUND, f"there is no {kind} {quoted(name)}", field=field)


def find_sandbox(
    tx: Transaction, caller: Principal, name: str, field: str = "sandbox_id"
) -> Sandbox:
    """Loads a sandbox by id or alias. One that the caller cannot see is `NOT_FOUND`."""
    if not name:
        raise invalid(field, "is required")
    wanted = from_dns_label(name)
    query = _SANDBOX_BY_ID if wanted.startswith("sbx_") else _SANDBOX_BY_ALIAS
    sandbox = tx.sql.scalar(query, {"project_id": caller.project_id, "name": wanted})
    if sandbox is None or sandbox.state is State.DELETED or not sees(caller, sandbox.labels):
        raise not_found("sandbox", name, field)
    return sandbox


def find_snapshot(tx: Transaction, caller: Principal, name: str, field: str) -> Snapshot:
    """Loads a snapshot by id or alias. One that the caller cannot see is `NOT_FOUND`."""
    column = Snapshot.id if name.startswith("snp_") else Snapshot.alias
    snapshot = tx.sql.scalar(
        sa.select(Snapshot).where(Snapshot.project_id == caller.project_id, column == name)
    )
    if snapshot is None or snapshot.stored_id is None or not sees(caller, snapshot.labels):
        raise not_found("snapshot", name, field)
    return snapshot


def claim_alias(
    tx: Transaction, table: type[Sandbox | Snapshot], project_id: str, alias: str, field: str
) -> str | None:
    """Checks that an alias is free, and returns the column's value. Its index settles a race."""
    if not alias:
        return None
    taken = sa.select(table.id).where(table.project_id == project_id, table.alias == alias)
    if tx.sql.scalar(taken):
        raise ServiceError(
            Reason.ALREADY_EXISTS, f"the alias {quoted(alias)} is already in use", field=field
        )
    return alias


def check_etag(current: str, *given: str) -> None:
    if any(etag and etag != current for etag in given):
        raise ServiceError(
            Reason.ETAG_MISMATCH,
            "it has changed since that etag was read; read it again and repeat the change",
            field="etag",
        )


def sandbox_id_of(tx: Transaction, caller: Principal, name: str) -> str:
    """Resolves a name to an id, for filters. A deleted sandbox's id still works."""
    name = from_dns_label(name)
    return name if is_id(name, "sbx") else find_sandbox(tx, caller, name).id
