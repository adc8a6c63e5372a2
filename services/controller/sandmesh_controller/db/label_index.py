"""Indexes sandboxes by label, a row for each, so that a filter finds a few among very many."""

from collections.abc import Mapping

import sqlalchemy as sa

from sandmesh_controller.db.models import Labels, Sandbox, SandboxLabel
from sandmesh_controller.db.transaction import Transaction

_FORGET = sa.delete(SandboxLabel).where(SandboxLabel.sandbox_id == sa.bindparam("sandbox"))


def add(tx: Transaction, sandbox: Sandbox) -> None:
    owner = {"sandbox_id": sandbox.id, "project_id": sandbox.project_id}
    if rows := [owner | {"key": key, "value": value} for key, value in sandbox.labels.items()]:
        tx.sql.connection().execute(sa.insert(SandboxLabel), rows)


def forget(tx: Transaction, sandbox: Sandbox) -> None:
    if sandbox.labels:
        tx.sql.connection().execute(_FORGET, {"sandbox": sandbox.id})


def relabel(tx: Transaction, sandbox: Sandbox, labels: Labels) -> None:
    forget(tx, sandbox)
    sandbox.labels = labels
    add(tx, sandbox)


def matching(
    project_id: str, *wanted: Mapping[str, str | None], after: str = "", descending: bool = False
) -> sa.ColumnElement[bool]:
    """The SQL for "a sandbox that has all of these labels". `None` matches any value."""
    conditions: list[sa.ColumnElement[bool]] = []
    owner = SandboxLabel.sandbox_id
    for key, value in (pair for labels in wanted for pair in labels.items()):
        labelled = sa.select(owner).where(
            SandboxLabel.project_id == project_id,
            SandboxLabel.key == key,
            owner < after if descending and after else owner > after,
            sa.true() if value is None else SandboxLabel.value == value,
        )
        conditions.append(Sandbox.id.in_(labelled))
    return sa.and_(sa.true(), *conditions)
