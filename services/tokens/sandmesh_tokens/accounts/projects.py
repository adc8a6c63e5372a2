"""Projects, and the first one that `sandmesh up` makes."""

import re
import time

import sqlalchemy as sa

from sandmesh.v1 import projects_pb2
from sandmesh.v1.projects_pb2 import Project
from sandmesh.v1.users_pb2 import ROLE_ADMIN, User
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.authority_pb2 import BootstrapResponse
from sandmesh_common.paging import Page
from sandmesh_tokens.accounts import api_keys, logins, users
from sandmesh_tokens.db import schema
from sandmesh_tokens.db.schema import Row, projects, timestamp

FIRST_PROJECT = "default"
FIRST_USERNAME = "admin"
# No underscore, so a name is never an id.
_NAME = re.compile(r"[a-z][a-z0-9-]{0,62}")


def to_message(row: Row) -> Project:
    return Project(
        id=row.id, name=row.name, disabled=row.disabled, create_time=timestamp(row.create_time)
    )


def find(sql: sa.Connection, project_id: str) -> Row | None:
    """Looks a project up by id or by name."""
    name = users.normalize_name(project_id)
    query = projects.select().where((projects.c.id == name) | (projects.c.name == name))
    return sql.execute(query).one_or_none()


def get(sql: sa.Connection, project_id: str) -> Row:
    if row := find(sql, project_id):
        return row
    raise ServiceError(Reason.NOT_FOUND, f"no project {project_id!r}", field="project_id")


def list_page(
    sql: sa.Connection, request: projects_pb2.ListProjectsRequest
) -> projects_pb2.ListProjectsResponse:
    page = Page.of(request.page_size, request.page_token, "projects")
    query = projects.select().where(projects.c.id > page.after).order_by(projects.c.id)
    rows, token = page.cut(sql.execute(query.limit(page.fetch)).all(), key=lambda row: row.id)
    return projects_pb2.ListProjectsResponse(projects=map(to_message, rows), next_page_token=token)


def create(
    sql: sa.Connection, request: projects_pb2.CreateProjectRequest, password_hash: str
) -> Project:
    row = _add(sql, users.normalize_name(request.name))
    admin = User(username=request.admin_username or FIRST_USERNAME, role=ROLE_ADMIN)
    users.add(sql, row.id, admin, password_hash, field="admin_username")
    return to_message(row)


def set_disabled(sql: sa.Connection, project_id: str, *, disabled: bool) -> Project:
    """Disables or enables a project. Disabling ends its logins and revokes its API keys."""
    row = get(sql, project_id)
    if disabled:
        if row.name == FIRST_PROJECT:
            raise ServiceError(
                Reason.IN_USE, "the operators' own project cannot be disabled", field="project_id"
            )
        logins.end_for_project(sql, row.id)
        api_keys.revoke_where(sql, schema.api_keys.c.project_id == row.id)
    sql.execute(projects.update().where(projects.c.id == row.id).values(disabled=disabled))
    return to_message(get(sql, row.id))


def bootstrap(sql: sa.Connection, password: str, password_hash: str) -> BootstrapResponse:
    """Sets the first operator's password and a new first API key, and returns both."""
    api_key = api_keys.new_secret()
    project = set_first_operator(sql, password_hash, api_key)
    return BootstrapResponse(
        project_id=project.id,
        project=project.name,
        username=FIRST_USERNAME,
        password=password,
        api_key=api_key,
    )


def set_first_operator(sql: sa.Connection, password_hash: str, api_key: str | None) -> Row:
    """Makes the first project, operator and key, or replaces the credentials of an earlier call."""
    project = find(sql, FIRST_PROJECT) or _add(sql, FIRST_PROJECT)
    if admin := users.find(sql, project.id, FIRST_USERNAME):
        users.change(sql, admin, role=ROLE_ADMIN, operator=True, password_hash=password_hash)
    else:
        operator = User(username=FIRST_USERNAME, role=ROLE_ADMIN, operator=True)
        users.add(sql, project.id, operator, password_hash, field="username")
    if api_key:
        api_keys.replace_first(sql, project.id, api_key)
    return project


def _add(sql: sa.Connection, name: str) -> Row:
    if not _NAME.fullmatch(name):
        raise ServiceError(
            Reason.INVALID_FIELD,
            "name must be 1 to 63 letters, digits and hyphens, and begin with a letter",
            field="name",
        )
    if find(sql, name):
        raise ServiceError(Reason.ALREADY_EXISTS, f"the project {name!r} exists", field="name")
    values = {"id": new_id("prj"), "name": name, "disabled": False, "create_time": time.time()}
    return sql.execute(projects.insert().values(values).returning(projects)).one()
