"""The commands from which a fleet is put together: each runs one service, or one job."""

import os
import resource
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from sandmesh_common.rpc import Service
from sandmesh_common.service_main import EXIT_CONFIGURATION
from sandmesh_common.settings import bare, unknown_variables
from sandmesh_local.terminal import say

_WITH_A_DATABASE = (Service.TOKENS, Service.CONTROLLER)
_DATABASE_URL = "SANDMESH_DATABASE_URL"


def serve(service: str) -> NoReturn:
    """Execs the service, so that signals and the exit status are its own."""
    for name, nearest in unknown_variables().items():
        say(f"Warning: {name} is not a setting; did you mean {nearest}?")
    if service in _WITH_A_DATABASE:
        _refuse_blank_database()
    # Each sandbox and each connection costs descriptors.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    os.execv(sys.executable, _argv(service))


def migrate(only: str | None) -> int:
    """Runs the services' migrations, and returns the first failure's exit status, or 0."""
    _refuse_blank_database()
    for service in [only] if only else _WITH_A_DATABASE:
        if status := subprocess.run(_argv(service, "--migrate")).returncode:
            return status
    return 0


def bootstrap(password_file: Path, api_key_file: Path | None, *, reset: bool) -> NoReturn:
    """Execs the token service's job that sets the first operator."""
    _refuse_blank_database()
    arguments = [f"--bootstrap={password_file}"]
    if api_key_file:
        arguments.append(f"--api-key-file={api_key_file}")
    if reset:
        arguments.append("--reset")
    os.execv(sys.executable, _argv(Service.TOKENS, *arguments))


def _refuse_blank_database() -> None:
    """Exits if the database's URL is set but empty.

    An empty secret would quietly give each replica a SQLite file of its own.
    """
    if _DATABASE_URL in os.environ and not bare(os.environ[_DATABASE_URL]):
        say(f"{_DATABASE_URL}: it is empty; give PostgreSQL's URL, or unset it to use SQLite")
        sys.exit(EXIT_CONFIGURATION)


def _argv(service: str, *arguments: str) -> list[str]:
    # -P: nothing in the working directory may be imported.
    return [sys.executable, "-P", "-m", f"sandmesh_{service}", *arguments]
