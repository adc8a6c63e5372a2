"""The token service's tables. Times are seconds since the epoch."""

from pathlib import Path
from typing import Any

import sqlalchemy as sa
from google.protobuf.timestamp_pb2 import Timestamp

from sandmesh_common.database import stored_bytes
from sandmesh_common.encrypted_columns import root_table

MIGRATIONS = Path(__file__).parent / "migrations"

Row = sa.Row[Any]
metadata = sa.MetaData()
stored_bytes.table(metadata)

projects = sa.Table(
    "projects",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("name", sa.String, nullable=False, unique=True),
    sa.Column("disabled", sa.Boolean, nullable=False),
    sa.Column("create_time", sa.Double, nullable=False),
)

users = sa.Table(
    "users",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, sa.ForeignKey("projects.id"), nullable=False),
    sa.Column("username", sa.String, nullable=False),
    sa.Column("password_hash", sa.String, nullable=False),
    sa.Column("role", sa.Integer, nullable=False),
    sa.Column("operator", sa.Boolean, nullable=False),
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("create_time", sa.Double, nullable=False),
    # Set for a user of the OIDC provider, who has no password: empty until their first login.
    sa.Column("oidc_subject", sa.String),
    sa.UniqueConstraint("project_id", "username"),
)

# A login has a row until it is revoked.
logins = sa.Table(
    "logins",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("user_id", sa.String, sa.ForeignKey("users.id"), nullable=False, index=True),
)

api_keys = sa.Table(
    "api_keys",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, sa.ForeignKey("projects.id"), nullable=False, index=True),
    sa.Column("secret_hash", sa.String, nullable=False, unique=True),
    sa.Column("display_name", sa.String, nullable=False),
    sa.Column("scopes", sa.JSON, nullable=False),
    sa.Column("sandbox_labels", sa.JSON, nullable=False),
    # Empty for the key that the first `up` made.
    sa.Column("creator_id", sa.String, nullable=False),
    sa.Column("create_time", sa.Double, nullable=False),
    sa.Column("expire_time", sa.Double, index=True),
    sa.Column("revoke_time", sa.Double),
)

signing_keys = sa.Table(
    "signing_keys",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("public_key", sa.LargeBinary, nullable=False),
    # Only the key that signs has a private half; the others have a time to be deleted.
    sa.Column("sealed_private_key", sa.LargeBinary),
    sa.Column("forget_time", sa.Double),
)

revocations = sa.Table(
    "revocations",
    metadata,
    sa.Column("sequence", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("target", sa.String, nullable=False),
    # Empty for a session or a signing key.
    sa.Column("project_id", sa.String, nullable=False, server_default=""),
    sa.Column("forget_time", sa.Double, nullable=False, index=True),
    # Gateways read on from a sequence number, so none may be used twice.
    sqlite_autoincrement=True,
)

# The answers to request ids, and login tickets.
requests = sa.Table(
    "requests",
    metadata,
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False, server_default=""),
    sa.Column("sealed_response", sa.LargeBinary, nullable=False),
    sa.Column("forget_time", sa.Double, nullable=False, index=True),
)

audit_entries = sa.Table(
    "audit_entries",
    metadata,
    sa.Column("id", sa.String, primary_key=True),
    sa.Column("project_id", sa.String, nullable=False),
    sa.Column("subject", sa.String, nullable=False),
    sa.Column("sandbox_id", sa.String, nullable=False),
    # An `AuditEntry`. The other columns are for finding it.
    sa.Column("entry", sa.LargeBinary, nullable=False),
    sa.Index("audit_entries_by_project", "project_id", "id"),
    sa.Index("audit_entries_by_sandbox", "sandbox_id", "id"),
)

# Failed logins, by a keyed hash of the account and maybe the address.
failures = sa.Table(
    "failures",
    metadata,
    sa.Column("id", sa.LargeBinary, primary_key=True),
    sa.Column("number", sa.Integer, nullable=False),
    sa.Column("time", sa.Double, nullable=False, index=True),
)

# The columns that are sealed with the key file.
SEALED = [root_table(metadata).c.sealed_secret, signing_keys.c.sealed_private_key]


def timestamp(seconds: float | None) -> Timestamp | None:
    if seconds is None:
        return None
    result = Timestamp()
    result.FromMilliseconds(round(seconds * 1000))
    return result


def count(sql: sa.Connection, table: sa.Table, *conditions: sa.ColumnElement[bool]) -> int:
    query = sa.select(sa.func.count()).select_from(table).where(*conditions)
    return sql.execute(query).scalar_one()
