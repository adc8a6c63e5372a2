"""The SQLite backend, for one machine. It reserves space, so deletes work on a full disk."""

import asyncio
import contextlib
import ctypes
import os
import shutil
import sqlite3
import time
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa

from sandmesh_common.database.base import Database
from sandmesh_common.database.migrations import upgrade
from sandmesh_common.errors import Reason, ServiceError, StartupError

T = TypeVar("T")

# Only another process, such as a backup, can hold the lock; our own writes are queued.
BUSY_SECONDS = 30.0
# Space that is held in a file, and given back a step at a time when a commit finds the disk full.
RESERVE_BYTES = 8 << 20
RESERVE_STEP_BYTES = 256 << 10
RESERVE_REFILL_SECONDS = 30.0
# Space that is preallocated for the write-ahead log. The last third is for `allow_on_full_disk`.
WAL_RESERVE_BYTES = 12 << 20
_FALLOC_FL_KEEP_SIZE = 1
_WAL_HEADER_BYTES = 32
_PRAGMAS = ("journal_mode = WAL", "synchronous = FULL", "foreign_keys = ON")
_DISK_FULL = {sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_SHMSIZE}


class Sqlite(Database):
    """One writer and one reader, each with its own thread and connection.

    With `exclusive`, one connection does both and locks out other processes. It needs no file for
    the log's index, for which a full disk has no room.
    """

    def __init__(self, path: Path, *, exclusive: bool = False) -> None:
        super().__init__()
        self._engine = sa.create_engine(
            sa.URL.create("sqlite", database=str(path)),
            # We begin transactions ourselves; the driver would begin them late, and deferred.
            connect_args={"isolation_level": None, "timeout": BUSY_SECONDS},
            # Parameters may be secrets, and errors are logged.
            hide_parameters=True,
        )
        self._reserve = _Reserve(path.with_name(path.name + ".reserve"))
        self.wal_reserve = _WalReserve(path.with_name(path.name + "-wal"))
        self._writer = self._reader = _ConnectionThread(self._engine, "database-writer", exclusive)
        if not exclusive:
            self._reader = _ConnectionThread(self._engine, "database-reader", exclusive)

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        return await self._reader.submit(lambda: self._reader.transact(work, "BEGIN"))

    async def write(
        self,
        work: Callable[[sa.Connection], T],
        *,
        durable: bool = True,
        allow_on_full_disk: bool = False,
        lock_key: str = "",
    ) -> T:
        return await self._writer.submit(lambda: self._write(work, durable, allow_on_full_disk))

    def _write(
        self, work: Callable[[sa.Connection], T], durable: bool, allow_on_full_disk: bool
    ) -> T:
        self._writer.set_durable(durable)
        self._reserve.refill()
        if not allow_on_full_disk and self.wal_reserve.is_nearly_full():
            raise _disk_full()
        floor = 0 if allow_on_full_disk else RESERVE_BYTES // 2
        first_attempt = True
        while True:
            try:
                return self._writer.transact(work, "BEGIN IMMEDIATE")
            except sa.exc.OperationalError as error:
                if getattr(error.orig, "sqlite_errorcode", None) not in _DISK_FULL:
                    raise
            if not first_attempt and not self._reserve.release(floor=floor):
                raise _disk_full()
            first_attempt = False
            self._writer.checkpoint()

    async def close(self) -> None:
        await asyncio.gather(*(thread.close() for thread in {self._reader, self._writer}))
        with self.wal_reserve.keeping():
            self._engine.dispose()


def _disk_full() -> ServiceError:
    return ServiceError(Reason.DISK_FULL, "the host's disk is full; delete sandboxes or snapshots")


