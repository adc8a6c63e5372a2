"""The audit log, and users who log in through an OIDC provider."""

import sqlalchemy as sa
from alembic import op

revision = "audit_and_oidc"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "audit_entries",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("subject", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False),
        sa.Column("entry", sa.LargeBinary, nullable=False),
    )
    op.create_index("audit_entries_by_project", "audit_entries", ["project_id", "id"])
    op.create_index("audit_entries_by_sandbox", "audit_entries", ["sandbox_id", "id"])
    op.add_column("users", sa.Column("oidc_subject", sa.String))
