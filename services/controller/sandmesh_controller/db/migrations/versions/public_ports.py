"""Whether a sandbox token's key has opened the sandbox's ports to anyone."""

import sqlalchemy as sa
from alembic import op

revision = "public_ports"
down_revision = "annotations"


def upgrade() -> None:
    op.add_column(
        "sandbox_tokens",
        sa.Column("public_ports", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
