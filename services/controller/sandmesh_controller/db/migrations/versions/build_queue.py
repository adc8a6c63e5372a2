"""Indexes for the queue of builds, and for projects with thousands of templates."""

from alembic import op

revision = "build_queue"
down_revision = "resizing"


def upgrade() -> None:
    op.create_index("builds_by_state", "builds", ["end_time", "worker_id", "project_id", "id"])
    op.create_index("builds_by_name", "builds", ["project_id", "name", "end_time"])
    op.create_index("template_names_by_digest", "template_names", ["project_id", "digest", "name"])
