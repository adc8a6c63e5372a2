"""Opens sessions, and keeps their number bounded."""

import sqlalchemy as sa

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_controller import limits
from sandmesh_controller.db.models import Sandbox
from sandmesh_controller.db.session_models import Preview, Session
from sandmesh_controller.db.transaction import Transaction

_COUNT = sa.select(sa.func.count()).where(Session.sandbox_id == sa.bindparam("sandbox_id"))


def open_session(
    tx: Transaction, sandbox: Sandbox, kind: int, process_id: str, port: int = 0
) -> Session:
    _evict_if_full(tx, sandbox)
    session = Session(
        id=new_id("ses"),
        project_id=sandbox.project_id,
        sandbox_id=sandbox.id,
        kind=kind,
        port=port,
        process_id=process_id,
        token_time=tx.now,
    )
    tx.sql.add(session)
    return session


def _evict_if_full(tx: Transaction, sandbox: Sandbox) -> None:
    """Deletes a sandbox's oldest unused sessions once it has the most allowed.

    Every command opens a session, so a sandbox that is long in use must not just be refused.
    """
    if tx.sql.execute(_COUNT, {"sandbox_id": sandbox.id}).scalar_one() < limits.MAX_SESSIONS:
        return
    unused = sa.select(Session.id).where(
        Session.sandbox_id == sandbox.id,
        # A token that can still attach must stay revocable.
        Session.token_time < tx.now - tx.settings.attachment_token_seconds,
        Session.revoke_due == sa.false(),
        Session.id.not_in(sa.select(Preview.session_id)),
    )
    oldest = unused.order_by(Session.token_time).limit(limits.SESSIONS_FORGOTTEN_AT_ONCE)
    if not tx.sql.connection().execute(sa.delete(Session).where(Session.id.in_(oldest))).rowcount:
        raise ServiceError(
            Reason.RATE_LIMITED,
            f"sandbox {sandbox.id} has {limits.MAX_SESSIONS} sessions in use; slow down",
        )
