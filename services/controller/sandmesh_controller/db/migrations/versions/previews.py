"""Previews."""

import sqlalchemy as sa
from alembic import op

revision = "previews"
down_revision = "0002"


def upgrade() -> None:
    op.create_table(
        "previews",
        sa.Column("session_id", sa.String(), nullable=False),
        sa.Column("label", sa.String(), nullable=False),
        sa.Column("public", sa.Boolean(), nullable=False),
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("credential_id", sa.String(), nullable=False),
        sa.Column("ticket_hash", sa.LargeBinary(), nullable=False),
        sa.Column("cookie_hash", sa.LargeBinary(), nullable=False),
        sa.Column("expire_time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("session_id"),
    )
    op.create_index("ix_previews_label", "previews", ["label"], unique=True)
    op.create_index("ix_previews_expire_time", "previews", ["expire_time"])
