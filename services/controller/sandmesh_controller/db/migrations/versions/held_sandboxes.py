"""Sandboxes that their worker has paused for lack of disk."""

import sqlalchemy as sa
from alembic import op

revision = "held_sandboxes"
down_revision = "stored_bytes"


def upgrade() -> None:
    op.add_column(
        "sandboxes", sa.Column("held", sa.Boolean(), nullable=False, server_default=sa.false())
    )
