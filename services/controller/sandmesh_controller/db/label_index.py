"""Indexes sandboxes by label, a row for each, so that a filter finds a few among very many.

An annotation has a row too, under a digest that no label's key can equal.
"""

import hashlib
import json
from collections.abc import Mapping

import sqlalchemy as sa

from sandmesh_controller.db.base import Labels
from sandmesh_controller.db.sandbox_models import Sandbox, SandboxLabel
from sandmesh_controller.db.transaction import Transaction

_FORGET = sa.delete(SandboxLabel).where(SandboxLabel.sandbox_id == sa.bindparam("sandbox"))


def of_annotations(annotations: Mapping[str, str]) -> Labels:
    """What the index has for these. A digest fits an index, however long the text."""
    pairs = (json.dumps(pair).encode() for pair in annotations.items())
    return {f"#{hashlib.sha256(pair).hexdigest()}": "" for pair in pairs}


def add(tx: Transaction, sandbox: Sandbox) -> None:
    owner = {"sandbox_id": sandbox.id, "project_id": sandbox.project_id}
    indexed = sandbox.labels | of_annotations(sandbox.annotations)
    if rows := [owner | {"key": key, "value": value} for key, value in indexed.items()]:
        tx.sql.connection().execute(sa.insert(SandboxLabel), rows)


def forget(tx: Transaction, sandbox: Sandbox) -> None:
    if sandbox.labels or sandbox.annotations:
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
