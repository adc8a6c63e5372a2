"""Checks a key file against its database, and re-encrypts sealed columns with the current key."""

import functools
import secrets
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from sandmesh_common.database import Database
from sandmesh_common.errors import ServiceError, StartupError
from sandmesh_common.keyring import KEY_BYTES, Keyring, Keys
from sandmesh_common.settings.database import DatabaseSettings

# Rows in one transaction. A value may be a megabyte.
RESEAL_BATCH = 50
_ROOT = "root"


def root_table(metadata: sa.MetaData) -> sa.Table:
    """The table of the root secret. Keys derived from it outlast a rotation of the key file."""
    return sa.Table(
        "root_secrets",
        metadata,
        sa.Column("id", sa.String, primary_key=True),
        sa.Column("sealed_secret", sa.LargeBinary, nullable=False),
    )


def key_file(settings: DatabaseSettings, service: str) -> Path:
    """The path of a service's key file. With PostgreSQL, a setting must name it."""
    named: Path | None = getattr(settings, f"{service}_key_file")
    if named is None and settings.database_url:
        # A key that one replica made for itself would be lost with it, and the database too.
        raise StartupError(
            f"{service}_key_file must be set with database_url; "
            f"make the file with `python -m sandmesh_{service} --keys new FILE`"
        )
    return named or settings.make_state_dir(service) / "keys.json"


async def unlock(
    settings: DatabaseSettings, service: str, database: Database
) -> tuple[Keyring, bytes]:
    """The service's keys and its root secret. Refuses a key file that is not this database's."""
    path, roots = key_file(settings, service), root_table(sa.MetaData())
    stored = sa.select(roots.c.sealed_secret)
    sealed = await database.read(lambda sql: sql.scalar(stored))
    is_ours = getattr(settings, f"{service}_key_file") is None
    if is_ours and sealed is None and not path.exists():
        Keys.generate().write(path)
    if is_ours and path.exists():
        path.chmod(0o600)
    try:
        keyring = Keyring(path)
    except StartupError as error:
        raise StartupError(f"{service}_key_file: {error}") from None

    def begin(sql: sa.Connection) -> bytes:
        if sql.scalar(stored) is None:
            root = keyring.seal(secrets.token_bytes(KEY_BYTES), _ROOT)
            sql.execute(roots.insert().values(id=_ROOT, sealed_secret=root))
        return bytes(sql.execute(stored).scalar_one())

    sealed = sealed or await database.write(begin, allow_on_full_disk=True)
    try:
        return keyring, keyring.open(sealed, _ROOT)
    except ServiceError:
        raise StartupError(
            f"{service}_key_file: {path} lacks this database's key; restore it from a backup"
        ) from None


async def reseal(database: Database, keyring: Keyring, columns: Iterable[sa.Column[Any]]) -> int:
    """Re-encrypts the values that are under another key, and returns how many.

    It is safe while the service runs. Each value is sealed for its row's primary key, with `/`
    between the parts.
    """
    total = 0
    for column in columns:
        after: tuple[Any, ...] = ()
        while True:
            stale = await database.read(functools.partial(_stale, keyring, column, after))
            if not stale:
                break
            await database.write(functools.partial(_reseal, keyring, column, stale))
            total, after = total + len(stale), stale[-1]
    return total


def _stale(
    keyring: Keyring, column: sa.Column[Any], after: tuple[Any, ...], sql: sa.Connection
) -> list[tuple[Any, ...]]:
    key = list(column.table.primary_key)
    header = sa.func.substr(column, 1, len(keyring.header), type_=sa.LargeBinary)
    query = sa.select(*key).where(sa.func.length(column) > 0, header != keyring.header)
    if after:
        query = query.where(sa.tuple_(*key) > after)
    return [tuple(row) for row in sql.execute(query.order_by(*key).limit(RESEAL_BATCH))]


def _reseal(
    keyring: Keyring, column: sa.Column[Any], rows: list[tuple[Any, ...]], sql: sa.Connection
) -> None:
    for row in rows:
        same = [part == value for part, value in zip(column.table.primary_key, row, strict=True)]
        if sealed := sql.scalar(sa.select(column).where(*same)):
            owner = "/".join(map(str, row))
            fresh = keyring.seal(keyring.open(sealed, owner), owner)
            sql.execute(column.table.update().where(*same).values({column: fresh}))
