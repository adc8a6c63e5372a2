"""Opens and revokes sessions, and keeps their number bounded."""

import sqlalchemy as sa

from sandmesh.v1.permissions_pb2 import SESSION_KIND_SANDBOX
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_controller import limits
from sandmesh_controller.db import project_limit
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.session_models import Preview, Session
from sandmesh_controller.db.transaction import Transaction

_COUNT = sa.select(sa.func.count()).where(Session.sandbox_id == sa.bindparam("sandbox_id"))
_SHARED = sa.select(Session).where(
    Session.sandbox_id == sa.bindparam("sandbox_id"),
    Session.shared_by == sa.bindparam("credential_id"),
    Session.revoked == sa.false(),
)


def open_session(
    tx: Transaction,
    caller: Principal,
    sandbox: Sandbox,
    kind: int,
    process_id: str = "",
    port: int = 0,
) -> Session:
    _evict_if_full(tx, sandbox)
    session = _add(tx, caller, sandbox, kind)
    session.process_id, session.port = process_id, port
    return session


def add_shared(tx: Transaction, caller: Principal, sandbox: Sandbox) -> Session:
    """Opens the sandbox session that all holders of the caller's credential share."""
    session = _add(tx, caller, sandbox, SESSION_KIND_SANDBOX)
    session.shared_by = caller.credential_id
    return session


def open_shared(tx: Transaction, caller: Principal, sandbox: Sandbox) -> Session:
    """Returns the caller's shared session, which it opens if there is none."""
    if session := find_shared(tx, caller, sandbox.id):
        return session
    project_limit.admit(tx, sandbox.project_id)
    _evict_if_full(tx, sandbox)
    return add_shared(tx, caller, sandbox)


def find_shared(tx: Transaction, caller: Principal, sandbox_id: str) -> Session | None:
    return tx.sql.scalar(_SHARED, {"sandbox_id": sandbox_id, "credential_id": caller.credential_id})


def note_token(tx: Transaction, caller: Principal, session: Session) -> Session:
    """Records that `caller` is being given a token of a session that exists already."""
    session.token_time = tx.now
    session.needed_labels = {**session.needed_labels, **caller.sandbox_labels}
    return session


def revoke_out_of_reach(tx: Transaction, sandbox: Sandbox) -> None:
    """Revokes the sessions of keys that the sandbox's new labels no longer let see it."""
    standing = (Session.sandbox_id == sandbox.id) & (Session.revoked == sa.false())
    for session in tx.sql.scalars(sa.select(Session).where(standing)):
        if not session.needed_labels.items() <= sandbox.labels.items():
            session.revoked = session.revoke_due = True


def revoke_all(tx: Transaction, sandbox: Sandbox) -> None:
    """Revokes every session of a sandbox, and so ends its tokens and streams at the gateways."""
    every = sa.update(Session).where(Session.sandbox_id == sandbox.id)
    tx.sql.execute(every.values(revoked=True, revoke_due=True))


def _add(tx: Transaction, caller: Principal, sandbox: Sandbox, kind: int) -> Session:
    session = Session(
        id=new_id("ses"),
        project_id=sandbox.project_id,
        sandbox_id=sandbox.id,
        kind=kind,
        process_id="",
        token_time=tx.now,
        needed_labels=dict(caller.sandbox_labels),
    )
    tx.sql.add(session)
    return session


def _evict_if_full(tx: Transaction, sandbox: Sandbox) -> None:
    """Deletes a sandbox's oldest unused sessions once it has the most allowed.

    Every `CreateProcess` opens a session, so a sandbox that is long in use must not be refused.
    """
    if tx.sql.execute(_COUNT, {"sandbox_id": sandbox.id}).scalar_one() < limits.MAX_SESSIONS:
        return
    unused = sa.select(Session.id).where(
        Session.sandbox_id == sandbox.id,
        # A token that can still attach must stay revocable.
        Session.token_time < tx.now - tx.settings.attachment_token_seconds,
        (Session.kind != SESSION_KIND_SANDBOX)
        | (Session.token_time < tx.now - tx.settings.sandbox_session_seconds),
        # Reading a create's result gives a token, and writes nothing.
        (Session.shared_by == "") | Session.revoked,
        Session.revoke_due == sa.false(),
        Session.id.not_in(sa.select(Preview.session_id)),
    )
    oldest = unused.order_by(Session.token_time).limit(limits.SESSIONS_FORGOTTEN_AT_ONCE)
    if not tx.sql.connection().execute(sa.delete(Session).where(Session.id.in_(oldest))).rowcount:
        raise ServiceError(
            Reason.RATE_LIMITED,
            f"sandbox {sandbox.id} has {limits.MAX_SESSIONS} sessions in use; slow down",
        )
