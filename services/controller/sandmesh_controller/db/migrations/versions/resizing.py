"""Restarts that change a sandbox's size."""

import sqlalchemy as sa
from alembic import op

revision = "resizing"
down_revision = "held_sandboxes"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("old_size", sa.JSON(), nullable=True))
    op.add_column("sandboxes", sa.Column("new_size", sa.JSON(), nullable=True))
    op.add_column("operations", sa.Column("size", sa.JSON(), nullable=True))
