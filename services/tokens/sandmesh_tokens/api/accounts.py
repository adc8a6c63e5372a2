"""`ProjectService`, `UserService` and `ApiKeyService`."""

import sqlalchemy as sa
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import (
    api_keys_pb2,
    api_keys_pb2_grpc,
    projects_pb2,
    projects_pb2_grpc,
    users_pb2,
    users_pb2_grpc,
)
from sandmesh.v1.api_keys_pb2 import ApiKey
from sandmesh.v1.projects_pb2 import Project
from sandmesh.v1.users_pb2 import User
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.rpc import Context
from sandmesh_tokens.accounts import api_keys, logins, projects, users
from sandmesh_tokens.api.base import Components, principal_of
from sandmesh_tokens.api.idempotency import IdempotencyKey
from sandmesh_tokens.db.schema import Row


class _Servicer:
    """The base of this module's servicers, with shortcuts to the shared components."""

    def __init__(self, components: Components) -> None:
        self._components = components
        self._read = components.database.read
        self._mutate = components.mutate
        self._hash = components.passwords.hash


class ProjectService(_Servicer, projects_pb2_grpc.ProjectServiceServicer):
    """Creates, lists, disables and enables projects."""

    async def CreateProject(
        self, request: projects_pb2.CreateProjectRequest, context: Context
    ) -> Project:
        password_hash = await self._hash(request.admin_password, field="admin_password")
        return await self._mutate(
            context, request, Project, lambda sql, _: projects.create(sql, request, password_hash)
        )

    async def GetProject(
        self, request: projects_pb2.GetProjectRequest, context: Context
    ) -> Project:
        principal_of(context)
        row = await self._read(lambda sql: projects.get(sql, request.project_id))
        return projects.to_message(row)

    async def ListProjects(
        self, request: projects_pb2.ListProjectsRequest, context: Context
    ) -> projects_pb2.ListProjectsResponse:
        principal_of(context)
        return await self._read(lambda sql: projects.list_page(sql, request))

    async def DisableProject(
        self, request: projects_pb2.DisableProjectRequest, context: Context
    ) -> Project:
        def disable(sql: sa.Connection, actor: Row) -> Project:
            return projects.set_disabled(sql, request.project_id, disabled=True)

        return await self._mutate(context, request, Project, disable, revokes=True)

    async def EnableProject(
        self, request: projects_pb2.EnableProjectRequest, context: Context
    ) -> Project:
        def enable(sql: sa.Connection, actor: Row) -> Project:
            return projects.set_disabled(sql, request.project_id, disabled=False)

        return await self._mutate(context, request, Project, enable)


class UserService(_Servicer, users_pb2_grpc.UserServiceServicer):
    """Manages the users of the caller's project."""

    async def CreateUser(self, request: users_pb2.CreateUserRequest, context: Context) -> User:
        password_hash = ""
        if not request.user.oidc:
            password_hash = await self._hash(request.user.password, field="user.password")

        def create(sql: sa.Connection, actor: Row) -> User:
            return users.create(sql, actor, request.user, password_hash)

        return await self._mutate(context, request, User, create)

    async def GetUser(self, request: users_pb2.GetUserRequest, context: Context) -> User:
        project_id = principal_of(context).project_id
        row = await self._read(lambda sql: users.get(sql, project_id, request.user_id))
        return users.to_message(row)

    async def ListUsers(
        self, request: users_pb2.ListUsersRequest, context: Context
    ) -> users_pb2.ListUsersResponse:
        project_id = principal_of(context).project_id
        return await self._read(lambda sql: users.list_page(sql, project_id, request))

    async def UpdateUser(self, request: users_pb2.UpdateUserRequest, context: Context) -> User:
        password_hash = None
        if "password" in users.changed_fields(request):
            password_hash = await self._hash(request.user.password, field="user.password")

        def update(sql: sa.Connection, actor: Row) -> User:
            return users.update(sql, actor, request, password_hash)

        return await self._mutate(context, request, User, update, revokes=True)

    async def DeleteUser(self, request: users_pb2.DeleteUserRequest, context: Context) -> Empty:
        def delete(sql: sa.Connection, actor: Row) -> Empty:
            users.delete(sql, actor, request)
            return Empty()

        return await self._mutate(context, request, Empty, delete, revokes=True)

    async def ChangePassword(
        self, request: users_pb2.ChangePasswordRequest, context: Context
    ) -> Empty:
        components, principal = self._components, principal_of(context)
        # Looked up first: by the time of a retry, `current_password` is no longer current.
        idempotency = IdempotencyKey.of(
            components.idempotency_secret, principal.subject, request, Empty
        )
        if await self._read(idempotency.find) is not None:
            return Empty()
        user = await self._read(lambda sql: logins.user_of(sql, principal.credential_id))
        if not await components.check_password(context, user.id, user, request.current_password):
            raise ServiceError(
                Reason.PERMISSION_DENIED, "current_password is wrong", field="current_password"
            )
        password_hash = await self._hash(request.new_password, field="new_password")

        def change(sql: sa.Connection, actor: Row) -> Empty:
            users.change(
                sql, actor, except_login=principal.credential_id, password_hash=password_hash
            )
            return Empty()

        return await self._mutate(context, request, Empty, change, revokes=True)


class ApiKeyService(_Servicer, api_keys_pb2_grpc.ApiKeyServiceServicer):
    """Manages the API keys of the caller's project."""

    async def CreateApiKey(
        self, request: api_keys_pb2.CreateApiKeyRequest, context: Context
    ) -> ApiKey:
        def create(sql: sa.Connection, actor: Row) -> ApiKey:
            return api_keys.create(sql, actor.project_id, actor.id, request.api_key)

        return await self._mutate(context, request, ApiKey, create)

    async def GetApiKey(self, request: api_keys_pb2.GetApiKeyRequest, context: Context) -> ApiKey:
        project_id = principal_of(context).project_id
        row = await self._read(lambda sql: api_keys.get(sql, project_id, request.api_key_id))
        return api_keys.to_message(row)

    async def ListApiKeys(
        self, request: api_keys_pb2.ListApiKeysRequest, context: Context
    ) -> api_keys_pb2.ListApiKeysResponse:
        project_id = principal_of(context).project_id
        return await self._read(lambda sql: api_keys.list_page(sql, project_id, request))

    async def RevokeApiKey(
        self, request: api_keys_pb2.RevokeApiKeyRequest, context: Context
    ) -> ApiKey:
        def revoke(sql: sa.Connection, actor: Row) -> ApiKey:
            return api_keys.revoke(sql, actor.project_id, request.api_key_id)

        return await self._mutate(context, request, ApiKey, revoke, revokes=True)
