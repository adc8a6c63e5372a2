"""The database that replicas share.

Every write is serializable, so code that is right with SQLite's one writer is right here. Writes
run side by side. One that collides with another is run again, and at last alone.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from weakref import WeakValueDictionary

import psycopg
import sqlalchemy as sa
import structlog
from psycopg import errors
from psycopg.pq import TransactionStatus

from sandmesh_common.database.base import Database
from sandmesh_common.database.connections import ABANDONED_SECONDS, Lines, driver_of
from sandmesh_common.database.migrations import upgrade
from sandmesh_common.database.presence import Presence, lock_number
from sandmesh_common.errors import Reason, ServiceError, StartupError

log = structlog.get_logger()

T = TypeVar("T")

# Threads, each with a connection. They share one interpreter, so more would only wait for it.
READERS = 4
WRITERS = 4
# After this many collisions, a write shuts out all others, and so cannot collide again.
SHARED_ATTEMPTS = 2
# A server that is starting at the same time as the service is waited for.
START_SECONDS = 20.0
WATCH_SECONDS = 0.5

_COLLISIONS = (errors.SerializationFailure, errors.DeadlockDetected, errors.UniqueViolation)
_ABANDONED = errors.IdleInTransactionSessionTimeout
_OUTAGES = (psycopg.OperationalError, _ABANDONED, errors.ReadOnlySqlTransaction)
_READ = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY"
# Unlike an advisory lock, a table's is granted before the transaction's snapshot is taken.
_WRITE = "BEGIN ISOLATION LEVEL SERIALIZABLE; LOCK TABLE alembic_version IN {} MODE"


class Postgres(Database):
    shared = True

    def __init__(self, url: str, schema: str) -> None:
        super().__init__()
        self._schema = schema
        self._lines = Lines(url, schema)
        self._presence = Presence(self._lines, schema)
        self.replica = self._presence.replica
        self._readers = ThreadPoolExecutor(READERS, "database-reader")
        self._writers = ThreadPoolExecutor(WRITERS, "database-writer")
        self._listener = ThreadPoolExecutor(1, "database-listener")
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._is_down = self._is_closing = False
        self._watchdog = asyncio.create_task(self._watch())

    async def read(self, work: Callable[[sa.Connection], T]) -> T:
        return await self._submit(self._readers, self.outages, lambda: self._transact(work, _READ))

    async def write(
        self,
        work: Callable[[sa.Connection], T],
        *,
        durable: bool = True,
        allow_on_full_disk: bool = False,
        lock_key: str = "",
    ) -> T:
        """Always durable: here, VMs outlive a power loss of the database's host."""
        outages = self.outages
        # Also queued here, so that one busy key does not occupy every thread.
        async with self._locks.setdefault(lock_key, asyncio.Lock()) if lock_key else asyncio.Lock():
            return await self._submit(self._writers, outages, lambda: self._write(work, lock_key))

    def notify(self, connection: sa.Connection, keys: Collection[str]) -> None:
        self._presence.notify(connection, keys)

    def other_replicas(self, connection: sa.Connection) -> set[int]:
        return self._presence.others(connection)

    def is_present(self, connection: sa.Connection, replica: int) -> bool:
        return self._presence.is_present(connection, replica)

    async def _submit(self, threads: ThreadPoolExecutor, outages: int, job: Callable[[], T]) -> T:
        def run() -> T:
            # What was queued behind a failure would otherwise wait out one timeout after another.
            if self.outages != outages:
                raise _unavailable()
            line = self._lines.mine()
            if line.outages != outages:
                # It may lead to a server that is gone, and take a timeout of its own to find out.
                line.close()
                line.outages = outages
            line.ask_time = time.monotonic()
            try:
                result = job()
            except (psycopg.Error, sa.exc.DBAPIError) as error:
                if not isinstance(_cause(error), _OUTAGES):
                    raise
                line.close()
                self.outages += 1
                if not (self._is_down or self._is_closing):
                    log.warning("the database is unreachable", why=_describe(error))
                self._is_down = True
                raise _unavailable() from None
            finally:
                line.rest()
            if self._is_down:
                self._is_down = False
                log.info("the database is back")
            return result

        return await asyncio.get_running_loop().run_in_executor(threads, run)

    def _write(self, work: Callable[[sa.Connection], T], lock_key: str) -> T:
        take_lock = ""
        if lock_key:
            key = f"{lock_number(f'{self._schema} turns')}, {lock_number(lock_key)}"
            take_lock = f"BEGIN; SELECT pg_advisory_lock({key}); COMMIT; "
        try:
            for _ in range(SHARED_ATTEMPTS):
                try:
                    return self._transact(work, take_lock + _WRITE.format("ROW SHARE"))
                except (psycopg.Error, sa.exc.DBAPIError) as error:
                    if not isinstance(_cause(error), _COLLISIONS):
                        raise
            return self._transact(work, take_lock + _WRITE.format("EXCLUSIVE"))
        finally:
            if lock_key:
                self._release_lock()

    def _release_lock(self) -> None:
        line = self._lines.mine()
        if line.connection is None or line.connection.invalidated:
            return
        try:
            driver_of(line.connection).execute("SELECT pg_advisory_unlock_all()")
        except psycopg.Error:
            line.close()

    def _transact(self, work: Callable[[sa.Connection], T], begin: str) -> T:
        """A session that the server ended, as it does when we are idle or stall, is no outage."""
        line = self._lines.mine()
        may_repeat = True
        while True:
            committing = False
            connection = self._lines.connect()
            driver = driver_of(connection)
            try:
                driver.execute(begin, prepare=False)
                with connection.begin():
                    result = work(connection)
                    line.note_progress()
                    committing = True
                return result
            except (psycopg.Error, sa.exc.DBAPIError) as error:
                ended = driver.closed and not line.was_cut
                if driver.closed or driver.info.transaction_status != TransactionStatus.IDLE:
                    line.close()
                # Any other end of a commit leaves its outcome unknown.
                undone = not committing or isinstance(_cause(error), _ABANDONED)
                if not (may_repeat and ended and undone):
                    raise
            may_repeat = False
            line.note_progress()

    async def _watch(self) -> None:
        while True:
            before = time.monotonic()
            await asyncio.sleep(WATCH_SECONDS)
            if time.monotonic() - before < ABANDONED_SECONDS:
                self._lines.cut_silent()
            else:
                # It was we who were silent.
                for line in self._lines.all():
                    line.note_progress()

    async def start(self, migrations: Path) -> None:
        loop = asyncio.get_running_loop()
        deadline = loop.time() + START_SECONDS
        while True:
            try:
                await loop.run_in_executor(self._writers, self._migrate, migrations)
                break
            except (psycopg.Error, sa.exc.DBAPIError) as error:
                if _is_refusal(error) or loop.time() > deadline:
                    raise StartupError(f"database_url cannot be used: {_describe(error)}") from None
            await asyncio.sleep(WATCH_SECONDS)
        present = asyncio.Event()

        def hear(keys: list[str] | None) -> None:
            present.set()
            self.on_notice(keys)

        def hear_from_thread(keys: list[str] | None) -> None:
            loop.call_soon_threadsafe(hear, keys)

        self._listener.submit(self._presence.keep, hear_from_thread)
        try:
            await asyncio.wait_for(present.wait(), START_SECONDS)
        except TimeoutError:
            raise StartupError("database_url cannot be used: LISTEN did not succeed") from None

    def _migrate(self, migrations: Path) -> None:
        line = self._lines.mine()

        def work(connection: sa.Connection) -> None:
            # A migration, and the wait for another replica's, may take any time.
            line.rest()
            key = lock_number(f"{self._schema} migrations")
            connection.exec_driver_sql(f"SELECT pg_advisory_xact_lock({key})")
            # Looked up first, so that a role that was given its schema needs no right to make one.
            if not sa.inspect(connection).has_schema(self._schema):
                connection.execute(sa.schema.CreateSchema(self._schema))
            upgrade(connection, "the database at database_url", migrations)

        line.ask_time = time.monotonic()
        try:
            self._transact(
                work,
                "BEGIN ISOLATION LEVEL READ COMMITTED; SET LOCAL statement_timeout = 0; "
                "SET LOCAL idle_in_transaction_session_timeout = '60s'",
            )
        finally:
            line.rest()
            line.close()

    async def close(self) -> None:
        self._is_closing = True
        self._presence.leave()
        for line in self._lines.all():
            line.cut()
        for threads in (self._readers, self._writers, self._listener):
            await asyncio.to_thread(threads.shutdown, cancel_futures=True)
        self._watchdog.cancel()
        for line in self._lines.all():
            line.close()


def _unavailable() -> ServiceError:
    return ServiceError(Reason.UNAVAILABLE, "the database is unreachable; try again")


def _cause(error: Exception) -> BaseException:
    return getattr(error, "orig", None) or error


def _describe(error: Exception) -> str:
    """The driver names the host, the user and the database, but never the password."""
    return str(_cause(error)).strip().partition("\n")[0]


def _is_refusal(error: Exception) -> bool:
    """Whether waiting cannot help. A failure to connect has no code, only the server's words."""
    text = _describe(error)
    if not isinstance(_cause(error), psycopg.OperationalError):
        return True
    return any(word in text for word in ("authenticat", "password", "not exist", "invalid", "hba"))


@contextlib.asynccontextmanager
async def open_postgres(url: str, schema: str, migrations: Path) -> AsyncIterator[Database]:
    database = Postgres(url, schema)
    try:
        await database.start(migrations)
        yield database
    finally:
        await asyncio.shield(database.close())
