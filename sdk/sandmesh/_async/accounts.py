"""Projects, users, API keys and the audit log. These need a login, never an API key."""

from collections.abc import AsyncGenerator, Mapping, Sequence
from datetime import datetime

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import Message

from sandmesh import _requests, records
from sandmesh._async.catalog import ResourceClient
from sandmesh._convert import to_message, to_record
from sandmesh._requests import Seconds
from sandmesh.v1 import api_keys_pb2, audit_pb2, projects_pb2, tokens_pb2, users_pb2

_AUDIT_PAGE_SIZE = 500


class AsyncProjects(ResourceClient):
    """`client.projects`: manages projects, for operators. A project's name may stand for its id."""

    async def create(
        self, name: str, *, admin_password: str, admin_username: str | None = None
    ) -> records.Project:
        """Creates a project and its first admin, who is named `admin` by default.

        `name` is lower-case letters, digits and hyphens, and begins with a letter.
        """
        return await self._project(
            projects_pb2.CreateProjectRequest,
            name=name,
            admin_username=admin_username,
            admin_password=admin_password,
        )

    async def get(self, project_id: str) -> records.Project:
        """Returns a project, by id or name."""
        return await self._project(projects_pb2.GetProjectRequest, project_id=project_id)

    async def disable(self, project_id: str) -> records.Project:
        """Revokes a project's logins and keys, and refuses new logins. Its sandboxes are kept."""
        return await self._project(projects_pb2.DisableProjectRequest, project_id=project_id)

    async def enable(self, project_id: str) -> records.Project:
        """Lets a disabled project's users log in again."""
        return await self._project(projects_pb2.EnableProjectRequest, project_id=project_id)

    async def list(self) -> list[records.Project]:
        """Returns every project."""
        request, reply = projects_pb2.ListProjectsRequest(), projects_pb2.ListProjectsResponse
        return await self._connection.fetch_all(request, reply, records.Project)

    async def _project(self, kind: type[Message], **values: object) -> records.Project:
        request = to_message(kind, **values)
        return await self._connection.fetch(request, projects_pb2.Project, records.Project)


class AsyncUsers(ResourceClient):
    """`client.users`: manages the project's users, for admins. A username may stand for an id."""

    async def create(
        self,
        username: str,
        password: str | None = None,
        *,
        role: records.Role | None = None,
        operator: bool = False,
        oidc: bool = False,
    ) -> records.User:
        """Creates a user, whose `role` is `"member"` by default.

        An `operator` is an admin who also manages the deployment, and only an operator can create
        one. With `oidc`, the user logs in through the deployment's provider, and has no password.
        """
        user = {"username": username, "password": password, "role": role, "operator": operator}
        return await self._user(users_pb2.CreateUserRequest, user={**user, "oidc": oidc})

    async def get(self, user_id: str) -> records.User:
        """Returns a user, by id or username."""
        return await self._user(users_pb2.GetUserRequest, user_id=user_id)

    async def update(
        self,
        user_id: str,
        *,
        role: records.Role | None = None,
        operator: bool | None = None,
        password: str | None = None,
        etag: str | None = None,
    ) -> records.User:
        """Changes the fields that are given, and revokes the user's logins.

        With the user's `etag`, raises `ConflictError` if another change came first.
        """
        changes = _requests.drop_none(role=role, operator=operator, password=password)
        if not changes:
            return await self.get(user_id)
        return await self._user(
            users_pb2.UpdateUserRequest,
            user_id=user_id,
            user=changes,
            update_mask=_requests.field_mask(changes),
            etag=etag,
        )

    async def change_password(self, current_password: str, new_password: str) -> None:
        """Changes the caller's own password. Any user may."""
        kind = users_pb2.ChangePasswordRequest
        request = to_message(kind, current_password=current_password, new_password=new_password)
        await self._connection.call(request, Empty)

    async def delete(self, user_id: str) -> None:
        """Deletes a user, and revokes their logins."""
        await self._connection.call(to_message(users_pb2.DeleteUserRequest, user_id=user_id), Empty)

    async def list(self) -> list[records.User]:
        """Returns the project's users."""
        request, reply = users_pb2.ListUsersRequest(), users_pb2.ListUsersResponse
        return await self._connection.fetch_all(request, reply, records.User)

    async def _user(self, kind: type[Message], **values: object) -> records.User:
        return await self._connection.fetch(
            to_message(kind, **values), users_pb2.User, records.User
        )


