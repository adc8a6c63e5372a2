"""Logs in as this machine's first admin, for `sandmesh console --admin`."""

import os

from sandmesh import Client
from sandmesh.errors import AuthenticationError, ConfigurationError
from sandmesh_common.errors import StartupError
from sandmesh_common.settings import load_settings
from sandmesh_local.stack.credentials import credentials_path, read_credentials


def connect() -> Client:
    """Returns a client with a new login. It goes to the local stack, whatever SANDMESH_URL says."""
    if os.geteuid():
        raise ConfigurationError("--admin needs root; run it with sudo, or run `sandmesh login`")
    try:
        settings = load_settings()
        path = credentials_path(settings)
        stored = read_credentials(path)
    except StartupError as error:
        raise ConfigurationError("; ".join(error.args)) from None
    if stored is None:
        raise ConfigurationError(f"there is no {path}; run `sudo sandmesh up`")
    with Client(settings.management_url, api_key="") as client:
        try:
            token = client.login(stored.username, stored.password, project=stored.project)
        except AuthenticationError:
            raise AuthenticationError(
                f"the password in {path} has been changed; run `sandmesh login`, "
                "and then `sandmesh console` without --admin"
            ) from None
    return Client(settings.management_url, access_token=token.access_token)
