"""What many workers and many sandboxes need: loads, cordons, moves, counts and indexes."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "fleet"
down_revision = "run_timeouts"


def upgrade() -> None:
    counts = ("sandboxes", "vcpus", "memory_mib", "disk_mib")
    for table, names in (
        ("workers", (*counts, "owed_disk_mib", "starting")),
        ("projects", (*counts, "active_sandboxes")),
    ):
        for name in names:
            op.add_column(table, _required(name, sa.BigInteger(), "0"))
    for table, column in (
        ("workers", _required("cached", sa.String(), "")),
        ("workers", _required("reachable", sa.Boolean(), sa.true())),
        ("workers", _required("cordoned", sa.Boolean(), sa.false())),
        ("workers", _required("removed", sa.Boolean(), sa.false())),
        ("workers", sa.Column("drain_id", sa.String())),
        ("sandboxes", sa.Column("pinned_worker_id", sa.String())),
        ("sandboxes", _required("template_store_id", sa.String(), "")),
        ("sandboxes", _required("arrival_generation", sa.BigInteger(), "1")),
        ("sandboxes", _required("needs_probe", sa.Boolean(), sa.false())),
        ("sandboxes", _required("counted", sa.Boolean(), sa.false())),
        ("sandboxes", _required("counted_active", sa.Boolean(), sa.false())),
    ):
        op.add_column(table, column)
    op.create_index("sandboxes_by_state", "sandboxes", ["project_id", "state", "id"])
    op.create_table(
        "sandbox_labels",
        sa.Column("sandbox_id", sa.String(), primary_key=True),
        sa.Column("key", sa.String(), primary_key=True),
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("value", sa.String(), nullable=False),
    )
    op.create_index("labels_by_key", "sandbox_labels", ["project_id", "key", "sandbox_id"])
    op.create_index(
        "labels_by_value", "sandbox_labels", ["project_id", "key", "value", "sandbox_id"]
    )


def _required(
    name: str, kind: sa.types.TypeEngine[Any], default: str | sa.ColumnElement[bool]
) -> sa.Column[Any]:
    return sa.Column(name, kind, nullable=False, server_default=default)
