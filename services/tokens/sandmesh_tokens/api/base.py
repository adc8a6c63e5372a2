"""The components that the servicers share, and the steps that their calls have in common."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import sqlalchemy as sa
import structlog
from google.protobuf.message import Message

from sandmesh_common import rpc
from sandmesh_common.database import Database
from sandmesh_common.errors import ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_common.keyring import Keyring
from sandmesh_tokens import limits
from sandmesh_tokens.accounts import api_keys, logins, throttle
from sandmesh_tokens.accounts.passwords import Passwords
from sandmesh_tokens.accounts.throttle import LoginThrottle
from sandmesh_tokens.api.idempotency import IdempotencyKey
from sandmesh_tokens.db import schema
from sandmesh_tokens.db.project_limit import ProjectLimit
from sandmesh_tokens.db.replicas import Replicas
from sandmesh_tokens.db.schema import Row
from sandmesh_tokens.signing.feed import Feed
from sandmesh_tokens.signing.issuer import Issuer

log = structlog.get_logger()

M = TypeVar("M", bound=Message)

# The broadcast topic on which every replica switches to the newest signing key.
ROTATED = "rotated"
# Set by the gateway, which passes on none of a client's own metadata.
_ADDRESS_KEY = "sandmesh-client-address"


def principal_of(context: rpc.Context) -> Principal:
    """Returns the caller that the gateway authenticated. Raises if there is none."""
    principal = Principal()
    rpc.read_metadata(context, rpc.PRINCIPAL_KEY, principal)
    return principal


@dataclass(frozen=True)
class Components:
    """The token service's long-lived objects, which each servicer is given."""

    database: Database
    replicas: Replicas
    feed: Feed
    issuer: Issuer
    passwords: Passwords
    keyring: Keyring
    idempotency_secret: bytes = field(repr=False)
    throttle: LoginThrottle
    limit: ProjectLimit

    async def mutate(
        self,
        context: rpc.Context,
        request: Message,
        response_type: type[M],
        work: Callable[[sa.Connection, Row], M],
        *,
        revokes: bool = False,
    ) -> M:
        """Runs a user's change once for its request id. `work` is given the user who asks.

        With `revokes`, it is allowed on a full disk and at the project's limit, and waits for
        gateways to enforce it.
        """
        principal = principal_of(context)
        idempotency = IdempotencyKey.of(
            self.idempotency_secret, principal.subject, request, response_type
        )

        def transact(sql: sa.Connection) -> M:
            actor = logins.user_of(sql, principal.credential_id)
            if (first := idempotency.find(sql)) is not None:
                return first
            if not revokes:
                self.limit.admit(sql, actor)
            elif not self.limit.has_room(sql, actor, cleans_up=True):
                return work(sql, actor)
            return idempotency.save(sql, actor.project_id, work(sql, actor))

        response = await self.database.write(transact, allow_on_full_disk=revokes)
        log.info(
            "changed",
            request=request.DESCRIPTOR.name,
            by=principal.subject,
            project=principal.project_id,
            result=getattr(response, "id", None),
        )
        if revokes:
            await self.feed.announce()
        return response

    async def check_password(
        self, context: rpc.Context, account: str, user: Row | None, password: str
    ) -> bool:
        """Verifies a password under the login throttle, and logs a wrong one."""
        address = str(dict(context.invocation_metadata() or ()).get(_ADDRESS_KEY, ""))
        password_hash = user.password_hash if user else None
        if await self.throttle.guard(
            account, address, lambda: self.passwords.matches(password_hash, password)
        ):
            return True
        log.info("wrong password", user=user.id if user else None, address=address)
        return False

    async def run_maintenance(self) -> None:
        """Loops for ever: follows key rotations, revokes expired API keys and prunes old rows."""
        prune_time = 0.0
        while True:
            self.keyring.refresh()
            try:
                # A rotation whose caller went away has been stored, but not yet applied.
                await self.issuer.follow_rotation(self.database, self.feed)
                if await self.database.read(api_keys.count_expired):
                    await self.database.write(api_keys.revoke_expired, allow_on_full_disk=True)
                    await self.feed.announce()
                if time.monotonic() >= prune_time:
                    prune_time = time.monotonic() + limits.PRUNE_SECONDS
                    await self.database.write(
                        lambda sql: prune(sql, time.time()), allow_on_full_disk=True
                    )
            except (ServiceError, sa.exc.OperationalError) as error:
                log.warning("housekeeping failed; trying again", error=str(error))
            await asyncio.sleep(limits.SWEEP_SECONDS)


def prune(sql: sa.Connection, now: float) -> None:
    """Deletes the rows whose retention has ended, on which no token can depend any more."""
    for table in (schema.revocations, schema.requests, schema.signing_keys):
        sql.execute(table.delete().where(table.c.forget_time < now))
    throttle.prune(sql, now)
    long_ago = now - limits.REVOKED_KEY_RETENTION_SECONDS
    sql.execute(schema.api_keys.delete().where(schema.api_keys.c.revoke_time < long_ago))
