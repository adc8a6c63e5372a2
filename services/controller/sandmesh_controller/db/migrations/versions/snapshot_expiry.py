"""When a named snapshot expires."""

import sqlalchemy as sa
from alembic import op

revision = "snapshot_expiry"
down_revision = "build_queue"


def upgrade() -> None:
    op.add_column("snapshots", sa.Column("expire_time", sa.Double(), nullable=True))
    op.create_index("ix_snapshots_expire_time", "snapshots", ["expire_time"])
