"""Waits for an operation, and adds the caller's sessions to a finished create or fork."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass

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
from sandmesh_controller.db.models import Operation, Verb
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.resources import access, views
from sandmesh_controller.sandboxes import attachments, sessions

_PREFIX = "operations/"
_BY_ID = sa.select(Operation).where(Operation.id == sa.bindparam("id"))


@dataclass(frozen=True)
class Progress:
    """An operation as one caller sees it, and the sessions whose tokens belong in its result."""

    view: OperationView
    sessions: Sequence[Attachment] = ()


def progress_of(tx: Transaction, caller: Principal, operation: Operation) -> Progress:
    view = views.operation_view(operation, tx.vault, with_env=access.sees_env(caller))
    makes_sandboxes = operation.verb in (Verb.CREATE, Verb.FORK) and view.HasField("response")
    if not makes_sandboxes or operation.credential_id != caller.credential_id:
        return Progress(view)
    made = operation.child_ids if operation.verb is Verb.FORK else [operation.sandbox_id or ""]
    found = (sessions.find_shared(tx, caller, sandbox_id) for sandbox_id in made)
    return Progress(view, [attachments.describe(tx, caller, each) for each in found if each])


def read_progress(tx: Transaction, caller: Principal, name: str) -> Progress:
    if not name.startswith(_PREFIX):
        raise fields.invalid("name", "must have the form operations/{id}")
    operation = tx.sql.scalar(_BY_ID, {"id": name.removeprefix(_PREFIX)})
    if operation is None or operation.project_id != caller.project_id:
        raise access.not_found("operation", name, "name")
    if not operation.credential_id or operation.credential_id != caller.credential_id:
        if not access.sees(caller, operation.labels):
            raise access.not_found("operation", name, "name")
        if SCOPE_READ not in caller.scopes:
            raise ServiceError(
                Reason.MISSING_SCOPE, "reading another caller's operation needs the read scope"
            )
    return progress_of(tx, caller, operation)


async def wait(db: TransactionRunner, caller: Principal, name: str, seconds: float) -> Progress:
    """Returns an operation once it is done, or as it stands after `seconds`."""
    deadline = asyncio.get_running_loop().time() + seconds
    with db.signals.listen(name.removeprefix(_PREFIX)) as changes:
        while True:
            progress = await db.read(lambda tx: read_progress(tx, caller, name))
            left = deadline - asyncio.get_running_loop().time()
            if progress.view.done or left <= 0:
                return progress
            await changes.wait(left)


async def with_sessions(clients: Clients, data_plane_url: str, progress: Progress) -> OperationView:
    """Returns the operation with a token for each session, as far as the token service answers."""
    view = progress.view
    if not progress.sessions:
        return view
    issued: dict[str, sessions_pb2.Session] = {}
    # The sandboxes exist, so their caller must hear of them. It can open sessions later.
    with contextlib.suppress(ServiceError, TimeoutError):
        async with asyncio.timeout(limits.OPTIONAL_TOKEN_SECONDS):
            for each in progress.sessions:
                issued[each.sandbox_id] = await attachments.issue(clients, data_plane_url, each)
    created, forked = Sandbox(), ForkSandboxResponse()
    is_fork = not view.response.Unpack(created) and view.response.Unpack(forked)
    for sandbox in [result.sandbox for result in forked.results] if is_fork else [created]:
        if sandbox.id in issued:
            sandbox.session.CopyFrom(issued[sandbox.id])
    view.response.Pack(forked if is_fork else created)
    return view