class _ConnectionThread:
    """A thread and the connection that only it uses."""

    def __init__(self, engine: sa.Engine, name: str, exclusive: bool) -> None:
        self._engine = engine
        self._locking = f"locking_mode = {'EXCLUSIVE' if exclusive else 'NORMAL'}"
        self._thread = ThreadPoolExecutor(1, name)
        self._connection: sa.Connection | None = None
        self._durable = True

    async def submit(self, job: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, job)

    def set_durable(self, durable: bool) -> None:
        if durable != self._durable:
            _execute(self._connect(), f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable

    def checkpoint(self) -> None:
        """Checkpoints the log, so that the next commit writes over it instead of growing it."""
        with contextlib.suppress(sa.exc.OperationalError):
            _execute(self._connect(), "PRAGMA wal_checkpoint(PASSIVE)")

    def transact(self, work: Callable[[sa.Connection], T], begin: str) -> T:
        connection = self._connect()
        with connection.begin():
            _execute(connection, begin)
            return work(connection)

    def _connect(self) -> sa.Connection:
        if self._connection is None:
            connection = self._engine.connect()
            try:
                for pragma in (self._locking, *_PRAGMAS):
                    _execute(connection, f"PRAGMA {pragma}")
            except sa.exc.OperationalError:
                connection.close()
                raise
            self._connection = connection
        return self._connection

    def _disconnect(self) -> None:
        if self._connection is not None:
            self._connection.close()

    async def close(self) -> None:
        await self.submit(self._disconnect)
        self._thread.shutdown()


def _execute(connection: sa.Connection, statement: str) -> None:
    """Runs a statement on the driver's connection, outside SQLAlchemy's idea of a transaction."""
    driver = connection.connection.driver_connection
    assert driver is not None
    try:
        driver.execute(statement).close()
    except sqlite3.Error as error:
        raise sa.exc.OperationalError(statement, None, error) from None


class _Reserve:
    """A file that holds disk space, to be released when the disk is full."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._size = 0
        self._refill_time = 0.0

    def refill(self) -> None:
        if self._size == RESERVE_BYTES or time.monotonic() < self._refill_time:
            return
        self._refill_time = time.monotonic() + RESERVE_REFILL_SECONDS
        with contextlib.suppress(OSError):
            self._path.touch(0o600)
            if shutil.disk_usage(self._path).free > 2 * RESERVE_BYTES:
                with self._path.open("r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, RESERVE_BYTES)
            self._size = self._path.stat().st_size

    def release(self, *, floor: int) -> bool:
        """Gives one step back to the filesystem, unless only `floor` is left."""
        if self._size <= floor:
            return False
        self._size = max(floor, self._size - RESERVE_STEP_BYTES)
        os.truncate(self._path, self._size)
        return True


class _WalReserve:
    """Preallocates blocks past the end of the write-ahead log, for a service that is not root.

    ext4 keeps some blocks for root. Once root has used those, what `_Reserve` gives back goes to
    make them up, and no other user gets any of it.
    """

    def __init__(self, log: Path) -> None:
        self._log = log

    def allocate(self) -> None:
        """Preallocates the blocks. The log must exist, as it does while a connection is open."""
        if os.geteuid() and shutil.disk_usage(self._log).free > 2 * WAL_RESERVE_BYTES:
            span = ctypes.c_int64(0), ctypes.c_int64(WAL_RESERVE_BYTES)
            with self._log.open("r+b") as log:
                ctypes.CDLL(None).fallocate(log.fileno(), _FALLOC_FL_KEEP_SIZE, *span)

    @contextlib.contextmanager
    def keeping(self) -> Iterator[None]:
        """Puts the log back, empty, if SQLite deletes it in the block, as the last close does.

        So the next start has its blocks too.
        """
        kept = self._log.with_suffix(".kept-wal")
        with contextlib.suppress(OSError):
            kept.unlink(missing_ok=True)
            if self._is_allocated():
                kept.hardlink_to(self._log)
        yield
        with contextlib.suppress(OSError), kept.open("r+b", buffering=0) as file:
            if os.fstat(file.fileno()).st_nlink == 1:
                # Without a header it has no frames, so it cannot damage a restored database.
                file.write(bytes(_WAL_HEADER_BYTES))
                os.fsync(file.fileno())
                self._log.hardlink_to(kept)
        kept.unlink(missing_ok=True)

    def _is_allocated(self) -> bool:
        try:
            return bool(os.geteuid()) and self._log.stat().st_blocks * 512 >= WAL_RESERVE_BYTES
        except FileNotFoundError:
            return False

    def is_nearly_full(self) -> bool:
        return (
            self._is_allocated()
            and self._log.stat().st_size > WAL_RESERVE_BYTES * 2 // 3
            and shutil.disk_usage(self._log).free < RESERVE_STEP_BYTES
        )


@contextlib.asynccontextmanager
async def open_sqlite(path: Path, migrations: Path) -> AsyncIterator[Database]:
    # SQLite gives its side files the mode of this one.
    path.touch(0o600)
    path.chmod(0o600)
    database = Sqlite(path)

    async def migrate() -> None:
        await database.write(
            lambda sql: upgrade(sql, str(path), migrations), allow_on_full_disk=True
        )

    try:
        try:
            try:
                await migrate()
            except ServiceError:
                await database.close()
                database = Sqlite(path, exclusive=True)
                await migrate()
        except ServiceError:
            raise StartupError(f"the disk that holds {path} is full; free some space") from None
        except sa.exc.DatabaseError as error:
            raise StartupError(
                f"cannot open the database {path}: {error.orig}; repair it or restore a backup"
            ) from None
        database.wal_reserve.allocate()
        yield database
    finally:
        await asyncio.shield(database.close())
