"""Which database a test's services use. `TEST_DATABASE=postgres` moves them all to PostgreSQL."""

import asyncio
import atexit
import contextlib
import functools
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

SQLITE, POSTGRES = BACKENDS = ("sqlite", "postgres")
DEFAULT = os.environ.get("TEST_DATABASE", SQLITE)
assert DEFAULT in BACKENDS, f"TEST_DATABASE must be one of {BACKENDS}"

# For a test that has the `backend` fixture.
on_both = pytest.mark.parametrize("backend", BACKENDS)
on_sqlite = pytest.mark.parametrize("backend", [SQLITE])
on_postgres = pytest.mark.parametrize("backend", [POSTGRES])


@functools.cache
def server():
    """One for the whole run. A test that stops or freezes a server starts its own."""
    from tests.support.postgres import start_postgres

    running = contextlib.ExitStack()
    atexit.register(running.close)
    return running.enter_context(start_postgres())


def _migrate(**settings) -> None:
    from sandmesh_common.database import open_database
    from sandmesh_common.settings import Settings
    from sandmesh_controller.db.runner import MIGRATIONS

    async def migrate():
        async with open_database(Settings(**settings), "controller", MIGRATIONS):
            pass

    with ThreadPoolExecutor(1) as thread:
        thread.submit(asyncio.run, migrate()).result()


@functools.cache
def _migrated() -> str:
    """Copying a database is quicker than migrating one."""
    _migrate(database_url=(url := server().new_database()))
    return url


@functools.cache
def migrated_sqlite() -> bytes:
    """The controller's file, with its tables and no row."""
    with tempfile.TemporaryDirectory() as home:
        _migrate(home=home)
        return Path(home, "controller", "controller.db").read_bytes()


@contextlib.contextmanager
def database_settings(backend: str | None, folder: Path):
    """`None` is for a test that brings its own."""
    if backend != POSTGRES:
        yield {}
        return
    from tests.support.postgres import shared_settings

    url = server().new_database(like=_migrated())
    try:
        yield shared_settings(url, folder)
    finally:
        server().drop_database(url)
