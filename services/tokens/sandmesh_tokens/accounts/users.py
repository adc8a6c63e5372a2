"""A project's users, and who may change whom."""

import re
import time

import sqlalchemy as sa

from sandmesh.v1 import users_pb2
from sandmesh.v1.users_pb2 import ROLE_ADMIN, ROLE_MEMBER, User
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id, new_id
from sandmesh_common.paging import Page
from sandmesh_tokens import limits
from sandmesh_tokens.accounts import logins
from sandmesh_tokens.db.schema import Row, count, timestamp, users
from sandmesh_tokens.roles import SCOPES

_USERNAME = re.compile(r"[a-z0-9][a-z0-9._@+-]{0,127}")
_CHANGEABLE = ("role", "operator", "password")


def normalize_name(name: str) -> str:
    """Returns a name as it is stored and compared."""
    return name.strip().lower()


def to_message(row: Row) -> User:
    return User(
        id=row.id,
        username=row.username,
        role=row.role,
        operator=row.operator,
        oidc=row.oidc_subject is not None,
        create_time=timestamp(row.create_time),
        etag=str(row.version),
    )


def find(sql: sa.Connection, project_id: str, user_id: str) -> Row | None:
    """Looks a user up by id or by username."""
    column = users.c.id if is_id(user_id, "usr") else users.c.username
    query = users.select().where(
        users.c.project_id == project_id, column == normalize_name(user_id)
    )
    return sql.execute(query).one_or_none()


def get(sql: sa.Connection, project_id: str, user_id: str) -> Row:
    if row := find(sql, project_id, user_id):
        return row
    raise ServiceError(Reason.NOT_FOUND, f"no user {user_id!r}", field="user_id")


def list_page(
    sql: sa.Connection, project_id: str, request: users_pb2.ListUsersRequest
) -> users_pb2.ListUsersResponse:
    page = Page.of(request.page_size, request.page_token, "users", project_id)
    query = users.select().where(users.c.project_id == project_id, users.c.id > page.after)
    found = sql.execute(query.order_by(users.c.id).limit(page.fetch)).all()
    rows, token = page.cut(found, key=lambda row: row.id)
    return users_pb2.ListUsersResponse(users=map(to_message, rows), next_page_token=token)


def add(sql: sa.Connection, project_id: str, user: User, password_hash: str, *, field: str) -> Row:
    """Validates and inserts a user, with no permission check. Name errors cite `field`."""
    username = normalize_name(user.username)
    if not _USERNAME.fullmatch(username) or is_id(username, "usr"):
        raise ServiceError(
            Reason.INVALID_FIELD,
            f"{field} must be 1 to 128 letters, digits and `._@+-`, begin with a letter or digit, "
            "and not look like an id",
            field=field,
        )
    if find(sql, project_id, username):
        raise ServiceError(Reason.ALREADY_EXISTS, f"the user {username!r} exists", field=field)
    if count(sql, users, users.c.project_id == project_id) >= limits.MAX_USERS_PER_PROJECT:
        raise ServiceError(
            Reason.QUOTA_EXCEEDED, f"a project has at most {limits.MAX_USERS_PER_PROJECT} users"
        )
    role = user.role or ROLE_MEMBER
    _check_role(role, user.operator)
    values = {
        "id": new_id("usr"),
        "project_id": project_id,
        "username": username,
        "password_hash": password_hash,
        "role": role,
        "operator": user.operator,
        "oidc_subject": "" if user.oidc else None,
        "version": 1,
        "create_time": time.time(),
    }
    return sql.execute(users.insert().values(values).returning(users)).one()


def create(sql: sa.Connection, actor: Row, user: User, password_hash: str) -> User:
    """Adds a user to the actor's project, if the actor may."""
    if user.oidc and user.password:
        raise no_password()
    _require_operator(actor, affects_operator=user.operator)
    return to_message(add(sql, actor.project_id, user, password_hash, field="user.username"))


def no_password() -> ServiceError:
    """The error for giving an OIDC user a password."""
    return ServiceError(
        Reason.INVALID_FIELD, "a user of the OIDC provider has no password", field="user.password"
    )


