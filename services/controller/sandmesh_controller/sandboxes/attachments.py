"""Has the token service issue and revoke the attachment tokens of sessions."""

import time

import sqlalchemy as sa

from sandmesh.v1 import sessions_pb2
from sandmesh.v1.permissions_pb2 import SessionKind
from sandmesh_common.internal.v1.authority_pb2 import (
    Attachment,
    MintAttachmentTokenRequest,
    Principal,
    RevokeSessionRequest,
)
from sandmesh_controller import limits
from sandmesh_controller.clients import Clients, answer_of, with_retries
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.sandbox_models import Sandbox
from sandmesh_controller.db.session_models import Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.worker_info import load_worker

_REVOKE_DUE = sa.select(Session.id).where(Session.revoke_due == sa.true()).limit(limits.PRUNE_BATCH)


def describe(
    tx: Transaction, caller: Principal, session: Session, *, early: bool = False
) -> Attachment:
    """Returns what a token of the session says, when `caller` asks for it.

    An `early` token is handed out only once the sandbox has started, so it can name the worker.
    """
    attachment = Attachment(
        session_id=session.id,
        kind=SessionKind.ValueType(session.kind),
        project_id=session.project_id,
        sandbox_id=session.sandbox_id,
        process_id=session.process_id,
        port=session.port,
        subject=caller.subject,
        credential_id=caller.credential_id,
    )
    if (sandbox := tx.sql.get_one(Sandbox, session.sandbox_id)).ready or early:
        attachment.worker_address = load_worker(tx, sandbox.worker_id).data_address
        attachment.route_time = time.time()
    return attachment


async def issue(
    clients: Clients, data_plane_url: str, attachment: Attachment
) -> sessions_pb2.Session:
    """Returns the session as the API shows it, with a new token."""
    request = MintAttachmentTokenRequest(attachment=attachment)
    minted = await with_retries(clients.tokens.MintAttachmentToken, request)
    return sessions_pb2.Session(
        id=attachment.session_id,
        token=minted.token,
        url=f"{data_plane_url.rstrip('/')}/v1/sessions/{attachment.session_id}",
        expire_time=minted.expire_time,
        kind=attachment.kind,
        sandbox_id=attachment.sandbox_id,
        process_id=attachment.process_id,
        port=attachment.port,
    )


async def send_revocations(
    db: TransactionRunner, clients: Clients, sandbox_id: str = "", *, lock_key: str
) -> None:
    """Tells the token service of newly revoked sessions, of one sandbox or of all."""
    query = _REVOKE_DUE.where(Session.sandbox_id == sandbox_id) if sandbox_id else _REVOKE_DUE

    async def send(session_ids: list[str]) -> None:
        request = RevokeSessionRequest(session_ids=session_ids)
        await answer_of(clients.tokens.RevokeSession(request, timeout=limits.BACKSTOP_SECONDS))
        told = sa.update(Session).where(Session.id.in_(session_ids)).values(revoke_due=False)
        await db.write(
            lambda tx: tx.sql.execute(told).close(),
            durable=False,
            allow_on_full_disk=True,
            lock_key=lock_key,
        )

    while due := await db.read(lambda tx: list(tx.sql.scalars(query))):
        await send(due)
