"""When each template name's last move was asked for, and the room that an upload has taken."""

import sqlalchemy as sa
from alembic import op

revision = "name_order"
down_revision = "build_records"


def upgrade() -> None:
    op.add_column(
        "template_names", sa.Column("request_time", sa.Double, nullable=False, server_default="0")
    )
    op.add_column(
        "uploads", sa.Column("cached_bytes", sa.BigInteger, nullable=False, server_default="0")
    )
