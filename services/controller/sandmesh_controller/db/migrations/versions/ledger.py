"""What the database has had, and so may have removed."""

import sqlalchemy as sa
from alembic import op

revision = "ledger"
down_revision = "fleet"


def upgrade() -> None:
    op.create_table(
        "ledger",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("template_digest", sa.String(), nullable=False),
        sa.Column("review_time", sa.Double(), nullable=False, index=True),
        sa.Column("unused", sa.Boolean(), nullable=False),
    )