class AsyncKeys(ResourceClient):
    """`client.keys`: manages the project's API keys, for admins."""

    async def create(
        self,
        display_name: str = "",
        *,
        scopes: Sequence[records.Scope],
        sandbox_labels: Mapping[str, str] | None = None,
        ttl: Seconds | None = None,
        expire_time: datetime | None = None,
    ) -> records.ApiKey:
        """Creates an API key. Only this call returns the key's `secret`.

        `scopes` are what the key may do. With `sandbox_labels`, it sees only sandboxes that have
        all of them. It expires after `ttl` or at `expire_time`, and by default never.
        """
        key = {"display_name": display_name, "scopes": scopes, "sandbox_labels": sandbox_labels}
        expiry = {"ttl": ttl, "expire_time": expire_time}
        return await self._key(api_keys_pb2.CreateApiKeyRequest, api_key={**key, **expiry})

    async def get(self, key_id: str) -> records.ApiKey:
        """Returns an API key's record, without its `secret`."""
        return await self._key(api_keys_pb2.GetApiKeyRequest, api_key_id=key_id)

    async def revoke(self, key_id: str) -> records.ApiKey:
        """Revokes an API key, which also ends its tokens and open streams."""
        return await self._key(api_keys_pb2.RevokeApiKeyRequest, api_key_id=key_id)

    async def rotate_signing_key(self, *, revoke_previous: bool = False) -> str:
        """Switches to a new key for signing tokens, and returns its id. For operators.

        `revoke_previous` also ends every earlier token, for when the old key has leaked.
        """
        request = to_message(tokens_pb2.RotateSigningKeyRequest, revoke_previous=revoke_previous)
        return (await self._connection.call(request, tokens_pb2.JsonWebKeySet)).keys[0].kid

    async def list(self, *, show_revoked: bool = False) -> list[records.ApiKey]:
        """Returns the project's API keys. `show_revoked` adds those revoked in the last 30 days."""
        request = to_message(api_keys_pb2.ListApiKeysRequest, show_revoked=show_revoked)
        reply = api_keys_pb2.ListApiKeysResponse
        return await self._connection.fetch_all(request, reply, records.ApiKey)

    async def _key(self, kind: type[Message], **values: object) -> records.ApiKey:
        request = to_message(kind, **values)
        return await self._connection.fetch(request, api_keys_pb2.ApiKey, records.ApiKey)


class AsyncAudit(ResourceClient):
    """`client.audit`: reads the audit log, for admins."""

    async def entries(
        self,
        *,
        start_time: datetime | None = None,
        end_time: datetime | None = None,
        sandbox_id: str | None = None,
        subject: str | None = None,
        all_projects: bool = False,
    ) -> AsyncGenerator[records.AuditEntry, None]:
        """Yields audit entries from `start_time` until just before `end_time`, oldest first.

        `sandbox_id` is an id, never an alias. `subject` is the id of a user or an API key.
        `all_projects` is for operators.
        """
        request = to_message(
            audit_pb2.ListAuditEntriesRequest,
            page_size=_AUDIT_PAGE_SIZE,
            start_time=start_time,
            end_time=end_time,
            sandbox_id=sandbox_id,
            subject=subject,
            all_projects=all_projects,
        )
        while True:
            page = await self._connection.call(request, audit_pb2.ListAuditEntriesResponse)
            for entry in page.audit_entries:
                yield to_record(records.AuditEntry, entry)
            if not page.next_page_token:
                return
            request.page_token = page.next_page_token
