"""Keeps a project's keys, request ids and revocations within its limit in the database."""

from dataclasses import dataclass

import sqlalchemy as sa

from sandmesh.v1.users_pb2 import ROLE_ADMIN
from sandmesh_common.database import stored_bytes
from sandmesh_common.internal.v1.authority_pb2 import Principal
from sandmesh_tokens.db.schema import Row

# Past the limit, this many times as much is left for cleaning up: for revoking, and for logging in
# as an admin. So a member cannot lock the admins out.
_CLEAN_UP_FACTOR = 2


@dataclass(frozen=True)
class ProjectLimit:
    """The most that one project may have stored."""

    limit_bytes: int

    def has_room(
        self, sql: sa.Connection, user: Row | Principal, *, cleans_up: bool = False
    ) -> bool:
        most = self.limit_bytes * (_CLEAN_UP_FACTOR if cleans_up else 1)
        return user.operator or stored_bytes.of_project(sql, user.project_id) < most

    def admit(self, sql: sa.Connection, user: Row | Principal, *, cleans_up: bool = False) -> None:
        if not self.has_room(sql, user, cleans_up=cleans_up):
            advice = "wait for ended logins and request ids (a day) or revoked keys (30) to expire"
            raise stored_bytes.limit_reached(self.limit_bytes, advice)

    def admit_login(self, sql: sa.Connection, user: Row) -> None:
        self.admit(sql, user, cleans_up=user.role == ROLE_ADMIN)
