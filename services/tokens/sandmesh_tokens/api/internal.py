"""The internal gRPC services, which the controller, the gateway and the supervisor call."""

import secrets
from collections.abc import AsyncIterator

from google.protobuf.empty_pb2 import Empty

from sandmesh.v1.tokens_pb2 import AccessToken
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import authority_pb2, authority_pb2_grpc
from sandmesh_common.rpc import Context
from sandmesh_tokens import limits
from sandmesh_tokens.accounts import api_keys, projects
from sandmesh_tokens.api.base import Components
from sandmesh_tokens.signing import revocations

# Without one of these, a token could not be routed, or could not be revoked.
_REQUIRED = ("session_id", "kind", "project_id", "sandbox_id", "subject", "credential_id")


class AttachmentTokenService(authority_pb2_grpc.AttachmentTokenServiceServicer):
    """Issues tokens and revokes sessions for the controller."""

    def __init__(self, components: Components) -> None:
        self._components = components

    async def MintAttachmentToken(
        self, request: authority_pb2.MintAttachmentTokenRequest, context: Context
    ) -> authority_pb2.MintAttachmentTokenResponse:
        """Signs a session's token.

        It is on every command's path, so it reads nothing. Gateways check for revocation.
        """
        for name in _REQUIRED:
            if not getattr(request.attachment, name):
                field = f"attachment.{name}"
                raise ServiceError(Reason.INVALID_FIELD, f"{field} is required", field=field)
        return self._components.issuer.attachment_token(request.attachment)

    async def MintKeyToken(
        self, request: authority_pb2.MintKeyTokenRequest, context: Context
    ) -> AccessToken:
        database = self._components.database
        key = await database.read(lambda sql: api_keys.get_valid(sql, request.api_key_id))
        scopes = ("SCOPE_TEMPLATES",) if request.for_upload else ("SCOPE_READ", "SCOPE_EXEC")
        return self._components.issuer.service_token(key, at_most=scopes)

    async def RevokeSession(
        self, request: authority_pb2.RevokeSessionRequest, context: Context
    ) -> Empty:
        if not all(session_ids := request.session_ids or [request.session_id]):
            raise ServiceError(Reason.INVALID_FIELD, "session_id is required", field="session_id")
        await self._components.database.write(
            lambda sql: revocations.revoke(
                sql, session_ids, keep_seconds=limits.SESSION_REVOCATION_SECONDS
            ),
            allow_on_full_disk=True,
            lock_key="revocations",
        )
        await self._components.feed.announce()
        return Empty()


class DirectoryService(authority_pb2_grpc.DirectoryServiceServicer):
    """Resolves a project's name to its id for the controller."""

    def __init__(self, components: Components) -> None:
        self._database = components.database

    async def FindProject(
        self, request: authority_pb2.FindProjectRequest, context: Context
    ) -> authority_pb2.FindProjectResponse:
        project = await self._database.read(lambda sql: projects.get(sql, request.project_id))
        return authority_pb2.FindProjectResponse(project_id=project.id)


class VerifierService(authority_pb2_grpc.VerifierServiceServicer):
    """Streams public keys and revocations to a gateway."""

    def __init__(self, components: Components) -> None:
        self._feed = components.feed

    async def WatchAuthority(  # type: ignore[override]
        self, answers: AsyncIterator[authority_pb2.WatchAuthorityRequest], context: Context
    ) -> None:
        await self._feed.serve(answers, context.write)


class BootstrapService(authority_pb2_grpc.BootstrapServiceServicer):
    """Gives `sandmesh up` new first credentials, unless it has this database's already."""

    def __init__(self, components: Components) -> None:
        self._components = components

    async def Bootstrap(
        self, request: authority_pb2.BootstrapRequest, context: Context
    ) -> authority_pb2.BootstrapResponse:
        database = self._components.database
        first = await database.read(lambda sql: projects.find(sql, projects.FIRST_PROJECT))
        if first is not None and first.id == request.stored_project_id:
            return authority_pb2.BootstrapResponse(project_id=first.id, project=first.name)
        password = secrets.token_hex(16)
        password_hash = await self._components.passwords.hash(password, field="password")
        answer = await database.write(lambda sql: projects.bootstrap(sql, password, password_hash))
        await self._components.feed.announce()
        return answer
