"""Annotations, inline secrets, and saving a disk without its memory."""

import sqlalchemy as sa
from alembic import op

from sandmesh_common.database import stored_bytes

revision = "annotations"
down_revision = "sandbox_reports"


def upgrade() -> None:
    op.add_column(
        "sandboxes", sa.Column("annotations", sa.JSON, nullable=False, server_default="{}")
    )
    op.add_column("sandboxes", sa.Column("sealed_secrets", sa.LargeBinary))
    op.add_column("sandboxes", sa.Column("use_run_seconds", sa.Double))
    for table, name in (("sandboxes", "run_ends_disk_only"), ("operations", "disk_only")):
        op.add_column(table, sa.Column(name, sa.Boolean, nullable=False, server_default=sa.false()))
    added = ["annotations", "sealed_secrets"]
    stored_bytes.count_table(op.get_bind(), "sandboxes", 0, added, suffix="_annotations")
