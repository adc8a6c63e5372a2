"""A sandbox's annotations and its own secrets."""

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
    added = ["annotations", "sealed_secrets"]
    stored_bytes.count_table(op.get_bind(), "sandboxes", 0, added, suffix="_annotations")
