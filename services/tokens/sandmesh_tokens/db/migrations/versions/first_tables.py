"""The tables of release 0.1.0."""

import sqlalchemy as sa
from alembic import op

# What a database of that release has recorded, so that it counts this migration as applied.
revision = "audit_and_oidc"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "root_secrets",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("sealed_secret", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "failures",
        sa.Column("id", sa.LargeBinary, primary_key=True),
        sa.Column("number", sa.Integer, nullable=False),
        sa.Column("time", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "projects",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("name", sa.String, nullable=False, unique=True),
        sa.Column("disabled", sa.Boolean, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
    )
    op.create_table(
        "users",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, sa.ForeignKey("projects.id"), nullable=False),
        sa.Column("username", sa.String, nullable=False),
        sa.Column("password_hash", sa.String, nullable=False),
        sa.Column("role", sa.Integer, nullable=False),
        sa.Column("operator", sa.Boolean, nullable=False),
        sa.Column("version", sa.Integer, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("oidc_subject", sa.String),
        sa.UniqueConstraint("project_id", "username"),
    )
    op.create_table(
        "logins",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("user_id", sa.String, sa.ForeignKey("users.id"), nullable=False, index=True),
    )
    op.create_table(
        "api_keys",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column(
            "project_id", sa.String, sa.ForeignKey("projects.id"), nullable=False, index=True
        ),
        sa.Column("secret_hash", sa.String, nullable=False, unique=True),
        sa.Column("display_name", sa.String, nullable=False),
        sa.Column("scopes", sa.JSON, nullable=False),
        sa.Column("sandbox_labels", sa.JSON, nullable=False),
        sa.Column("creator_id", sa.String, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("expire_time", sa.Double, index=True),
        sa.Column("revoke_time", sa.Double),
    )
    op.create_table(
        "signing_keys",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("public_key", sa.LargeBinary, nullable=False),
        sa.Column("sealed_private_key", sa.LargeBinary),
        sa.Column("forget_time", sa.Double),
    )
    op.create_table(
        "revocations",
        sa.Column("sequence", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("target", sa.String, nullable=False),
        sa.Column("forget_time", sa.Double, nullable=False, index=True),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "requests",
        sa.Column("id", sa.LargeBinary, primary_key=True),
        sa.Column("sealed_response", sa.LargeBinary, nullable=False),
        sa.Column("forget_time", sa.Double, nullable=False, index=True),
    )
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
