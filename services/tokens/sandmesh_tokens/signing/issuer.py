"""Signs the three kinds of token."""

import asyncio
import math
import time
from collections.abc import Collection
from typing import Any

import jwt
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from google.protobuf.timestamp_pb2 import Timestamp

from sandmesh.v1.permissions_pb2 import Scope, SessionKind
from sandmesh.v1.tokens_pb2 import AccessToken
from sandmesh.v1.users_pb2 import ROLE_ADMIN
from sandmesh_common.database import Database
from sandmesh_common.internal.v1.authority_pb2 import Attachment, MintAttachmentTokenResponse
from sandmesh_common.keyring import Keyring
from sandmesh_common.settings.services import TokenServiceSettings
from sandmesh_tokens.db.schema import Row
from sandmesh_tokens.roles import SCOPES
from sandmesh_tokens.signing import signing_keys
from sandmesh_tokens.signing.feed import Feed


class Issuer:
    """Signs JWTs with the current signing key."""

    def __init__(self, settings: TokenServiceSettings, keyring: Keyring, key: Row) -> None:
        self._settings = settings
        self._keyring = keyring
        self._switching = asyncio.Lock()
        self._use(key)

    def _use(self, key: Row) -> None:
        private = self._keyring.open(key.sealed_private_key, key.id)
        # One assignment, since the database's thread also signs.
        self._signer = (key.id, Ed25519PrivateKey.from_private_bytes(private))

    async def follow_rotation(self, database: Database, feed: Feed) -> None:
        """Switches to the database's current signing key, if that has changed."""
        async with self._switching:
            key = await database.read(signing_keys.current)
            if key.id != self._signer[0]:
                # Gateways first, or they would refuse the first tokens that it signs.
                await feed.announce()
                self._use(key)

    @property
    def login_seconds(self) -> int:
        return self._settings.user_token_seconds

    def user_token(self, user: Row, login_id: str, *, seconds: float | None = None) -> AccessToken:
        claims = {
            "kind": "user",
            "sub": user.id,
            "credential_id": login_id,
            "project_id": user.project_id,
            "scopes": [Scope.Name(scope) for scope in SCOPES[user.role]],
            "admin": user.role == ROLE_ADMIN,
            "operator": user.operator,
        }
        return self._access_token(claims, self.login_seconds if seconds is None else seconds)

    def service_token(
        self, key: Row, *, at_most: Collection[str] | None = None, seconds: float | None = None
    ) -> AccessToken:
        """Signs a token for an API key, with only those of its scopes that are in `at_most`."""
        claims = {
            "kind": "service",
            "sub": key.id,
            "credential_id": key.id,
            "project_id": key.project_id,
            "scopes": [scope for scope in key.scopes if at_most is None or scope in at_most],
            "sandbox_labels": key.sandbox_labels,
        }
        key_seconds = key.expire_time - time.time() if key.expire_time else math.inf
        wanted = self._settings.service_token_seconds if seconds is None else seconds
        return self._access_token(claims, min(wanted, key_seconds))

    def attachment_token(self, attachment: Attachment) -> MintAttachmentTokenResponse:
        claims = {
            "kind": "attachment",
            "sub": attachment.subject,
            "credential_id": attachment.credential_id,
            "project_id": attachment.project_id,
            "session_id": attachment.session_id,
            "session_kind": SessionKind.Name(attachment.kind),
            "sandbox_id": attachment.sandbox_id,
            "process_id": attachment.process_id,
            "port": attachment.port,
            "worker_address": attachment.worker_address,
            "route_time": attachment.route_time,
        }
        whole = attachment.kind == SessionKind.SESSION_KIND_SANDBOX
        settings = self._settings
        seconds = settings.sandbox_session_seconds if whole else settings.attachment_token_seconds
        token, expiry = self._sign(claims, "sandmesh:attach", seconds)
        return MintAttachmentTokenResponse(token=token, expire_time=expiry)

    def _access_token(self, claims: dict[str, Any], seconds: float) -> AccessToken:
        token, expiry = self._sign(claims, "sandmesh:management", seconds)
        return AccessToken(
            access_token=token, expire_time=expiry, data_url=self._settings.data_plane_url
        )

    def _sign(self, claims: dict[str, Any], audience: str, seconds: float) -> tuple[str, Timestamp]:
        now = time.time()
        expiry = int(now + seconds)
        key_id, key = self._signer
        standard = {"iss": "sandmesh", "aud": audience, "iat": int(now), "exp": expiry}
        token = jwt.encode(standard | claims, key, "EdDSA", headers={"kid": key_id})
        return token, Timestamp(seconds=expiry)
