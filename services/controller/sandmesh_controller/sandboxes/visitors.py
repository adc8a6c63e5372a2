"""Decides who may open a port by its sandbox's host name: anyone, or a traffic token's holder.

Either right is part of an API key's shared session, and ends with that. A session for each port
would let a visitor make the database write.
"""

import grpc
import sqlalchemy as sa

from sandmesh.v1.permissions_pb2 import SESSION_KIND_PORT
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment, MintKeyTokenRequest, Principal
from sandmesh_common.internal.v1.previews_pb2 import SandboxPort
from sandmesh_controller import limits
from sandmesh_controller.clients import Clients, with_retries
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.session_models import SandboxToken, Session
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.sandboxes import sessions
from sandmesh_controller.sandboxes.sandbox_tokens import Kind, key_of


async def attach_visitor(
    db: TransactionRunner, clients: Clients, wanted: SandboxPort
) -> tuple[Attachment, bool]:
    """Describes a visitor's right to a port, and says whether anyone has it."""
    fields.check_range(wanted.port, 1, limits.MAX_PORT, "port")
    public = await public_session(db, clients, wanted.sandbox_id) if wanted.may_be_public else None
    session = public or await db.read(lambda tx: _session_of_token(tx, wanted))
    if not public:
        await _require_key(clients, session.shared_by)
    attachment = Attachment(
        session_id=session.id,
        kind=SESSION_KIND_PORT,
        project_id=session.project_id,
        sandbox_id=session.sandbox_id,
        port=wanted.port,
        subject=session.shared_by,
        credential_id=session.shared_by,
    )
    return attachment, bool(public)


async def public_session(
    db: TransactionRunner, clients: Clients, sandbox_id: str
) -> Session | None:
    """The session of the key that made a sandbox's ports public, if both still stand."""
    opener = sa.select(SandboxToken.api_key_id).where(
        SandboxToken.sandbox_id == sandbox_id, SandboxToken.public_ports == sa.true()
    )
    query = sa.select(Session).where(
        Session.sandbox_id == sandbox_id,
        Session.shared_by.in_(opener),
        Session.revoked == sa.false(),
    )
    if session := await db.read(lambda tx: tx.sql.scalar(query)):
        try:
            await _require_key(clients, session.shared_by)
        except ServiceError as error:
            if error.code is not grpc.StatusCode.UNAUTHENTICATED:
                raise
            return None
    return session


def _session_of_token(tx: Transaction, wanted: SandboxPort) -> Session:
    if not wanted.traffic_token:
        consent = "have the operator set SANDMESH_E2B_PUBLIC_PORTS=true"
        how = "create it with `allow_public_traffic`" if wanted.may_be_public else consent
        raise ServiceError(
            Reason.PERMISSION_DENIED,
            "this sandbox's ports are private, or it is gone. Send its traffic access token as "
            f"`E2B-Traffic-Access-Token`, or for public ports, {how}",
        )
    key_id = key_of(tx.vault, Kind.TRAFFIC, wanted.sandbox_id, wanted.traffic_token)
    if session := sessions.find_shared(tx, Principal(credential_id=key_id), wanted.sandbox_id):
        return session
    raise ServiceError(Reason.NOT_FOUND, "the sandbox is gone, or its key's access has ended")


async def _require_key(clients: Clients, key_id: str) -> None:
    """Raises if the key is revoked or has expired. Gateways remember that only for a while."""
    await with_retries(clients.tokens.MintKeyToken, MintKeyTokenRequest(api_key_id=key_id))
