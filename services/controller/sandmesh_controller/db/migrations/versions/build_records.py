"""Records of builds, the build of each template name, and uploads with keys."""

import sqlalchemy as sa
from alembic import op

from sandmesh_common.database import stored_bytes

revision = "build_records"
down_revision = "public_ports"


def upgrade() -> None:
    for table, name in (("template_names", "build_id"), ("uploads", "key")):
        op.add_column(table, sa.Column(name, sa.String, nullable=False, server_default=""))
    op.add_column("builds", sa.Column("part_ids", sa.JSON, nullable=False, server_default="[]"))
    op.create_table(
        "build_records",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("stem", sa.String, nullable=False),
        sa.Column("description", sa.LargeBinary, nullable=False),
        sa.Column("update_time", sa.Double, nullable=False),
    )
    op.create_index("build_records_by_stem", "build_records", ["project_id", "stem", "id"])
    op.create_index("ix_build_records_update_time", "build_records", ["update_time"])
    stored_bytes.count_table(op.get_bind(), "build_records", 400, ["description"])
