"""`UploadTokenService`: signs tokens for one upload, and trades them for access tokens."""

import hmac
import re

from sandmesh.v1.permissions_pb2 import SCOPE_TEMPLATES
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.internal.v1 import upload_tokens_pb2 as pb
from sandmesh_common.internal.v1.authority_pb2 import MintKeyTokenRequest
from sandmesh_common.internal.v1.upload_tokens_pb2_grpc import UploadTokenServiceServicer
from sandmesh_common.rpc import Context
from sandmesh_controller.api.base import Api
from sandmesh_controller.clients import with_retries
from sandmesh_controller.resources import access
from sandmesh_controller.templates import limits

_TOKEN = re.compile(r"(key_[0-9a-z]{26})\.([0-9]{1,12})\.[0-9a-f]+")


class UploadTokenApi(Api, UploadTokenServiceServicer):
    """Serves `UploadTokenService`. It stores nothing."""

    async def IssueUploadToken(
        self, request: pb.IssueUploadTokenRequest, context: Context
    ) -> pb.IssueUploadTokenResponse:
        caller = access.caller_of(context)
        if SCOPE_TEMPLATES not in caller.scopes or not is_id(caller.credential_id, "key"):
            message = "this needs an API key with the `templates` scope"
            raise ServiceError(Reason.MISSING_SCOPE, message)
        expiry = int(self._db.clock()) + limits.UPLOAD_TOKEN_SECONDS
        token = self._token(caller.credential_id, expiry, request.subject)
        return pb.IssueUploadTokenResponse(token=token)

    async def RedeemUploadToken(
        self, request: pb.RedeemUploadTokenRequest, context: Context
    ) -> pb.RedeemUploadTokenResponse:
        found = _TOKEN.fullmatch(request.token)
        if not found or not hmac.compare_digest(
            request.token, self._token(found[1], int(found[2]), request.subject)
        ):
            raise ServiceError(Reason.UNAUTHENTICATED, "the URL is not signed for this upload")
        if int(found[2]) < self._db.clock():
            raise ServiceError(Reason.UNAUTHENTICATED, "the URL has expired; ask for another")
        mint = MintKeyTokenRequest(api_key_id=found[1], for_upload=True)
        minted = await with_retries(self._clients.tokens.MintKeyToken, mint)
        return pb.RedeemUploadTokenResponse(access_token=minted)

    def _token(self, key_id: str, expiry: int, subject: str) -> str:
        signed = repr(("upload token", 1, key_id, expiry, subject)).encode()
        return f"{key_id}.{expiry}.{self._db.vault.fingerprint(signed).hex()}"
