"""A session can be for a port."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column(
        "sessions", sa.Column("port", sa.BigInteger(), nullable=False, server_default="0")
    )
