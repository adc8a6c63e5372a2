"""Finds the sandboxes that a test module has left on the shared stack.

One that runs on takes CPU from later tests, and disturbs them when it is suspended for being idle.
"""

import contextlib
import sqlite3
from pathlib import Path

# No call lists every project's. A failed sandbox has no VM and never changes by itself.
_LIVE = """
SELECT id, state, template, labels FROM sandboxes WHERE state NOT IN ('DELETED', 'FAILED')
"""


def live_sandboxes(home: Path) -> dict[str, str]:
    """By id, a description of each. One is gone from here as soon as its delete is accepted."""
    path = home / "controller/controller.db"
    with contextlib.closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as sql:
        return {row[0]: " ".join(row) for row in sql.execute(_LIVE)}
