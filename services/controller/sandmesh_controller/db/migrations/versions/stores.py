"""Which store has each snapshot and template, and what can restore a snapshot."""

import sqlalchemy as sa
from alembic import op

revision = "stores"
down_revision = "templates"


def upgrade() -> None:
    for table, column in (
        ("sandboxes", "snapshot_store_id"),
        ("sandboxes", "snapshot_compatibility"),
        ("snapshots", "store_id"),
        ("snapshots", "compatibility"),
        ("templates", "store_id"),
    ):
        op.add_column(table, sa.Column(column, sa.String(), nullable=False, server_default=""))
    for table, column in (
        ("sandboxes", "snapshot_id"),
        ("sandboxes", "new_snapshot_id"),
        ("snapshots", "stored_id"),
    ):
        op.create_index(f"ix_{table}_{column}", table, [column])
