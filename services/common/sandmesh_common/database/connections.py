"""Connections to PostgreSQL that never hang, and that treat values as SQLite does."""

import contextlib
import os
import socket
import threading
import time
from decimal import Decimal
from typing import Any

import psycopg
import sqlalchemy as sa
from psycopg.abc import Buffer
from psycopg.adapt import Loader
from psycopg.conninfo import conninfo_to_dict
from psycopg.types.string import StrDumperUnknown
from sqlalchemy.ext.compiler import compiles

from sandmesh_common.errors import StartupError

# The server ends a session that says nothing for this long in the middle of a transaction, and a
# replica's presence with it. So a frozen or cut-off replica holds no lock for longer.
ABANDONED_SECONDS = 4
# Longer than that, so that a statement outwaits such a lock.
STATEMENT_SECONDS = 6
# Longer again: a server that has not even reported a timeout is frozen or cut off.
SILENCE_SECONDS = 7.0
CONNECT_SECONDS = 4
IDLE_SECONDS = 60

_DEFAULTS = {"connect_timeout": CONNECT_SECONDS, "target_session_attrs": "read-write"}
_SESSION = {
    "statement_timeout": f"{STATEMENT_SECONDS}s",
    "idle_in_transaction_session_timeout": f"{ABANDONED_SECONDS}s",
    "idle_session_timeout": f"{IDLE_SECONDS}s",
    # A serializable transaction that scans a table, however small, collides with all its writers.
    "enable_seqscan": "off",
    "jit": "off",
}


class ThreadConnection:
    """One thread's connection, which another thread can abort."""

    def __init__(self) -> None:
        self.connection: sa.Connection | None = None
        # When it last sent something, while it is in use.
        self.last_send_time: float | None = None
        self.aborted = False
        # The count of outages when it was last used.
        self.outages = 0
        self._socket: socket.socket | None = None
        self._lock = threading.Lock()

    def attach(self, descriptor: int) -> None:
        """Keeps a duplicate of the driver's socket, for `abort`."""
        # A copy, since the driver may close its own at any time, and the number be used again.
        with self._lock:
            if self._socket is not None:
                self._socket.close()
            self._socket = socket.socket(fileno=os.dup(descriptor))
            self.aborted = False

    def note_progress(self) -> None:
        """Restarts the timeout for the server's answer, if the connection is in use."""
        with self._lock:
            if self.last_send_time is not None:
                self.last_send_time = time.monotonic()

    def mark_idle(self) -> None:
        with self._lock:
            self.last_send_time = None

    def abort(self) -> None:
        """Shuts the socket down, which fails any call that is blocked on it."""
        with self._lock, contextlib.suppress(OSError):
            if self._socket is not None:
                self.aborted = True
                self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        if self.connection is not None:
            self.connection.invalidate()
            self.connection.close()
            self.connection = None
        with self._lock:
            if self._socket is not None:
                self._socket.close()
                self._socket = None


class ConnectionPool:
    """Keeps one connection for each thread, all to one schema."""

    def __init__(self, url: str, schema: str) -> None:
        try:
            given = conninfo_to_dict(url)
        except (psycopg.Error, ValueError):
            # The driver's message quotes the URL.
            raise StartupError(
                "database_url is not a valid PostgreSQL URL; check the names of its parameters, "
                "and percent-encode its password"
            ) from None
        self._parameters: dict[str, Any] = (
            _DEFAULTS | {"application_name": f"sandmesh-{schema}"} | given
        )
        self._session = _SESSION | {"search_path": schema}
        self._by_thread: dict[int, ThreadConnection] = {}
        self._engine = sa.create_engine(
            "postgresql+psycopg://",
            creator=self._open_driver,
            poolclass=sa.NullPool,
            use_native_hstore=False,
            # Parameters may be secrets, and errors are logged.
            hide_parameters=True,
        )
        sa.event.listen(
            self._engine, "before_cursor_execute", lambda *_: self.current().note_progress()
        )

    def current(self) -> ThreadConnection:
        """The calling thread's entry, which may not be connected yet."""
        thread = threading.get_ident()
        return self._by_thread.get(thread) or self._by_thread.setdefault(thread, ThreadConnection())

    def all(self) -> list[ThreadConnection]:
        return list(self._by_thread.values())

    def connect(self) -> sa.Connection:
        """Returns the calling thread's connection, and reconnects if it is broken."""
        pooled = self.current()
        if pooled.connection is None or pooled.connection.invalidated:
            pooled.close()
            pooled.connection = self._engine.connect()
        return pooled.connection

    def abort_unresponsive(self) -> None:
        """Aborts each connection that has waited `SILENCE_SECONDS` for an answer."""
        for pooled in self.all():
            if (sent := pooled.last_send_time) and time.monotonic() - sent > SILENCE_SECONDS:
                pooled.abort()

    def _open_driver(self) -> psycopg.Connection[Any]:
        # We begin transactions ourselves, each with its locks in the same round trip.
        driver = psycopg.connect(**self._parameters, autocommit=True)
        try:
            self.current().attach(driver.fileno())
            driver.adapters.register_dumper(str, _TextDumper)
            driver.adapters.register_loader("numeric", _SumLoader)
            driver.execute("; ".join(f"SET {k} = '{v}'" for k, v in self._session.items()))
        except BaseException:
            driver.close()
            raise
        return driver


def driver_of(connection: sa.Connection) -> psycopg.Connection[Any]:
    """The psycopg connection under a SQLAlchemy one."""
    driver: psycopg.Connection[Any] | None = connection.connection.driver_connection
    assert driver is not None
    return driver


class _TextDumper(StrDumperUnknown):
    """Replaces NUL, which PostgreSQL's text cannot hold.

    No name has one, but a lookup or a guest's error may.
    """

    def dump(self, obj: str) -> Buffer | None:
        return super().dump(obj.replace("\0", "\N{REPLACEMENT CHARACTER}"))


class _SumLoader(Loader):
    """Loads a whole `numeric` as `int`, so that a sum of integers is an integer."""

    def load(self, data: Buffer) -> int | float:
        number = Decimal(bytes(data).decode())
        return int(number) if number == int(number) else float(number)


@compiles(sa.String, "postgresql")
def _sort_by_bytes(kind: sa.String, compiler: Any, **options: Any) -> str:
    """Gives text columns the "C" collation, so that order does not depend on the locale."""
    name: str = compiler.visit_string(kind, **options)
    return f'{name} COLLATE "C"' if isinstance(options.get("type_expression"), sa.Column) else name
