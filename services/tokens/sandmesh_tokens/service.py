"""Puts the token service together."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from sandmesh.v1 import (
    api_keys_pb2_grpc,
    audit_pb2_grpc,
    projects_pb2_grpc,
    tokens_pb2_grpc,
    users_pb2_grpc,
)
from sandmesh_common import encrypted_columns, rpc
from sandmesh_common.database import open_database
from sandmesh_common.internal.v1 import audit_trail_pb2_grpc, authority_pb2_grpc
from sandmesh_common.keyring import derive
from sandmesh_common.rpc import Service
from sandmesh_common.settings.services import TokenServiceSettings
from sandmesh_tokens import limits
from sandmesh_tokens.accounts.oidc import Provider
from sandmesh_tokens.accounts.passwords import Passwords
from sandmesh_tokens.accounts.throttle import LoginThrottle
from sandmesh_tokens.api import accounts, internal, tokens
from sandmesh_tokens.api.audit import AuditService
from sandmesh_tokens.api.base import ROTATED, Components
from sandmesh_tokens.db import audit_log
from sandmesh_tokens.db.project_limit import ProjectLimit
from sandmesh_tokens.db.replicas import Replicas
from sandmesh_tokens.db.schema import MIGRATIONS
from sandmesh_tokens.signing import signing_keys
from sandmesh_tokens.signing.feed import Feed
from sandmesh_tokens.signing.issuer import Issuer


async def main(settings: TokenServiceSettings) -> None:
    async with serve(settings) as components, asyncio.TaskGroup() as tasks:
        tasks.create_task(audit_log.prune_forever(components.database, settings.audit_days))
        await components.run_maintenance()


@contextlib.asynccontextmanager
async def serve(settings: TokenServiceSettings) -> AsyncIterator[Components]:
    """Opens the database, creates the components, and serves gRPC while it is entered."""
    encrypted_columns.key_file(settings, Service.TOKENS)
    with ThreadPoolExecutor(limits.HASHING_THREADS, "passwords") as threads:
        async with (
            open_database(settings, Service.TOKENS, MIGRATIONS) as database,
            contextlib.aclosing(Replicas(database)) as replicas,
        ):
            keyring, root = await encrypted_columns.unlock(settings, Service.TOKENS, database)
            key = await database.write(
                lambda sql: signing_keys.ensure(sql, keyring), allow_on_full_disk=True
            )
            feed, issuer = Feed(database, replicas), Issuer(settings, keyring, key)
            replicas.subscribe(ROTATED, lambda: issuer.follow_rotation(database, feed))
            components = Components(
                database,
                replicas,
                feed,
                issuer,
                Passwords(threads),
                keyring,
                derive(root, b"repeats"),
                LoginThrottle(database, derive(root, b"failures")),
                ProjectLimit(settings.project_database_bytes),
            )
            async with rpc.serve(
                settings, Service.TOKENS, _callers(components, Provider(settings))
            ):
                yield components


def _callers(components: Components, provider: Provider) -> dict[Service, rpc.Register]:
    def for_gateway(server: grpc.aio.Server) -> None:
        tokens_pb2_grpc.add_TokenServiceServicer_to_server(
            tokens.TokenService(components, provider), server
        )
        audit_log = AuditService(components.database, components.limit.limit_bytes)
        audit_pb2_grpc.add_AuditServiceServicer_to_server(audit_log, server)
        audit_trail_pb2_grpc.add_AuditTrailServiceServicer_to_server(audit_log, server)
        projects_pb2_grpc.add_ProjectServiceServicer_to_server(
            accounts.ProjectService(components), server
        )
        users_pb2_grpc.add_UserServiceServicer_to_server(accounts.UserService(components), server)
        api_keys_pb2_grpc.add_ApiKeyServiceServicer_to_server(
            accounts.ApiKeyService(components), server
        )
        authority_pb2_grpc.add_VerifierServiceServicer_to_server(
            internal.VerifierService(components), server
        )

    def for_controller(server: grpc.aio.Server) -> None:
        authority_pb2_grpc.add_AttachmentTokenServiceServicer_to_server(
            internal.AttachmentTokenService(components), server
        )
        authority_pb2_grpc.add_DirectoryServiceServicer_to_server(
            internal.DirectoryService(components), server
        )

    def for_supervisor(server: grpc.aio.Server) -> None:
        authority_pb2_grpc.add_BootstrapServiceServicer_to_server(
            internal.BootstrapService(components), server
        )

    return {
        Service.GATEWAY: for_gateway,
        Service.CONTROLLER: for_controller,
        Service.LOCAL: for_supervisor,
    }
