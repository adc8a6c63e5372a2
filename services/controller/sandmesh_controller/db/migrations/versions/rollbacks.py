"""Rollbacks to a snapshot."""

import sqlalchemy as sa
from alembic import op

revision = "rollbacks"
down_revision = "snapshot_expiry"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("rollback_snapshot_id", sa.String(), nullable=True))
    op.add_column("sandboxes", sa.Column("rollback_changes", sa.JSON(), nullable=True))
    op.create_index("ix_sandboxes_rollback_snapshot_id", "sandboxes", ["rollback_snapshot_id"])
    op.add_column("operations", sa.Column("rollback_to", sa.String(), nullable=True))
