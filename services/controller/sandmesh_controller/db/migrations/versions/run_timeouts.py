"""A limit on each run of a sandbox, and sandbox tokens."""

import sqlalchemy as sa
from alembic import op

revision = "run_timeouts"
down_revision = "stores"


def upgrade() -> None:
    op.add_column("sandboxes", sa.Column("run_seconds", sa.Double()))
    op.add_column("sandboxes", sa.Column("run_end_time", sa.Double()))
    op.add_column(
        "sandboxes",
        sa.Column("run_ends_in_delete", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    op.create_table(
        "sandbox_tokens",
        sa.Column("sandbox_id", sa.String(), nullable=False),
        sa.Column("api_key_id", sa.String(), nullable=False),
        sa.Column("issue_time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("sandbox_id", "api_key_id"),
    )
    op.create_index("ix_sandbox_tokens_issue_time", "sandbox_tokens", ["issue_time"])
