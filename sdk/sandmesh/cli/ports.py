"""`preview` and `port-forward`: the commands that reach a server in a sandbox."""

import contextlib
import functools
import re
import time
from typing import Annotated

from typer import Argument, BadParameter, Option

from sandmesh.cli import options
from sandmesh.cli.access import connect
from sandmesh.cli.printing import complain, format_time, print_json, say, show, show_table
from sandmesh.errors import NotFoundError, SandmeshError

_PORT = "[0-9]{1,5}"


def preview_command(
    sandbox: options.SandboxArgument,
    port: Annotated[
        int | None, Argument(metavar="[PORT]", help="Without one, lists the sandbox's previews.")
    ] = None,
    public: Annotated[bool, Option("--public", help="Let anyone with the URL open it.")] = False,
    path: Annotated[str | None, Option("--path", metavar="/PATH", help="The first page.")] = None,
    ttl: Annotated[float | None, options.duration_option(help="At most 24h, the default.")] = None,
    open_it: Annotated[bool, Option("--open", help="Open it in your browser too.")] = False,
    revoke: Annotated[
        list[str] | None, Option(metavar="ID", help="End a preview, or with `all`, every one.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """A private preview's link works once, and the browser that opens it stays let in."""
    if port is None and (public or open_it or path is not None or ttl is not None):
        raise BadParameter("give the PORT to preview")
    if port is not None and revoke:
        raise BadParameter("give a PORT or --revoke, not both")
    with connect() as client:
        box = client.sandbox(sandbox)
        if port is not None:
            preview = box.preview(port, public=public, path=path, ttl=ttl)
            show(preview, as_json, preview.url)
            if open_it:
                open_in_browser(preview.url)
            return
        previews = box.previews()
        if revoke:
            known = [preview.session_id for preview in previews]
            if missing := set(revoke) - {"all", *known}:
                raise NotFoundError(f"sandbox {sandbox} has no preview {min(missing)!r}")
            ended = [name for name in known if name in revoke or "all" in revoke]
            for name in ended:
                box.revoke_preview(name)
            show(ended, as_json, *ended)
            return
    show_table(
        previews,
        as_json,
        {
            "ID": lambda preview: preview.session_id,
            "PORT": lambda preview: preview.port,
            "PUBLIC": lambda preview: preview.public,
            "EXPIRES": lambda preview: format_time(preview.expire_time),
            "URL": lambda preview: preview.url,
        },
    )


def open_in_browser(url: str) -> None:
    import webbrowser

    if not (url.startswith(("http://", "https://")) and webbrowser.open(url)):
        complain("no browser could be started; open the link yourself")


def port_forward_command(
    sandbox: options.SandboxArgument,
    ports: Annotated[
        list[str],
        Argument(metavar="[LOCAL:]PORT...", help="`8080`, `9000:8080`, or `:8080` for a free one."),
    ],
    address: Annotated[
        str, Option(metavar="IP", help="Where to listen. Whoever reaches it needs no token.")
    ] = "127.0.0.1",
    as_json: options.Json = False,
) -> None:
    """Runs until it is interrupted."""
    pairs = [_port_pair(text) for text in ports]
    host = f"[{address}]" if ":" in address else address
    with connect() as client, contextlib.ExitStack() as forwards:
        box = client.sandbox(sandbox)
        for wanted, port in pairs:
            report = functools.partial(_report, port)
            local = forwards.enter_context(
                box.forward(port, wanted, address=address, on_error=report)
            )
            if as_json:
                print_json({"address": address, "local_port": local, "port": port}, one_line=True)
            else:
                say(f"{host}:{local} -> {sandbox}:{port}")
        # Short sleeps, since a signal that lands on one of gRPC's threads does not end one.
        while True:
            time.sleep(0.2)


def _report(port: int, error: SandmeshError) -> None:
    complain(f"a connection to port {port} failed: {error}")


def _port_pair(text: str) -> tuple[int, int]:
    if found := re.fullmatch(f"(?:({_PORT}|):)?({_PORT})", text.strip()):
        port = int(found[2])
        local = port if found[1] is None else int(found[1] or 0)
        if 1 <= port <= 65535 and local <= 65535:
            return local, port
    raise BadParameter(f"{text!r} is not PORT, LOCAL:PORT or :PORT, with ports up to 65535")
