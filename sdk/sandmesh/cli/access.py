"""Chooses the command line's credential: SANDMESH_API_KEY, else a login, else the profile's key."""

import json
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

import sandmesh
from sandmesh._config import resolve_config
from sandmesh.cli.printing import complain, print_json, say
from sandmesh.errors import (
    AuthenticationError,
    ConfigurationError,
    SandmeshError,
    UnavailableError,
)
from sandmesh.profile import profile_path, write_private

VERSION = 1


@dataclass(frozen=True)
class Login:
    """A user's token, as `sandmesh login` saves it."""

    url: str
    access_token: str = field(repr=False)
    expire_time: float


def login_path() -> Path:
    return profile_path().with_name("login.json")


def save_login(login: Login) -> None:
    write_private(login_path(), json.dumps({"version": VERSION, **asdict(login)}) + "\n")


def load_login() -> Login | None:
    try:
        saved = json.loads(login_path().read_bytes())
        if saved.pop("version") == VERSION:
            return Login(**saved)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, KeyError, AttributeError):
        pass
    raise ConfigurationError(
        f"{login_path()} is damaged or from a newer version; run `sandmesh login` again"
    )


def connect() -> "sandmesh.Client":
    """Returns a client with the first credential that is available."""
    if not os.environ.get("SANDMESH_API_KEY", "").strip() and (client := _logged_in()):
        return client
    return sandmesh.Client()


def connect_async() -> "sandmesh.AsyncClient":
    """Like `connect`, for asyncio."""
    if not os.environ.get("SANDMESH_API_KEY", "").strip() and (login := _current_login()):
        return sandmesh.AsyncClient(_url_of(login), access_token=login.access_token)
    return sandmesh.AsyncClient()


def connect_as_user() -> "sandmesh.Client":
    """Returns a client for the logged-in user, and never falls back to an API key."""
    if client := _logged_in():
        return client
    raise AuthenticationError("this needs a user, not an API key; run `sandmesh login`")


def _logged_in() -> "sandmesh.Client | None":
    login = _current_login()
    return sandmesh.Client(_url_of(login), access_token=login.access_token) if login else None


def _url_of(login: Login) -> str | None:
    """Returns the login's URL, or `None` if SANDMESH_URL is set, so SANDMESH_DATA_URL applies."""
    return None if os.environ.get("SANDMESH_URL", "").strip() else login.url


def _current_login() -> Login | None:
    login = load_login()
    named = os.environ.get("SANDMESH_URL", "").strip()
    # A token goes only to the stack that gave it.
    if login is None or (
        named and resolve_config(None, "").endpoint != resolve_config(login.url, "").endpoint
    ):
        return None
    # Falling back to the profile's key would quietly change who acts, and in which project.
    if time.time() > login.expire_time:
        raise AuthenticationError(
            "the login has expired; run `sandmesh login` or `sandmesh logout`"
        )
    return login


def for_each(
    names: Iterable[str], act: Callable[["sandmesh.Client", str], object], as_json: bool = False
) -> int:
    """Acts on every name and prints it, even after a failure on another, as Docker does."""
    status, results = 0, []
    with connect() as client:
        for name in names:
            try:
                results.append(act(client, name))
            except (AuthenticationError, ConfigurationError, UnavailableError):
                raise
            except SandmeshError as error:
                complain(str(error) if name in str(error) else f"{name}: {error}")
                status = 1
            else:
                if not as_json:
                    say(name)
    if as_json:
        print_json(results)
    return status
