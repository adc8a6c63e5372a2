"""Counts each project's bytes, and lets operations share the large part of their results."""

import sqlalchemy as sa
from alembic import op

from sandmesh_common.database import stored_bytes

revision = "stored_bytes"
down_revision = "sandbox_sessions"


def upgrade() -> None:
    # Their older rows belong to no project's count.
    for table in ("ledger", "previews", "sandbox_tokens"):
        op.add_column(table, sa.Column("project_id", sa.String, nullable=False, server_default=""))
    op.create_table(
        "shared_results",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sealed_fields", sa.LargeBinary, nullable=False),
    )
    op.add_column("operations", sa.Column("shared_id", sa.String))
    op.create_index("ix_operations_shared_id", "operations", ["shared_id"])
    sql = op.get_bind()
    stored_bytes.table(sa.MetaData()).create(sql)
    for table, row_bytes, columns in (
        ("sandboxes", 1200, ["labels", "sealed_env", "network_policy", "attachments", "failure"]),
        ("sandbox_labels", 300, ["key", "key", "key", "key", "value", "value"]),
        ("secret_uses", 400, []),
        ("snapshots", 800, ["labels", "sealed_env"]),
        ("policies", 300, ["description", "network_policy"]),
        ("secrets", 300, ["sealed_secret"]),
        ("templates", 400, ["description"]),
        ("template_names", 600, []),
        ("template_restrictions", 100, ["digests"]),
        ("builds", 600, ["sealed_order"]),
        ("uploads", 200, []),
        ("operations", 450, ["labels", "child_ids", "sealed_response", "error"]),
        ("shared_results", 200, ["sealed_fields"]),
        ("events", 200, ["cause", "labels"]),
        ("requests", 250, ["id", "id", "sealed_result"]),
        ("ledger", 200, []),
        ("sessions", 350, ["needed_labels"]),
        ("previews", 400, []),
        ("sandbox_tokens", 250, []),
    ):
        stored_bytes.count_table(sql, table, row_bytes, columns)
