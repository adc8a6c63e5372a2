"""Login tickets: secrets that hand their maker's authority to a browser, once.

A ticket starts no login. Its token is of the maker's own login or API key, so whatever ends that
ends the token, and a chain of tickets outlives nothing.
"""

import secrets
import time
from dataclasses import dataclass

import sqlalchemy as sa

from sandmesh.v1.permissions_pb2 import Scope
from sandmesh.v1.tokens_pb2 import (
    AccessToken,
    CreateLoginTicketRequest,
    LoginTicket,
    LoginWithTicketRequest,
)
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.settings.tokens import MAX_TOKEN_SECONDS
from sandmesh_tokens import limits
from sandmesh_tokens.accounts import api_keys, logins
from sandmesh_tokens.api.base import Components
from sandmesh_tokens.api.idempotency import IdempotencyKey
from sandmesh_tokens.db.schema import timestamp
from sandmesh_tokens.db.sealed_rows import SealedRow
from sandmesh_tokens.signing import signing_keys

_CONTEXT = b"login ticket"


@dataclass(frozen=True)
class Tickets:
    """Makes and redeems tickets, each in one transaction."""

    components: Components

    def create(
        self, sql: sa.Connection, maker: Principal, request: CreateLoginTicketRequest
    ) -> LoginTicket:
        secret = self.components.idempotency_secret
        idempotency = IdempotencyKey.of(secret, maker.credential_id, request, LoginTicket)
        if (first := idempotency.find(sql)) is not None:
            return first
        holder = Principal()
        holder.CopyFrom(maker)
        if request.api_key:
            if api_keys.authenticate(sql, request.api_key).id != maker.credential_id:
                raise ServiceError(
                    Reason.INVALID_FIELD, "the caller's token is not of this key", field="api_key"
                )
            holder.expire_time = time.time() + self.components.issuer.login_seconds
        self.components.limit.admit(sql, maker, cleans_up=maker.admin)
        ticket = f"smt_{secrets.token_urlsafe(32)}"
        seconds = min(limits.TICKET_SECONDS, holder.expire_time - time.time())
        self._row(ticket).save(sql, maker.project_id, holder.SerializeToString(), _CONTEXT, seconds)
        made = LoginTicket(ticket=ticket, expire_time=timestamp(time.time() + seconds))
        # Not for the usual day, in which any key could fill the project's limit with these.
        return idempotency.save(sql, maker.project_id, made, limits.TICKET_SECONDS)

    def redeem(self, sql: sa.Connection, request: LoginWithTicketRequest) -> AccessToken:
        secret = self.components.idempotency_secret
        idempotency = IdempotencyKey.of(secret, f"ticket {request.ticket}", request, AccessToken)
        if (first := idempotency.find(sql)) is not None:
            return first
        content = self._row(request.ticket).take(sql, _CONTEXT)
        holder, issuer = Principal.FromString(content or b""), self.components.issuer
        # Revoking a leaked signing key must also end the tickets that its tokens made.
        if content is None or not signing_keys.is_trusted(sql, holder.signing_key_id):
            raise ServiceError(
                Reason.UNAUTHENTICATED,
                "this link has been used or has expired; `sandmesh console` prints a new one",
                field="ticket",
            )
        seconds = min(holder.expire_time - time.time(), MAX_TOKEN_SECONDS)
        if is_id(holder.subject, "key"):
            scopes = [Scope.Name(scope) for scope in holder.scopes]
            key = api_keys.get_valid(sql, holder.credential_id)
            token = issuer.service_token(key, at_most=scopes, seconds=seconds)
        else:
            user = logins.user_of(sql, holder.credential_id)
            token = issuer.user_token(user, holder.credential_id, seconds=seconds)
        return idempotency.save(sql, holder.project_id, token, limits.TICKET_SECONDS)

    def _row(self, ticket: str) -> SealedRow:
        # A request id's name has a subject where this has nothing.
        return SealedRow(self.components.idempotency_secret, f"/{ticket}")
