"""Starts and ends logins. Each user token names a login, and is revoked when that ends."""

import sqlalchemy as sa

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_tokens import limits
from sandmesh_tokens.db.schema import Row, logins, projects, users
from sandmesh_tokens.signing import revocations


def find_account(sql: sa.Connection, project: str, username: str) -> Row | None:
    """The user who may log in under these names, if there is one."""
    return sql.execute(
        sa.select(users)
        .join(projects)
        .where(
            (projects.c.name == project) | (projects.c.id == project),
            ~projects.c.disabled,
            users.c.username == username,
        )
    ).one_or_none()


def link_oidc_account(sql: sa.Connection, project: str, username: str, subject: str) -> Row:
    """Returns the user for an OIDC identity. The first login links the two permanently."""
    # Lowering the case of other scripts could turn a stranger's name into a user's.
    plain = username.isascii() and username.isprintable()
    user = find_account(sql, project, username.lower()) if plain else None
    if user is None or user.oidc_subject is None:
        raise ServiceError(
            Reason.UNAUTHENTICATED,
            f"the project {project!r} has no OIDC user {username!r}; "
            "its admin can add one with `sandmesh user create --oidc`",
        )
    if user.oidc_subject not in ("", subject):
        raise ServiceError(
            Reason.UNAUTHENTICATED,
            f"{username!r} first logged in from another account at the provider; "
            "an admin can delete the user and add it again",
        )
    sql.execute(users.update().where(users.c.id == user.id).values(oidc_subject=subject))
    return user


def begin(sql: sa.Connection, user_id: str) -> str:
    """Adds a login and returns its id. Past the user's limit, it ends the oldest."""
    oldest = (
        sa.select(logins.c.id)
        .where(logins.c.user_id == user_id)
        .order_by(logins.c.id.desc())
        .offset(limits.MAX_LOGINS_PER_USER - 1)
    )
    end(sql, logins.c.id.in_(oldest))
    login_id = new_id("login")
    sql.execute(logins.insert().values(id=login_id, user_id=user_id))
    return login_id


def user_of(sql: sa.Connection, login_id: str) -> Row:
    """Returns a login's user, or raises if the login has ended, as it does on a change of role."""
    user = sql.execute(sa.select(users).join(logins).where(logins.c.id == login_id)).one_or_none()
    if user is None:
        raise ServiceError(Reason.TOKEN_REVOKED, "this login has ended; log in again")
    return user


def end(sql: sa.Connection, *conditions: sa.ColumnElement[bool]) -> None:
    """Deletes the matching logins, and revokes their tokens."""
    query = sa.select(logins.c.id, users.c.project_id).join(users).where(*conditions)
    if ended := sql.execute(query).all():
        sql.execute(logins.delete().where(*conditions))
        revocations.revoke_of_projects(sql, ended)


def end_one(sql: sa.Connection, login_id: str) -> None:
    end(sql, logins.c.id == login_id)


def end_for_user(sql: sa.Connection, user_id: str, *, except_login: str = "") -> None:
    end(sql, logins.c.user_id == user_id, logins.c.id != except_login)


def end_for_project(sql: sa.Connection, project_id: str) -> None:
    end(sql, logins.c.user_id.in_(sa.select(users.c.id).where(users.c.project_id == project_id)))
