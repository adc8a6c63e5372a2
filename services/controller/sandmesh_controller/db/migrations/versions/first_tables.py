"""The tables of release 0.1.0."""

import sqlalchemy as sa
from alembic import op

# What a database of that release has recorded, so that it counts this migration as applied.
revision = "ledger"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "builds",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("operation_id", sa.String, nullable=False),
        sa.Column("name", sa.String, nullable=False),
        sa.Column("builder", sa.String, nullable=False),
        sa.Column("worker_id", sa.String, nullable=False),
        sa.Column("upload_id", sa.String, nullable=False),
        sa.Column("vcpus", sa.BigInteger, nullable=False),
        sa.Column("memory_mib", sa.BigInteger, nullable=False),
        sa.Column("sealed_order", sa.LargeBinary, nullable=False),
        sa.Column("replica", sa.BigInteger),
        sa.Column("deadline_time", sa.Double, nullable=False),
        sa.Column("end_time", sa.Double, index=True),
    )
    op.create_index("builds_by_project", "builds", ["project_id", "id"])
    op.create_table(
        "events",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("sequence", sa.BigInteger, primary_key=True),
        sa.Column("time", sa.Double, nullable=False, index=True),
        sa.Column("sandbox_id", sa.String, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("previous_state", sa.String(32)),
        sa.Column("cause", sa.String, nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
    )
    op.create_table(
        "ledger",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("template_digest", sa.String, nullable=False),
        sa.Column("review_time", sa.Double, nullable=False, index=True),
        sa.Column("unused", sa.Boolean, nullable=False),
    )
    op.create_table(
        "operations",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("verb", sa.String(32), nullable=False),
        sa.Column("cause", sa.String(32), nullable=False),
        sa.Column("credential_id", sa.String, nullable=False),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("sandbox_id", sa.String),
        sa.Column("parent_id", sa.String),
        sa.Column("child_ids", sa.JSON, nullable=False),
        sa.Column("sequence", sa.BigInteger),
        sa.Column("egress_revision", sa.BigInteger),
        sa.Column("begun", sa.Boolean, nullable=False),
        sa.Column("snapshot_id", sa.String),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("capacity_time", sa.Double, nullable=False),
        sa.Column("deadline_time", sa.Double, nullable=False),
        sa.Column("end_time", sa.Double, index=True),
        sa.Column("sealed_response", sa.LargeBinary),
        sa.Column("error", sa.LargeBinary),
        sa.Column("build_id", sa.String),
    )
    op.create_index("operations_by_parent", "operations", ["parent_id", "end_time"])
    op.create_index("operations_by_project", "operations", ["project_id", "id"])
    op.create_index("operations_by_sandbox", "operations", ["sandbox_id", "end_time"])
    op.create_table(
        "policies",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("description", sa.String, nullable=False),
        sa.Column("network_policy", sa.LargeBinary, nullable=False),
        sa.Column("etag", sa.String, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("update_time", sa.Double, nullable=False),
    )
    op.create_table(
        "previews",
        sa.Column("session_id", sa.String, primary_key=True),
        sa.Column("label", sa.String, nullable=False, index=True, unique=True),
        sa.Column("public", sa.Boolean, nullable=False),
        sa.Column("subject", sa.String, nullable=False),
        sa.Column("credential_id", sa.String, nullable=False),
        sa.Column("ticket_hash", sa.LargeBinary, nullable=False),
        sa.Column("cookie_hash", sa.LargeBinary, nullable=False),
        sa.Column("expire_time", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "projects",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("event_sequence", sa.BigInteger, nullable=False),
        sa.Column("limits", sa.LargeBinary, nullable=False),
        sa.Column("limits_version", sa.BigInteger, nullable=False),
        sa.Column("sandboxes", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("vcpus", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("memory_mib", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("disk_mib", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("active_sandboxes", sa.BigInteger, nullable=False, server_default="0"),
    )
    op.create_table(
        "requests",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("subject", sa.String, primary_key=True),
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("fingerprint", sa.LargeBinary, nullable=False),
        sa.Column("sealed_result", sa.LargeBinary, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "root_secrets",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("sealed_secret", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "sandbox_labels",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("key", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("value", sa.String, nullable=False),
    )
    op.create_index("labels_by_key", "sandbox_labels", ["project_id", "key", "sandbox_id"])
    op.create_index(
        "labels_by_value", "sandbox_labels", ["project_id", "key", "value", "sandbox_id"]
    )
    op.create_table(
        "sandbox_tokens",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("api_key_id", sa.String, primary_key=True),
        sa.Column("issue_time", sa.Double, nullable=False, index=True),
    )
    op.create_table(
        "sandboxes",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("row_version", sa.BigInteger, nullable=False),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("alias", sa.String),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("spec_version", sa.BigInteger, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("update_time", sa.Double, nullable=False),
        sa.Column("template", sa.String, nullable=False),
        sa.Column("template_digest", sa.String, nullable=False),
        sa.Column("source_snapshot", sa.String, nullable=False),
        sa.Column("parent_id", sa.String, nullable=False),
        sa.Column("vcpus", sa.BigInteger, nullable=False),
        sa.Column("memory_mib", sa.BigInteger, nullable=False),
        sa.Column("disk_mib", sa.BigInteger, nullable=False),
        sa.Column("isolation", sa.BigInteger, nullable=False),
        sa.Column("sealed_env", sa.LargeBinary, nullable=False),
        sa.Column("idle_seconds", sa.Double, nullable=False),
        sa.Column("idle_action", sa.String(32), nullable=False),
        sa.Column("idle_retry_time", sa.Double, nullable=False),
        sa.Column("wake_on_use", sa.Boolean, nullable=False),
        sa.Column("expire_time", sa.Double),
        sa.Column("last_active_time", sa.Double, nullable=False),
        sa.Column("due_time", sa.Double, index=True),
        sa.Column("network_policy", sa.LargeBinary, nullable=False),
        sa.Column("policy_name", sa.String),
        sa.Column("attachments", sa.LargeBinary, nullable=False),
        sa.Column("egress_revision", sa.BigInteger, nullable=False),
        sa.Column("enforced_revision", sa.BigInteger, nullable=False),
        sa.Column("start_revision", sa.BigInteger, nullable=False),
        sa.Column("state", sa.String(32), nullable=False),
        sa.Column("desired_state", sa.String(32), nullable=False),
        sa.Column("ready", sa.Boolean, nullable=False),
        sa.Column("failure", sa.LargeBinary),
        sa.Column("has_run", sa.Boolean, nullable=False),
        sa.Column("parked_state", sa.String(32)),
        sa.Column("worker_id", sa.String),
        sa.Column("reserved", sa.Boolean, nullable=False),
        sa.Column("reserve_time", sa.Double, nullable=False),
        sa.Column("awaits_room", sa.Boolean, nullable=False, index=True),
        sa.Column("awaits_snapshot", sa.Boolean, nullable=False),
        sa.Column("generation", sa.BigInteger, nullable=False),
        sa.Column("observed_generation", sa.BigInteger, nullable=False),
        sa.Column("observed_version", sa.BigInteger, nullable=False),
        sa.Column("last_sequence", sa.BigInteger, nullable=False),
        sa.Column("command", sa.String(32), index=True),
        sa.Column("command_sequence", sa.BigInteger, nullable=False),
        sa.Column("replica", sa.BigInteger, index=True),
        sa.Column("replica_goal", sa.String),
        sa.Column("snapshot_id", sa.String, index=True),
        sa.Column("snapshot_bytes", sa.BigInteger, nullable=False),
        sa.Column("new_snapshot_id", sa.String, index=True),
        sa.Column("snapshot_store_id", sa.String, nullable=False, server_default=""),
        sa.Column("snapshot_compatibility", sa.String, nullable=False, server_default=""),
        sa.Column("run_seconds", sa.Double),
        sa.Column("run_end_time", sa.Double),
        sa.Column("run_ends_in_delete", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("pinned_worker_id", sa.String),
        sa.Column("template_store_id", sa.String, nullable=False, server_default=""),
        sa.Column("arrival_generation", sa.BigInteger, nullable=False, server_default="1"),
        sa.Column("needs_probe", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("counted", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("counted_active", sa.Boolean, nullable=False, server_default=sa.false()),
    )
    op.create_index("sandboxes_by_alias", "sandboxes", ["project_id", "alias"], unique=True)
    op.create_index("sandboxes_by_policy", "sandboxes", ["project_id", "policy_name"])
    op.create_index("sandboxes_by_project", "sandboxes", ["project_id", "id"])
    op.create_index("sandboxes_by_worker", "sandboxes", ["worker_id", "reserved"])
    op.create_index("sandboxes_by_state", "sandboxes", ["project_id", "state", "id"])
    op.create_table(
        "secret_uses",
        sa.Column("sandbox_id", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
    )
    op.create_index("secret_uses_by_secret", "secret_uses", ["project_id", "name"])
    op.create_table(
        "secrets",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("sealed_secret", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "sessions",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False, index=True),
        sa.Column("kind", sa.BigInteger, nullable=False),
        sa.Column("process_id", sa.String, nullable=False),
        sa.Column("token_time", sa.Double, nullable=False, index=True),
        sa.Column("revoked", sa.Boolean, nullable=False),
        sa.Column("revoke_due", sa.Boolean, nullable=False, index=True),
        sa.Column("port", sa.BigInteger, nullable=False, server_default="0"),
    )
    op.create_table(
        "snapshots",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False),
        sa.Column("alias", sa.String),
        sa.Column("labels", sa.JSON, nullable=False),
        sa.Column("sandbox_id", sa.String, nullable=False),
        sa.Column("template", sa.String, nullable=False),
        sa.Column("template_digest", sa.String, nullable=False),
        sa.Column("vcpus", sa.BigInteger, nullable=False),
        sa.Column("memory_mib", sa.BigInteger, nullable=False),
        sa.Column("disk_mib", sa.BigInteger, nullable=False),
        sa.Column("sealed_env", sa.LargeBinary, nullable=False),
        sa.Column("create_time", sa.Double, nullable=False),
        sa.Column("stored_id", sa.String, index=True),
        sa.Column("worker_id", sa.String, index=True),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("store_id", sa.String, nullable=False, server_default=""),
        sa.Column("compatibility", sa.String, nullable=False, server_default=""),
    )
    op.create_index("snapshots_by_alias", "snapshots", ["project_id", "alias"], unique=True)
    op.create_index("snapshots_by_project", "snapshots", ["project_id", "id"])
    op.create_table(
        "template_names",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("name", sa.String, primary_key=True),
        sa.Column("digest", sa.String, nullable=False),
    )
    op.create_table(
        "template_restrictions",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("enforced", sa.Boolean, nullable=False),
        sa.Column("digests", sa.JSON, nullable=False),
        sa.Column("version", sa.BigInteger, nullable=False),
    )
    op.create_table(
        "templates",
        sa.Column("project_id", sa.String, primary_key=True),
        sa.Column("digest", sa.String, primary_key=True),
        sa.Column("description", sa.LargeBinary, nullable=False),
        sa.Column("worker_id", sa.String, nullable=False, index=True),
        sa.Column("name_time", sa.Double, nullable=False),
        sa.Column("store_id", sa.String, nullable=False, server_default=""),
    )
    op.create_table(
        "upload_pieces",
        sa.Column("upload_id", sa.String, primary_key=True),
        sa.Column("end_offset", sa.BigInteger, primary_key=True),
        sa.Column("sealed_data", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "uploads",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("project_id", sa.String, nullable=False, index=True),
        sa.Column("size_bytes", sa.BigInteger, nullable=False),
        sa.Column("write_time", sa.Double, nullable=False),
        sa.Column("taken", sa.Boolean, nullable=False),
    )
    op.create_table(
        "workers",
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("report", sa.LargeBinary, nullable=False),
        sa.Column("heartbeat_time", sa.Double, nullable=False),
        sa.Column("lease_expire_time", sa.Double, nullable=False),
        sa.Column("sandboxes", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("vcpus", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("memory_mib", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("disk_mib", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("owed_disk_mib", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("starting", sa.BigInteger, nullable=False, server_default="0"),
        sa.Column("cached", sa.String, nullable=False, server_default=""),
        sa.Column("reachable", sa.Boolean, nullable=False, server_default=sa.true()),
        sa.Column("cordoned", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("removed", sa.Boolean, nullable=False, server_default=sa.false()),
        sa.Column("drain_id", sa.String),
    )
