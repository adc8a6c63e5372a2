"""Keeps unsent audit entries in a file, so that they outlive a gateway that is killed.

The file is an SQLite database that is never flushed. A write costs tens of microseconds, so it is
made on the event loop, and survives the end of the process but not a power cut.
"""

import contextlib
import os
import sqlite3
from collections.abc import Sequence
from pathlib import Path

import structlog

from sandmesh_gateway import limits

log = structlog.get_logger()

# Small, since each write copies a page to the journal.
_PAGE_BYTES = 2048
_SET_UP = f"""
    PRAGMA locking_mode = EXCLUSIVE;
    PRAGMA page_size = {_PAGE_BYTES};
    PRAGMA synchronous = OFF;
    PRAGMA secure_delete = OFF;
    -- Unlike a write-ahead log, this journal keeps its blocks from one start to the next.
    PRAGMA journal_mode = PERSIST;
    PRAGMA max_page_count = {limits.MAX_AUDIT_SPOOL_BYTES // _PAGE_BYTES};
    BEGIN EXCLUSIVE;
    CREATE TABLE IF NOT EXISTS entries (key INTEGER PRIMARY KEY, entry BLOB NOT NULL);
    COMMIT;
"""


class Spool:
    """A bounded map of serialized entries. No method raises: a fault of the disk is logged."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._journal = path.with_name(f"{path.name}-journal")
        self._sql: sqlite3.Connection | None = None
        self._failing = False

    def open(self) -> list[tuple[int, bytes]]:
        """Opens the file, and returns what an earlier gateway left there, in the order of keys."""
        found: list[tuple[int, bytes]] = []
        try:
            try:
                self._open(found)
            except sqlite3.DatabaseError as error:
                if isinstance(error, sqlite3.OperationalError):
                    raise
                log.error("the audit spool is damaged; making a new one", readable=len(found))
                self.close()
                self._path.unlink()
                self._journal.unlink(missing_ok=True)
                self._open([])
                for key, entry in found:
                    self.put(key, entry)
        except (OSError, sqlite3.Error) as error:
            self.close()
            self._report(error)
        return found

    def close(self) -> None:
        if self._sql is not None:
            self._sql.close()
            self._sql = None

    def put(self, key: int, entry: bytes) -> bool:
        """Adds or replaces an entry, and returns whether it could."""
        if self._sql is None:
            return False
        try:
            self._sql.execute("INSERT OR REPLACE INTO entries VALUES (?, ?)", (key, entry))
        except sqlite3.Error as error:
            self._report(error)
            return False
        self._failing = False
        return True

    def remove(self, keys: Sequence[int]) -> None:
        """Removes entries. One that stays is sent again at the next start, which is harmless."""
        if self._sql is not None:
            marks = ",".join("?" * len(keys))
            with contextlib.suppress(sqlite3.Error):
                self._sql.execute(f"DELETE FROM entries WHERE key IN ({marks})", keys)

    def _open(self, found: list[tuple[int, bytes]]) -> None:
        self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._path.touch(0o600)
        self._sql = sql = sqlite3.connect(self._path, timeout=0, isolation_level=None)
        sql.executescript(_SET_UP)
        # One by one, so that the rows before any damage are kept.
        for row in sql.execute("SELECT key, entry FROM entries ORDER BY key"):
            found.append(row)
        if sql.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise sqlite3.DatabaseError
        with contextlib.suppress(OSError, sqlite3.OperationalError):
            self._reserve_space(sql)

    def _reserve_space(self, sql: sqlite3.Connection) -> None:
        """Allocates blocks now, so that entries can be written once the disk is full."""
        if self._path.stat().st_size < limits.AUDIT_SPOOL_RESERVE_BYTES:
            # SQLite keeps the pages of a deleted row.
            sql.execute(
                "INSERT OR REPLACE INTO entries VALUES (0, zeroblob(?))",
                (limits.AUDIT_SPOOL_RESERVE_BYTES,),
            )
            self.remove([0])
        with self._journal.open("ab") as journal:
            os.posix_fallocate(journal.fileno(), 0, limits.AUDIT_SPOOL_RESERVE_BYTES // 4)

    def _report(self, error: Exception) -> None:
        if not self._failing:
            log.error("audit entries cannot be spooled", path=str(self._path), why=str(error))
        self._failing = True
