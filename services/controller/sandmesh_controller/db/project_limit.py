"""Refuses to store more for a project that has reached its limit in the database.

Only what a caller asks for is refused. Work that was accepted ends, and a delete always works.
Sandbox reports are cut down or removed to make room, before anything is refused.
"""

from sandmesh_common.database import stored_bytes
from sandmesh_controller.db import report_retention
from sandmesh_controller.db.transaction import Transaction


def excess(tx: Transaction, project_id: str, more_bytes: int = 0) -> int:
    """How many bytes must go for the project to have room. Zero or less if it has."""
    stored = stored_bytes.of_project(tx.sql.connection(), project_id)
    return stored + more_bytes + 1 - tx.settings.project_database_bytes


def has_room(tx: Transaction, project_id: str, more_bytes: int = 0) -> bool:
    return excess(tx, project_id, more_bytes) <= 0


def admit(tx: Transaction, project_id: str, more_bytes: int = 0) -> None:
    """Raises at the limit. Give `more_bytes` for a write that copies a value into many rows."""
    if not report_retention.evict(tx, project_id, excess(tx, project_id, more_bytes)):
        raise stored_bytes.limit_reached(
            tx.settings.project_database_bytes,
            "delete sandboxes, snapshots or policies, wait for the operations and events of the "
            "last 24 hours to expire",
        )
