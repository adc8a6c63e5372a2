"""Cold and offline sandboxes, rate limits, each VM's own VMM, and retired VMMs."""

import sqlalchemy as sa
from alembic import op

revision = "machines"
down_revision = "ledger"


def upgrade() -> None:
    for table, flag in (("sandboxes", "cold"), ("sandboxes", "offline"), ("snapshots", "offline")):
        op.add_column(
            table, sa.Column(flag, sa.Boolean(), nullable=False, server_default=sa.false())
        )
    for limits in ("rate_limits", "vm_rate_limits"):
        op.add_column("sandboxes", sa.Column(limits, sa.LargeBinary(), nullable=True))
    op.add_column(
        "sandboxes", sa.Column("vm_compatibility", sa.String(), nullable=False, server_default="")
    )
    op.create_table("retired_vmms", sa.Column("name", sa.String(), primary_key=True))
