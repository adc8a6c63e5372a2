"""Projects' own templates, with their builds and uploads."""

import sqlalchemy as sa
from alembic import op

revision = "templates"
down_revision = "previews"


def upgrade() -> None:
    op.add_column("operations", sa.Column("build_id", sa.String(), nullable=True))
    op.create_table(
        "templates",
        sa.Column("project_id", sa.String(), primary_key=True),
        sa.Column("digest", sa.String(), primary_key=True),
        sa.Column("description", sa.LargeBinary(), nullable=False),
        sa.Column("worker_id", sa.String(), nullable=False, index=True),
        sa.Column("name_time", sa.Double(), nullable=False),
    )
    op.create_table(
        "template_names",
        sa.Column("project_id", sa.String(), primary_key=True),
        sa.Column("name", sa.String(), primary_key=True),
        sa.Column("digest", sa.String(), nullable=False),
    )
    op.create_table(
        "template_restrictions",
        sa.Column("project_id", sa.String(), primary_key=True),
        sa.Column("enforced", sa.Boolean(), nullable=False),
        sa.Column("digests", sa.JSON(), nullable=False),
        sa.Column("version", sa.BigInteger(), nullable=False),
    )
    op.create_table(
        "builds",
        sa.Column("id", sa.String(), primary_key=True),
        *(
            sa.Column(name, sa.String(), nullable=False)
            for name in ("project_id", "operation_id", "name", "builder", "worker_id", "upload_id")
        ),
        sa.Column("vcpus", sa.BigInteger(), nullable=False),
        sa.Column("memory_mib", sa.BigInteger(), nullable=False),
        sa.Column("sealed_order", sa.LargeBinary(), nullable=False),
        sa.Column("replica", sa.BigInteger(), nullable=True),
        sa.Column("deadline_time", sa.Double(), nullable=False),
        sa.Column("end_time", sa.Double(), nullable=True, index=True),
    )
    op.create_index("builds_by_project", "builds", ["project_id", "id"])
    op.create_table(
        "uploads",
        sa.Column("id", sa.String(), primary_key=True),
        sa.Column("project_id", sa.String(), nullable=False, index=True),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.Column("write_time", sa.Double(), nullable=False),
        sa.Column("taken", sa.Boolean(), nullable=False),
    )
    op.create_table(
        "upload_pieces",
        sa.Column("upload_id", sa.String(), primary_key=True),
        sa.Column("end_offset", sa.BigInteger(), primary_key=True),
        sa.Column("sealed_data", sa.LargeBinary(), nullable=False),
    )
