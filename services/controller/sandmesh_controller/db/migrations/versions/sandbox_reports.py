"""Sandboxes' reports."""

import sqlalchemy as sa
from alembic import op

from sandmesh_common.database import stored_bytes

revision = "sandbox_reports"
down_revision = "rollbacks"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("reported_snapshot_id", sa.String))
    op.add_column(
        "sandboxes",
        sa.Column("report_has_gap", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    seconds = ("cpu_seconds", "running_seconds", "memory_byte_seconds", "create_time")
    counts = ("commands", "peak_memory_bytes", "first_generation", "network_entries")
    op.create_table(
        "sandbox_reports",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        *(sa.Column(name, sa.Double, nullable=False) for name in seconds),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counts),
        sa.Column("earlier_usage", sa.LargeBinary, nullable=False),
        sa.Column("delete_time", sa.Double),
        sa.Column("alias", sa.String),
        sa.Column("awaited_worker_id", sa.String),
        sa.Column("template", sa.String, nullable=False),
        sa.Column("gaps", sa.JSON, nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
    )
    for name, columns in (
        ("reports_by_project", ["project_id", "sandbox_id"]),
        ("reports_by_age", ["project_id", "delete_time"]),
        ("reports_by_alias", ["project_id", "alias"]),
        ("ix_sandbox_reports_delete_time", ["delete_time"]),
    ):
        op.create_index(name, "sandbox_reports", columns)
    op.create_table(
        "report_contents",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sealed_content", sa.LargeBinary, nullable=False),
    )
    op.create_index("report_contents_by_project", "report_contents", ["project_id", "sandbox_id"])
    stored_bytes.count_table(op.get_bind(), "sandbox_reports", 600, ["labels"])
    stored_bytes.count_table(op.get_bind(), "report_contents", 150, ["sealed_content"])
