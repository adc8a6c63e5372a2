"""Fake sandboxes, which exist only as rows, to simulate a long list."""

import contextlib
import sqlite3

from sandmesh_checks.harness.stack import Stack

_COPIES = "sbx_0000%"


def set_copies(stack: Stack, original_id: str, count: int) -> None:
    """Leaves `count` copies of a suspended sandbox's rows in the controller's database."""
    path = stack.home / "controller/controller.db"
    ids = [(f"sbx_{number:026}", original_id) for number in range(count)]
    with contextlib.closing(sqlite3.connect(path, timeout=60)) as sql, sql:
        for table, key in (("sandboxes", "id"), ("sandbox_labels", "sandbox_id")):
            sql.execute(f"DELETE FROM {table} WHERE {key} LIKE ?", [_COPIES])
            names = [column[1] for column in sql.execute(f"PRAGMA table_info({table})")]
            values = ", ".join("?" if name == key else f'"{name}"' for name in names)
            sql.executemany(
                f"INSERT INTO {table} SELECT {values} FROM {table} WHERE {key} = ?", ids
            )
