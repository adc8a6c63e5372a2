"""`TokenService`: the public calls that issue tokens and manage signing keys."""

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
from sandmesh_tokens.api.base import ROTATED, Components, principal_of
from sandmesh_tokens.api.idempotency import IdempotencyKey
from sandmesh_tokens.api.tickets import Tickets
from sandmesh_tokens.db.schema import Row
from sandmesh_tokens.signing import signing_keys


class TokenService(tokens_pb2_grpc.TokenServiceServicer):
    """Exchanges an API key, a password, an OIDC code or a ticket for a token."""

    def __init__(self, components: Components, provider: Provider) -> None:
        self._provider = provider
        self._components = components
        self._database = components.database
        self._tickets = Tickets(components)

    async def ExchangeApiKey(
        self, request: tokens_pb2.ExchangeApiKeyRequest, context: Context
    ) -> AccessToken:
        key = await self._database.read(lambda sql: api_keys.authenticate(sql, request.api_key))
        return self._components.issuer.service_token(key)

    async def Login(self, request: tokens_pb2.LoginRequest, context: Context) -> AccessToken:
        for name in ("username", "password"):
            if not getattr(request, name):
                raise ServiceError(Reason.INVALID_FIELD, f"{name} is required", field=name)
        project = users.normalize_name(request.project) or projects.FIRST_PROJECT
        username = users.normalize_name(request.username)
        refusal = ServiceError(Reason.UNAUTHENTICATED, "wrong project, username or password")
        user = await self._database.read(lambda sql: logins.find_account(sql, project, username))
        account = f"{project}/{username}"
        matches = await self._components.check_password(context, account, user, request.password)
        if user is None or not matches:
            raise refusal
        idempotency = IdempotencyKey.of(
            self._components.idempotency_secret, user.id, request, AccessToken
        )

        def begin(sql: sa.Connection) -> AccessToken:
            # The user may have been changed or deleted while the password was being checked.
            current = logins.find_account(sql, project, username)
            if current is None or current.password_hash != user.password_hash:
                raise refusal
            if (first := idempotency.find(sql)) is not None:
                return first
            return self._log_in(sql, current, idempotency)

        # An admin must be able to log in to free a full disk.
        token = await self._database.write(begin, allow_on_full_disk=True)
        # It may have revoked the user's oldest login.
        await self._components.feed.announce()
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
        secret = self._components.idempotency_secret
        idempotency = IdempotencyKey.of(
            secret, f"oidc {request.code_verifier}", request, AccessToken
        )
        if (first := await self._database.read(idempotency.find)) is not None:
            return first
        oidc_user = await self._provider.identify(request)
        project = users.normalize_name(request.project) or projects.FIRST_PROJECT

        def begin(sql: sa.Connection) -> AccessToken:
            user = logins.link_oidc_account(sql, project, oidc_user.username, oidc_user.subject)
            return self._log_in(sql, user, idempotency)

        token = await self._database.write(begin, allow_on_full_disk=True)
        await self._components.feed.announce()
        return token

    async def CreateLoginTicket(
        self, request: tokens_pb2.CreateLoginTicketRequest, context: Context
    ) -> tokens_pb2.LoginTicket:
        maker = principal_of(context)
        return await self._database.write(
            lambda sql: self._tickets.create(sql, maker, request), allow_on_full_disk=maker.admin
        )

    async def LoginWithTicket(
        self, request: tokens_pb2.LoginWithTicketRequest, context: Context
    ) -> AccessToken:
        if not request.ticket:
            raise ServiceError(Reason.INVALID_FIELD, "ticket is required", field="ticket")
        return await self._database.write(
            lambda sql: self._tickets.redeem(sql, request), allow_on_full_disk=True
        )

    def _log_in(
        self, sql: sa.Connection, user: Row, idempotency: IdempotencyKey[AccessToken]
    ) -> AccessToken:
        self._components.limit.admit_login(sql, user)
        token = self._components.issuer.user_token(user, logins.begin(sql, user.id))
        return idempotency.save(sql, user.project_id, token)

    async def Logout(self, request: tokens_pb2.LogoutRequest, context: Context) -> Empty:
        login_id = principal_of(context).credential_id

        def end(sql: sa.Connection, actor: Row) -> Empty:
            logins.end_one(sql, login_id)
            return Empty()

        return await self._components.mutate(context, request, Empty, end, revokes=True)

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
                user = logins.user_of(sql, principal.credential_id)
                identity.user.CopyFrom(users.to_message(user))
            return identity

        return await self._database.read(describe)

    async def GetJwks(self, request: tokens_pb2.GetJwksRequest, context: Context) -> JsonWebKeySet:
        return await self._database.read(signing_keys.key_set)

    async def RotateSigningKey(
        self, request: tokens_pb2.RotateSigningKeyRequest, context: Context
    ) -> JsonWebKeySet:
        key_set = await self._components.mutate(
            context,
            request,
            JsonWebKeySet,
            lambda sql, _: signing_keys.rotate(
                sql, self._components.keyring, revoke_previous=request.revoke_previous
            ),
        )
        await self._components.replicas.broadcast(ROTATED)
        return key_set
