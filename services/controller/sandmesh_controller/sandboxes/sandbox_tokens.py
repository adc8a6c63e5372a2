"""Derives and checks the two tokens that an API key gets for a sandbox through the E2B API."""

import hmac
from enum import Enum

import sqlalchemy as sa

from sandmesh.v1.permissions_pb2 import SESSION_KIND_PORT
from sandmesh_common import fields
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment, Principal
from sandmesh_common.internal.v1.previews_pb2 import SandboxPort
from sandmesh_controller import limits
from sandmesh_controller.db.session_models import SandboxToken
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.vault import Vault
from sandmesh_controller.sandboxes import sessions


class Kind(Enum):
    """A kind of token: its prefix, and its name in what it is derived from."""

    SANDBOX = "smx_", "sandbox token"
    TRAFFIC = "smt_", "traffic token"


def derive(vault: Vault, kind: Kind, sandbox_id: str, key_id: str) -> str:
    prefix, name = kind.value
    secret = vault.fingerprint(repr((name, 1, sandbox_id, key_id)).encode())
    return f"{prefix}{key_id.removeprefix('key_')}_{secret.hex()}"


def key_of(vault: Vault, kind: Kind, sandbox_id: str, token: str) -> str:
    """The key that a token stands for.

    It goes by the token alone, so that a stranger does not learn whether the sandbox exists.
    """
    key_id = f"key_{token[4:].partition('_')[0]}"
    if not hmac.compare_digest(derive(vault, kind, sandbox_id, key_id).encode(), token.encode()):
        noun = "traffic access token" if kind is Kind.TRAFFIC else "access token"
        raise ServiceError(Reason.UNAUTHENTICATED, f"the {noun} is not valid for this sandbox")
    return key_id


def opener_of(tx: Transaction, sandbox_id: str) -> str | None:
    """The key that has made a sandbox's ports public, if any."""
    is_opener = (SandboxToken.sandbox_id == sandbox_id) & (SandboxToken.public_ports == sa.true())
    return tx.sql.scalar(sa.select(SandboxToken.api_key_id).where(is_opener).limit(1))


def attach_visitor(tx: Transaction, wanted: SandboxPort) -> tuple[Attachment, bool]:
    """Describes a visitor's right to a port, and says whether anyone has it.

    The right is part of a key's shared session, and ends with that. A session of its own for each
    port would let a visitor make the database write.
    """
    fields.check_range(wanted.port, 1, limits.MAX_PORT, "port")
    opener = opener_of(tx, wanted.sandbox_id) if wanted.may_be_public else None
    if not opener and not wanted.traffic_token:
        how = "create it with `allow_public_traffic`"
        how = (
            how if wanted.may_be_public else "have the operator set SANDMESH_E2B_PUBLIC_PORTS=true"
        )
        raise ServiceError(
            Reason.PERMISSION_DENIED,
            "this sandbox's ports are private, or it is gone. Send its traffic access token as "
            f"`E2B-Traffic-Access-Token`, or for public ports, {how}",
        )
    key_id = opener or key_of(tx.vault, Kind.TRAFFIC, wanted.sandbox_id, wanted.traffic_token)
    session = sessions.find_shared(tx, Principal(credential_id=key_id), wanted.sandbox_id)
    if session is None:
        raise ServiceError(Reason.NOT_FOUND, "the sandbox is gone, or its key's access has ended")
    attachment = Attachment(
        session_id=session.id,
        kind=SESSION_KIND_PORT,
        project_id=session.project_id,
        sandbox_id=session.sandbox_id,
        port=wanted.port,
        subject=key_id,
        credential_id=key_id,
    )
    return attachment, bool(opener)