def changed_fields(request: users_pb2.UpdateUserRequest) -> set[str]:
    """The fields to update: those in the mask or, with no mask, those that are set."""
    for path in request.update_mask.paths:
        if path not in _CHANGEABLE:
            raise ServiceError(
                Reason.INVALID_FIELD,
                f"{path!r} cannot be changed; only role, operator and password can",
                field="update_mask",
            )
    return set(request.update_mask.paths) or {
        name for name in _CHANGEABLE if getattr(request.user, name)
    }


def update(
    sql: sa.Connection, actor: Row, request: users_pb2.UpdateUserRequest, password_hash: str | None
) -> User:
    row = get(sql, actor.project_id, request.user_id)
    fields = changed_fields(request)
    role = request.user.role if "role" in fields else row.role
    operator = request.user.operator if "operator" in fields else row.operator
    _require_operator(actor, affects_operator=row.operator or operator)
    _check_etag(row, request.etag or request.user.etag)
    if request.user.username and normalize_name(request.user.username) != row.username:
        raise ServiceError(Reason.INVALID_FIELD, "a username cannot change", field="user.username")
    if password_hash and row.oidc_subject is not None:
        raise no_password()
    if request.user.oidc and row.oidc_subject is None:
        raise ServiceError(
            Reason.INVALID_FIELD, "oidc cannot change; make a new user", field="user.oidc"
        )
    _check_role(role, operator)
    if (role, operator, password_hash) == (row.role, row.operator, None):
        return to_message(row)
    _check_not_last(sql, row, stays_admin=role == ROLE_ADMIN, stays_operator=operator)
    password_hash = password_hash or row.password_hash
    return to_message(change(sql, row, role=role, operator=operator, password_hash=password_hash))


def change(sql: sa.Connection, row: Row, *, except_login: str = "", **values: object) -> Row:
    """Updates a user's row and ends the user's logins, since tokens carry what a user may do."""
    logins.end_for_user(sql, row.id, except_login=except_login)
    statement = users.update().where(users.c.id == row.id).values(version=row.version + 1, **values)
    return sql.execute(statement.returning(users)).one()


def delete(sql: sa.Connection, actor: Row, request: users_pb2.DeleteUserRequest) -> None:
    row = get(sql, actor.project_id, request.user_id)
    _require_operator(actor, affects_operator=row.operator)
    _check_etag(row, request.etag)
    _check_not_last(sql, row, stays_admin=False, stays_operator=False)
    logins.end_for_user(sql, row.id)
    sql.execute(users.delete().where(users.c.id == row.id))


def _check_role(role: int, operator: bool) -> None:
    if role not in SCOPES:
        raise ServiceError(
            Reason.INVALID_FIELD,
            "user.role must be ROLE_VIEWER, ROLE_MEMBER or ROLE_ADMIN",
            field="user.role",
        )
    if operator and role != ROLE_ADMIN:
        raise ServiceError(
            Reason.INVALID_FIELD, "an operator must have ROLE_ADMIN", field="user.role"
        )


def _require_operator(actor: Row, *, affects_operator: bool) -> None:
    if affects_operator and not actor.operator:
        raise ServiceError(
            Reason.PERMISSION_DENIED, "only an operator can make, change or delete an operator"
        )


def _check_etag(row: Row, etag: str) -> None:
    if etag and etag != str(row.version):
        raise ServiceError(
            Reason.ETAG_MISMATCH, "the user has changed; read it again", field="etag"
        )


def _check_not_last(
    sql: sa.Connection, row: Row, *, stays_admin: bool, stays_operator: bool
) -> None:
    """Refuses a change that would leave the project without an admin, or an operator."""
    others = (users.c.project_id == row.project_id, users.c.id != row.id)
    for title, leaves, holds in (
        ("operator", row.operator and not stays_operator, users.c.operator),
        ("admin", row.role == ROLE_ADMIN and not stays_admin, users.c.role == ROLE_ADMIN),
    ):
        if leaves and not count(sql, users, *others, holds):
            raise ServiceError(
                Reason.IN_USE, f"{row.username!r} is the last {title}; make another first"
            )
