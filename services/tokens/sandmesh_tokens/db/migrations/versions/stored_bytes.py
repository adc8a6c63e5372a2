"""Counts each project's bytes."""

import sqlalchemy as sa
from alembic import op

from sandmesh_common.database import stored_bytes

revision = "stored_bytes"
down_revision = "audit_and_oidc"


def upgrade() -> None:
    # Their older rows belong to no project's count.
    for table in ("requests", "revocations"):
        op.add_column(table, sa.Column("project_id", sa.String, nullable=False, server_default=""))
    sql = op.get_bind()
    stored_bytes.table(sa.MetaData()).create(sql)
    stored_bytes.count_table(sql, "api_keys", 500, ["display_name", "scopes", "sandbox_labels"])
    stored_bytes.count_table(sql, "requests", 150, ["sealed_response"])
    stored_bytes.count_table(sql, "revocations", 120)
    stored_bytes.count_table(sql, "audit_entries", 300, ["entry"], stored_bytes.AUDIT)
