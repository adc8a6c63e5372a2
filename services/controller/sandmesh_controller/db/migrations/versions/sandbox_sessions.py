"""Sessions on a whole sandbox, and sessions that a change of labels ends."""

import sqlalchemy as sa
from alembic import op

revision = "sandbox_sessions"
down_revision = "machines"


def upgrade() -> None:
    for column in (
        sa.Column("shared_by", sa.String(), nullable=False, server_default=""),
        sa.Column("needed_labels", sa.JSON(), nullable=False, server_default="{}"),
    ):
        op.add_column("sessions", column)
