"""Waits for an operation, and adds the caller's sessions to a finished create or fork."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence

import sqlalchemy as sa
from google.longrunning.operations_pb2 import Operation as OperationView

from sandmesh.v1 import sessions_pb2
from sandmesh.v1.permissions_pb2 import SCOPE_READ
from sandmesh.v1.sandboxes_pb2 import ForkSandboxResponse, Sandbox
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_controller import limits
from sandmesh_controller.clients import Clients
from sandmesh_controller.db.enums import Verb
from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, views
from sandmesh_controller.sandboxes import attachments, sessions

_PREFIX = "operations/"
_BY_ID = sa.select(Operation).where(Operation.id == sa.bindparam("id"))


def _read(tx: Transaction, caller: Principal, name: str) -> Operation:
    if not name.startswith(_PREFIX):
        raise fields.invalid("name", "must have the form operations/{id}")
    return _visible(caller, name, tx.sql.scalar(_BY_ID, {"id": name.removeprefix(_PREFIX)}))


def _visible(caller: Principal, name: str, operation: Operation | None) -> Operation:
    if operation is None or operation.project_id != caller.project_id:
        raise access.not_found("operation", name, "name")
    if not operation.credential_id or operation.credential_id != caller.credential_id:
        if not access.sees(caller, operation.labels):
            raise access.not_found("operation", name, "name")
        if SCOPE_READ not in caller.scopes:
            raise ServiceError(
                Reason.MISSING_SCOPE, "reading another caller's operation needs the read scope"
            )
    return operation


async def wait(
    db: TransactionRunner,
    caller: Principal,
    name: str,
    seconds: float,
    current: Operation | None = None,
) -> Operation:
    """Returns an operation once it is done, or as it stands after `seconds`.

    `current` saves the first read, for a caller that has the row and has missed no signal since.
    """
    loop = asyncio.get_running_loop()
    deadline = loop.time() + seconds
    with db.signals.listen(name.removeprefix(_PREFIX)) as changes:
        operation = current or await db.read(lambda tx: _read(tx, caller, name))
        while operation.end_time is None and (left := deadline - loop.time()) > 0:
            await changes.wait(left)
            if changes.ended is not None:
                return _visible(caller, name, changes.ended)
            operation = await db.read(lambda tx: _read(tx, caller, name))
        return operation


def early_sessions(tx: Transaction, caller: Principal, operation: Operation) -> list[Attachment]:
    """The session of a create that this write has ordered, to sign while the VM starts."""
    sandbox = tx.changed.get(operation.sandbox_id or "")
    if operation.verb is not Verb.CREATE or sandbox is None or not sandbox.starting:
        return []
    session = sessions.find_shared(tx, caller, sandbox.id)
    return [attachments.describe(tx, caller, session, early=True)] if session else []


async def follow(
    db: TransactionRunner,
    clients: Clients,
    caller: Principal,
    begun: Operation,
    seconds: float,
    early: Sequence[Attachment],
    *,
    is_current: bool,
) -> OperationView:
    """Waits for an operation that the caller has just begun, and signs `early` meanwhile."""
    signing = asyncio.create_task(_issue_all(db, clients, early))
    try:
        name = _PREFIX + begun.id
        operation = await wait(db, caller, name, seconds, begun if is_current else None)
        is_fresh = db.clock() - begun.create_time <= limits.EARLY_TOKEN_SECONDS
        # A change of labels that hides the sandbox has also revoked the session.
        if early and is_fresh and _has_result(operation) and access.sees(caller, operation.labels):
            return _view(db, caller, operation, await signing)
    finally:
        signing.cancel()
    return await show(db, clients, caller, operation)


async def show(
    db: TransactionRunner, clients: Clients, caller: Principal, operation: Operation
) -> OperationView:
    """Returns an operation as the caller sees it: a creator also gets its sessions."""
    makes_sandboxes = operation.verb in (Verb.CREATE, Verb.FORK) and _has_result(operation)
    if not makes_sandboxes or operation.credential_id != caller.credential_id:
        return _view(db, caller, operation, {})
    made = operation.child_ids if operation.verb is Verb.FORK else [operation.sandbox_id or ""]

    def read_sessions(tx: Transaction) -> list[Attachment]:
        found = (sessions.find_shared(tx, caller, sandbox_id) for sandbox_id in made)
        return [attachments.describe(tx, caller, each) for each in found if each]

    issued = await _issue_all(db, clients, await db.read(read_sessions))
    return _view(db, caller, operation, issued)


def _has_result(operation: Operation) -> bool:
    return operation.end_time is not None and operation.error is None


async def _issue_all(
    db: TransactionRunner, clients: Clients, wanted: Sequence[Attachment]
) -> dict[str, sessions_pb2.Session]:
    """Gets a token for each session, as far as the token service answers. By sandbox id."""
    issued, url = {}, db.settings.data_plane_url
    # The sandboxes exist, so their caller must hear of them. It can open sessions later.
    with contextlib.suppress(ServiceError, TimeoutError):
        async with asyncio.timeout(limits.OPTIONAL_TOKEN_SECONDS):
            for each in wanted:
                issued[each.sandbox_id] = await attachments.issue(clients, url, each)
    return issued


def _view(
    db: TransactionRunner,
    caller: Principal,
    operation: Operation,
    issued: Mapping[str, sessions_pb2.Session],
) -> OperationView:
    view = views.operation_view(operation, db.vault, with_env=access.sees_env(caller))
    if not issued:
        return view
    created, forked = Sandbox(), ForkSandboxResponse()
    is_fork = not view.response.Unpack(created) and view.response.Unpack(forked)
    for sandbox in [result.sandbox for result in forked.results] if is_fork else [created]:
        if sandbox.id in issued:
            sandbox.session.CopyFrom(issued[sandbox.id])
    view.response.Pack(forked if is_fork else created)
    return view
