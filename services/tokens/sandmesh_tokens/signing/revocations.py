"""The record of what has been revoked, which gateways follow."""

import time
from collections.abc import Iterable, Sequence

import sqlalchemy as sa

from sandmesh_tokens import limits
from sandmesh_tokens.db.schema import Row, revocations


def revoke(
    sql: sa.Connection,
    targets: Iterable[str],
    *,
    project_id: str = "",
    keep_seconds: float = limits.CREDENTIAL_REVOCATION_SECONDS,
) -> None:
    """Records the ids of logins, keys or sessions as revoked, for `keep_seconds`."""
    forget_time = time.time() + keep_seconds
    common = {"project_id": project_id, "forget_time": forget_time}
    if rows := [{"target": target, **common} for target in targets]:
        if sql.dialect.name == "postgresql":
            # Gateways read on from the last number that they saw, so none may be committed late.
            sql.exec_driver_sql("LOCK TABLE revocations IN EXCLUSIVE MODE")
        sql.execute(revocations.insert(), rows)


def revoke_of_projects(sql: sa.Connection, rows: Iterable[Sequence[str]]) -> None:
    """Revokes logins or keys, each given as its id and its project's."""
    by_project: dict[str, list[str]] = {}
    for target, project_id in rows:
        by_project.setdefault(project_id, []).append(target)
    for project_id, targets in by_project.items():
        revoke(sql, targets, project_id=project_id)


def after(sql: sa.Connection, sequence: int) -> Sequence[Row]:
    """Returns the next batch of revocations after a sequence number."""
    return sql.execute(
        revocations.select()
        .where(revocations.c.sequence > sequence)
        .order_by(revocations.c.sequence)
        .limit(limits.REVOCATIONS_PER_MESSAGE)
    ).all()
