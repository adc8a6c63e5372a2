"""`TokenService`."""

import re

import sqlalchemy as sa
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import tokens_pb2, tokens_pb2_grpc
from sandmesh.v1.tokens_pb2 import AccessToken, Identity, JsonWebKeySet
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.rpc import Context
from sandmesh_tokens.accounts import api_keys, logins, projects, users
from sandmesh_tokens.accounts.oidc import Provider
from sandmesh_tokens.api.base import ROTATED, Authority, principal_of
from sandmesh_tokens.api.idempotency import Repeat
from sandmesh_tokens.db.schema import Row
from sandmesh_tokens.signing import signing_keys


class TokenService(tokens_pb2_grpc.TokenServiceServicer):
    def __init__(self, authority: Authority, provider: Provider) -> None:
        self._provider = provider
        self._authority = authority
        self._database = authority.database

    async def ExchangeApiKey(
        self, request: tokens_pb2.ExchangeApiKeyRequest, context: Context
    ) -> AccessToken:
        key = await self._database.read(lambda sql: api_keys.authenticate(sql, request.api_key))
        return self._authority.issuer.service_token(key)

    async def Login(self, request: tokens_pb2.LoginRequest, context: Context) -> AccessToken:
        for name in ("username", "password"):
            if not getattr(request, name):
                raise ServiceError(Reason.INVALID_FIELD, f"{name} is required", field=name)
        project = users.fold(request.project) or projects.FIRST_PROJECT
        username = users.fold(request.username)
        refusal = ServiceError(Reason.UNAUTHENTICATED, "wrong project, username or password")
        user = await self._database.read(lambda sql: logins.find_account(sql, project, username))
        account = f"{project}/{username}"
        matches = await self._authority.check_password(context, account, user, request.password)
        if user is None or not matches:
            raise refusal
        repeat = Repeat.of(self._authority.repeat_secret, user.id, request, AccessToken)

        def begin(sql: sa.Connection) -> AccessToken:
            # The user may have been changed or deleted while the password was being checked.
            current = logins.find_account(sql, project, username)
            if current is None or current.password_hash != user.password_hash:
                raise refusal
            if (first := repeat.find(sql)) is not None:
                return first
            login_id = logins.begin(sql, current.id)
            return repeat.keep(sql, self._authority.issuer.user_token(current, login_id))

        # Urgent, since an admin must be able to log in to free a full disk.
        token = await self._database.write(begin, allow_on_full_disk=True)
        # It may have revoked the user's oldest login.
        await self._authority.feed.announce()
        return token

    async def GetOidcProvider(
        self, request: tokens_pb2.GetOidcProviderRequest, context: Context
    ) -> tokens_pb2.OidcProvider:
        return await self._provider.describe()

    async def LoginWithOidc(
        self, request: tokens_pb2.LoginWithOidcRequest, context: Context
    ) -> AccessToken:
        for name in ("code", "redirect_uri"):
            if not getattr(request, name):
                raise ServiceError(Reason.INVALID_FIELD, f"{name} is required", field=name)
        if not re.fullmatch(r"[A-Za-z0-9._~-]{43,128}", request.code_verifier):
            raise ServiceError(
                Reason.INVALID_FIELD,
                "code_verifier must be 43 to 128 letters, digits and `._~-`",
                field="code_verifier",
            )
        # Looked up first, since the provider takes a code only once.
        secret = self._authority.repeat_secret
        repeat = Repeat.of(secret, f"oidc {request.code_verifier}", request, AccessToken)
        if (first := await self._database.read(repeat.find)) is not None:
            return first
        person = await self._provider.identify(request)
        project = users.fold(request.project) or projects.FIRST_PROJECT

        def begin(sql: sa.Connection) -> AccessToken:
            user = logins.claim_account(sql, project, person.username, person.subject)
            login_id = logins.begin(sql, user.id)
            return repeat.keep(sql, self._authority.issuer.user_token(user, login_id))

        token = await self._database.write(begin, allow_on_full_disk=True)
        await self._authority.feed.announce()
        return token

    async def Logout(self, request: tokens_pb2.LogoutRequest, context: Context) -> Empty:
        login_id = principal_of(context).credential_id

        def end(sql: sa.Connection, actor: Row) -> Empty:
            logins.end_one(sql, login_id)
            return Empty()

        return await self._authority.mutate(context, request, Empty, end, revokes=True)

    async def GetIdentity(
        self, request: tokens_pb2.GetIdentityRequest, context: Context
    ) -> Identity:
        principal = principal_of(context)

        def describe(sql: sa.Connection) -> Identity:
            identity = Identity(
                project=projects.to_message(projects.get(sql, principal.project_id)),
                scopes=principal.scopes,
                sandbox_labels=principal.sandbox_labels,
            )
            if is_id(principal.subject, "key"):
                identity.api_key_id = principal.subject
            else:
                user = logins.holder(sql, principal.credential_id)
                identity.user.CopyFrom(users.to_message(user))
            return identity

        return await self._database.read(describe)

    async def GetJwks(self, request: tokens_pb2.GetJwksRequest, context: Context) -> JsonWebKeySet:
        return await self._database.read(signing_keys.key_set)

    async def RotateSigningKey(
        self, request: tokens_pb2.RotateSigningKeyRequest, context: Context
    ) -> JsonWebKeySet:
        key_set = await self._authority.mutate(
            context,
            request,
            JsonWebKeySet,
            lambda sql, _: signing_keys.rotate(
                sql, self._authority.keyring, revoke_previous=request.revoke_previous
            ),
        )
        await self._authority.replicas.ask_all(ROTATED)
        return key_set
