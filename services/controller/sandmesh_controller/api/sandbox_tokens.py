"""`SandboxTokenService`: issues tokens for one sandbox, and trades them for access tokens."""

import asyncio
import hashlib
import hmac
from collections.abc import Iterable

import sqlalchemy as sa

from sandmesh.v1.permissions_pb2 import SCOPE_EXEC
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import from_dns_label, is_id
from sandmesh_common.internal.v1 import sandbox_tokens_pb2 as pb
from sandmesh_common.internal.v1.authority_pb2 import MintKeyTokenRequest
from sandmesh_common.internal.v1.sandbox_tokens_pb2_grpc import SandboxTokenServiceServicer
from sandmesh_common.rpc import Context
from sandmesh_controller import limits
from sandmesh_controller.api.base import Api
from sandmesh_controller.clients import with_retries
from sandmesh_controller.db import project_limit
from sandmesh_controller.db.session_models import SandboxToken
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.db.vault import Vault
from sandmesh_controller.resources import access
from sandmesh_controller.sandboxes import sessions
from sandmesh_controller.sandboxes.sandbox_tokens import Kind, derive, key_of
from sandmesh_controller.sandboxes.visitors import public_session

_NEWEST = (
    sa.select(SandboxToken.sandbox_id, SandboxToken.api_key_id)
    .order_by(SandboxToken.issue_time.desc())
    .limit(limits.MAX_SEARCHED_SANDBOX_TOKENS)
)


class SandboxTokenApi(Api, SandboxTokenServiceServicer):
    """Serves `SandboxTokenService`."""

    async def IssueSandboxToken(
        self, request: pb.IssueSandboxTokenRequest, context: Context
    ) -> pb.IssueSandboxTokenResponse:
        caller = access.caller_of(context)
        if SCOPE_EXEC not in caller.scopes or not is_id(caller.credential_id, "key"):
            raise ServiceError(Reason.MISSING_SCOPE, "this needs an API key with the `exec` scope")

        def issue(tx: Transaction) -> pb.IssueSandboxTokenResponse:
            sandbox = access.find_sandbox(tx, caller, request.sandbox_id)
            key = sandbox.id, caller.credential_id
            if not (issued := tx.sql.get(SandboxToken, key)):
                project_limit.admit(tx, sandbox.project_id)
                issued = SandboxToken(
                    sandbox_id=sandbox.id,
                    api_key_id=caller.credential_id,
                    project_id=sandbox.project_id,
                    issue_time=tx.now,
                )
                tx.sql.add(issued)
            issued.issue_time = tx.now
            issued.public_ports |= request.public_ports
            # Its ports are reached through this.
            sessions.note_token(tx, caller, sessions.open_shared(tx, caller, sandbox))
            return pb.IssueSandboxTokenResponse(
                token=derive(tx.vault, Kind.SANDBOX, *key),
                traffic_token=derive(tx.vault, Kind.TRAFFIC, *key),
            )

        return await self._db.write(issue, lock_key=caller.project_id)

    async def RedeemSandboxToken(
        self, request: pb.RedeemSandboxTokenRequest, context: Context
    ) -> pb.RedeemSandboxTokenResponse:
        request.sandbox_id = from_dns_label(request.sandbox_id)
        if request.HasField("signature"):
            sandbox_id, key_id = await self._signer(request.sandbox_id, request.signature)
        else:
            kind = Kind.TRAFFIC if request.HasField("traffic_token") else Kind.SANDBOX
            sandbox_id, token = request.sandbox_id, request.traffic_token or request.token
            key_id = await self._db.read(lambda tx: key_of(tx.vault, kind, sandbox_id, token))
        mint = MintKeyTokenRequest(api_key_id=key_id)
        minted = await with_retries(self._clients.tokens.MintKeyToken, mint)
        return pb.RedeemSandboxTokenResponse(sandbox_id=sandbox_id, access_token=minted)

    async def GetPortExposure(
        self, request: pb.GetPortExposureRequest, context: Context
    ) -> pb.GetPortExposureResponse:
        caller = access.caller_of(context)
        sandbox_id = await self._db.read(
            lambda tx: access.find_sandbox(tx, caller, request.sandbox_id).id
        )
        opener = await public_session(self._db, self._clients, sandbox_id)
        return pb.GetPortExposureResponse(public=bool(opener))

    async def _signer(self, sandbox_id: str, signature: pb.TokenSignature) -> tuple[str, str]:
        query = _NEWEST.where(SandboxToken.sandbox_id == sandbox_id) if sandbox_id else _NEWEST
        vault, issued = await self._db.read(
            lambda tx: (tx.vault, [(row[0], row[1]) for row in tx.sql.execute(query)])
        )
        return await asyncio.to_thread(_find_signer, vault, issued, signature)


def _find_signer(
    vault: Vault, issued: Iterable[tuple[str, str]], signature: pb.TokenSignature
) -> tuple[str, str]:
    begun = hashlib.sha256(signature.before)
    for sandbox_id, key_id in issued:
        digest = begun.copy()
        digest.update(derive(vault, Kind.SANDBOX, sandbox_id, key_id).encode() + signature.after)
        if hmac.compare_digest(digest.digest(), signature.sha256):
            return sandbox_id, key_id
    raise ServiceError(Reason.UNAUTHENTICATED, "the signature is not valid, or its sandbox is gone")
