"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "root_secrets",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("sealed_secret", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "events",
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=False),
        sa.Column("time", sa.Double(), nullable=False),
        sa.Column("sandbox_id", sa.String(), nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("previous_state", sa.String(32), nullable=True),
        sa.Column("cause", sa.String(), nullable=False),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.PrimaryKeyConstraint("project_id", "sequence"),
    )
    op.create_index("ix_events_time", "events", ["time"])
    op.create_table(
        "operations",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("verb", sa.String(32), nullable=False),
        sa.Column("cause", sa.String(32), nullable=False),
        sa.Column("credential_id", sa.String(), nullable=False),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("sandbox_id", sa.String(), nullable=True),
        sa.Column("parent_id", sa.String(), nullable=True),
        sa.Column("child_ids", sa.JSON(), nullable=False),
        sa.Column("sequence", sa.BigInteger(), nullable=True),
        sa.Column("egress_revision", sa.BigInteger(), nullable=True),
        sa.Column("begun", sa.Boolean(), nullable=False),
        sa.Column("snapshot_id", sa.String(), nullable=True),
        sa.Column("create_time", sa.Double(), nullable=False),
        sa.Column("capacity_time", sa.Double(), nullable=False),
        sa.Column("deadline_time", sa.Double(), nullable=False),
        sa.Column("end_time", sa.Double(), nullable=True),
        sa.Column("sealed_response", sa.LargeBinary(), nullable=True),
        sa.Column("error", sa.LargeBinary(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_operations_end_time", "operations", ["end_time"])
    op.create_index("operations_by_parent", "operations", ["parent_id", "end_time"])
    op.create_index("operations_by_project", "operations", ["project_id", "id"])
    op.create_index("operations_by_sandbox", "operations", ["sandbox_id", "end_time"])
    op.create_table(
        "policies",
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("description", sa.String(), nullable=False),
        sa.Column("network_policy", sa.LargeBinary(), nullable=False),
        sa.Column("etag", sa.String(), nullable=False),
        sa.Column("create_time", sa.Double(), nullable=False),
        sa.Column("update_time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("project_id", "name"),
    )
    op.create_table(
        "projects",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("event_sequence", sa.BigInteger(), nullable=False),
        sa.Column("limits", sa.LargeBinary(), nullable=False),
        sa.Column("limits_version", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_table(
        "requests",
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("subject", sa.String(), nullable=False),
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("fingerprint", sa.LargeBinary(), nullable=False),
        sa.Column("sealed_result", sa.LargeBinary(), nullable=False),
        sa.Column("create_time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("project_id", "subject", "id"),
    )
    op.create_index("ix_requests_create_time", "requests", ["create_time"])
    op.create_table(
        "sandboxes",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("row_version", sa.BigInteger(), nullable=False),
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("alias", sa.String(), nullable=True),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("spec_version", sa.BigInteger(), nullable=False),
        sa.Column("create_time", sa.Double(), nullable=False),
        sa.Column("update_time", sa.Double(), nullable=False),
        sa.Column("template", sa.String(), nullable=False),
        sa.Column("template_digest", sa.String(), nullable=False),
        sa.Column("source_snapshot", sa.String(), nullable=False),
        sa.Column("parent_id", sa.String(), nullable=False),
        sa.Column("vcpus", sa.BigInteger(), nullable=False),
        sa.Column("memory_mib", sa.BigInteger(), nullable=False),
        sa.Column("disk_mib", sa.BigInteger(), nullable=False),
        sa.Column("isolation", sa.BigInteger(), nullable=False),
        sa.Column("sealed_env", sa.LargeBinary(), nullable=False),
        sa.Column("idle_seconds", sa.Double(), nullable=False),
        sa.Column("idle_action", sa.String(32), nullable=False),
        sa.Column("idle_retry_time", sa.Double(), nullable=False),
        sa.Column("wake_on_use", sa.Boolean(), nullable=False),
        sa.Column("expire_time", sa.Double(), nullable=True),
        sa.Column("last_active_time", sa.Double(), nullable=False),
        sa.Column("due_time", sa.Double(), nullable=True),
        sa.Column("network_policy", sa.LargeBinary(), nullable=False),
        sa.Column("policy_name", sa.String(), nullable=True),
        sa.Column("attachments", sa.LargeBinary(), nullable=False),
        sa.Column("egress_revision", sa.BigInteger(), nullable=False),
        sa.Column("enforced_revision", sa.BigInteger(), nullable=False),
        sa.Column("start_revision", sa.BigInteger(), nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("desired_state", sa.String(32), nullable=False),
        sa.Column("ready", sa.Boolean(), nullable=False),
        sa.Column("failure", sa.LargeBinary(), nullable=True),
        sa.Column("has_run", sa.Boolean(), nullable=False),
        sa.Column("parked_state", sa.String(32), nullable=True),
        sa.Column("worker_id", sa.String(), nullable=True),
        sa.Column("reserved", sa.Boolean(), nullable=False),
        sa.Column("reserve_time", sa.Double(), nullable=False),
        sa.Column("awaits_room", sa.Boolean(), nullable=False),
        sa.Column("awaits_snapshot", sa.Boolean(), nullable=False),
        sa.Column("generation", sa.BigInteger(), nullable=False),
        sa.Column("observed_generation", sa.BigInteger(), nullable=False),
        sa.Column("observed_version", sa.BigInteger(), nullable=False),
        sa.Column("last_sequence", sa.BigInteger(), nullable=False),
        sa.Column("command", sa.String(32), nullable=True),
        sa.Column("command_sequence", sa.BigInteger(), nullable=False),
        sa.Column("replica", sa.BigInteger(), nullable=True, index=True),
        sa.Column("replica_goal", sa.String(), nullable=True),
        sa.Column("snapshot_id", sa.String(), nullable=True),
        sa.Column("snapshot_bytes", sa.BigInteger(), nullable=False),
        sa.Column("new_snapshot_id", sa.String(), nullable=True),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_sandboxes_awaits_room", "sandboxes", ["awaits_room"])
    op.create_index("ix_sandboxes_command", "sandboxes", ["command"])
    op.create_index("ix_sandboxes_due_time", "sandboxes", ["due_time"])
    op.create_index("sandboxes_by_alias", "sandboxes", ["project_id", "alias"], unique=True)
    op.create_index("sandboxes_by_policy", "sandboxes", ["project_id", "policy_name"])
    op.create_index("sandboxes_by_project", "sandboxes", ["project_id", "id"])
    op.create_index("sandboxes_by_worker", "sandboxes", ["worker_id", "reserved"])
    op.create_table(
        "secret_uses",
        sa.Column("sandbox_id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("project_id", sa.String(), nullable=False),
        sa.PrimaryKeyConstraint("sandbox_id", "name"),
    )
    op.create_index("secret_uses_by_secret", "secret_uses", ["project_id", "name"])
    op.create_table(
        "secrets",
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("name", sa.String(), nullable=False),
        sa.Column("sealed_secret", sa.LargeBinary(), nullable=False),
        sa.PrimaryKeyConstraint("project_id", "name"),
    )
    op.create_table(
        "sessions",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("sandbox_id", sa.String(), nullable=False),
        sa.Column("kind", sa.BigInteger(), nullable=False),
        sa.Column("process_id", sa.String(), nullable=False),
        sa.Column("token_time", sa.Double(), nullable=False),
        sa.Column("revoked", sa.Boolean(), nullable=False),
        sa.Column("revoke_due", sa.Boolean(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_sessions_revoke_due", "sessions", ["revoke_due"])
    op.create_index("ix_sessions_sandbox_id", "sessions", ["sandbox_id"])
    op.create_index("ix_sessions_token_time", "sessions", ["token_time"])
    op.create_table(
        "snapshots",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("project_id", sa.String(), nullable=False),
        sa.Column("alias", sa.String(), nullable=True),
        sa.Column("labels", sa.JSON(), nullable=False),
        sa.Column("sandbox_id", sa.String(), nullable=False),
        sa.Column("template", sa.String(), nullable=False),
        sa.Column("template_digest", sa.String(), nullable=False),
        sa.Column("vcpus", sa.BigInteger(), nullable=False),
        sa.Column("memory_mib", sa.BigInteger(), nullable=False),
        sa.Column("disk_mib", sa.BigInteger(), nullable=False),
        sa.Column("sealed_env", sa.LargeBinary(), nullable=False),
        sa.Column("create_time", sa.Double(), nullable=False),
        sa.Column("stored_id", sa.String(), nullable=True),
        sa.Column("worker_id", sa.String(), nullable=True),
        sa.Column("size_bytes", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
    op.create_index("ix_snapshots_worker_id", "snapshots", ["worker_id"])
    op.create_index("snapshots_by_alias", "snapshots", ["project_id", "alias"], unique=True)
    op.create_index("snapshots_by_project", "snapshots", ["project_id", "id"])
    op.create_table(
        "workers",
        sa.Column("id", sa.String(), nullable=False),
        sa.Column("report", sa.LargeBinary(), nullable=False),
        sa.Column("heartbeat_time", sa.Double(), nullable=False),
        sa.Column("lease_expire_time", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id"),
    )
