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
    keep_seconds: float = limits.CREDENTIAL_REVOCATION_SECONDS,
) -> None:
    """Records the ids of logins, keys or sessions as revoked, for `keep_seconds`."""
    forget_time = time.time() + keep_seconds
    if rows := [{"target": target, "forget_time": forget_time} for target in targets]:
        if sql.dialect.name == "postgresql":
            # Gateways read on from the last number that they saw, so none may be committed late.
            sql.exec_driver_sql("LOCK TABLE revocations IN EXCLUSIVE MODE")
        sql.execute(revocations.insert(), rows)


def after(sql: sa.Connection, sequence: int) -> Sequence[Row]:
    """Returns the next batch of revocations after a sequence number."""
    return sql.execute(
        revocations.select()
        .where(revocations.c.sequence > sequence)
        .order_by(revocations.c.sequence)
        .limit(limits.REVOCATIONS_PER_MESSAGE)
    ).all()
