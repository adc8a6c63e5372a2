"""Creates the first project and operator in the database, for `sandmesh bootstrap`."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sqlalchemy as sa
import structlog

from sandmesh._text import decode_saved
from sandmesh_common.confinement.jobs import confine_to_database
from sandmesh_common.database import open_database
from sandmesh_common.errors import ServiceError, StartupError
from sandmesh_common.rpc import Service
from sandmesh_common.settings.services import TokenServiceSettings
from sandmesh_tokens.accounts import projects
from sandmesh_tokens.accounts.passwords import Passwords
from sandmesh_tokens.db.schema import MIGRATIONS

log = structlog.get_logger()

# The stored hash is a fast one, so a chosen key must be as long as one that the service makes.
_API_KEY = re.compile(r"smk_[0-9a-f]{64}")


async def bootstrap(
    settings: TokenServiceSettings, *, password_file: Path, api_key_file: Path | None, reset: bool
) -> None:
    """Sets the first operator's credentials, unless they exist and `reset` is off.

    The secrets come from files, so that none has to be printed.
    """
    password = _read_line(password_file)
    api_key = _read_line(api_key_file).strip() if api_key_file else None
    if api_key is not None and not _API_KEY.fullmatch(api_key):
        raise StartupError(
            f"{api_key_file} must hold `smk_` and 64 random hex digits;"
            " `echo smk_$(openssl rand -hex 32)` prints such a key"
        )
    settings = confine_to_database(settings, Service.TOKENS)
    try:
        with ThreadPoolExecutor(1) as thread:
            hashed = await Passwords(thread).hash(
                password, field=f"the password in {password_file}"
            )

        def make(sql: sa.Connection) -> bool:
            if not reset and projects.find(sql, projects.FIRST_PROJECT):
                return False
            projects.set_first_operator(sql, hashed, api_key)
            return True

        async with open_database(settings, Service.TOKENS, MIGRATIONS) as database:
            changed = await database.write(make)
    except ServiceError as error:
        raise StartupError(error.message) from None
    event = "the first admin is set" if changed else "the first admin exists; nothing has changed"
    log.info(event, project=projects.FIRST_PROJECT, username=projects.FIRST_USERNAME)


def _read_line(path: Path) -> str:
    try:
        lines = [line for line in decode_saved(path.read_bytes()).split("\n") if line.strip()]
    except OSError as error:
        raise StartupError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise StartupError(f"cannot read {path}: {error}") from None
    if len(lines) != 1:
        raise StartupError(f"{path} must hold one line")
    return lines[0]
