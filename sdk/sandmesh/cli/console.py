"""`console`: prints a link that logs a browser in to the web console."""

import importlib
from typing import Annotated

from typer import Option

import sandmesh
from sandmesh.cli import options
from sandmesh.cli.access import connect
from sandmesh.cli.ports import open_in_browser
from sandmesh.cli.printing import show
from sandmesh.errors import ConfigurationError


def console_command(
    admin: Annotated[
        bool, Option("--admin", help="As this machine's first admin. Needs root.")
    ] = False,
    open_it: Annotated[bool, Option("--open", help="Open it in your browser too.")] = False,
    as_json: options.Json = False,
) -> None:
    """The link works once, within 10 minutes. It shares your login or API key, and ends with it."""
    with _connect_as_first_admin() if admin else connect() as client:
        link = client.console_link()
    show({"url": link}, as_json, link)
    if open_it:
        open_in_browser(link)


def _connect_as_first_admin() -> "sandmesh.Client":
    try:
        # By name: the client never depends on the server.
        client: sandmesh.Client = importlib.import_module(
            "sandmesh_local.commands.first_admin"
        ).connect()
    except ModuleNotFoundError:
        raise ConfigurationError(
            "--admin is for the machine that runs the stack; here, run `sandmesh login` first"
        ) from None
    return client
