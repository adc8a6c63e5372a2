"""The `sandmesh` command. It loads only what the chosen command needs, so that it starts fast."""

import importlib
import os
import sys

from sandmesh._text import escape_unprintable
from sandmesh.cli import overview

EXIT_USAGE = 2


def main(argv: list[str] | None = None) -> int:
    """Runs the command line, and returns its exit status."""
    argv = sys.argv[1:] if argv is None else argv
    _fill_closed_streams()
    # gRPC's own log lines would mix with a command's standard error.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    match argv:
        case [] | ["-h" | "--help", *_] | ["help"]:
            print(overview.help_text())
            return 0
        case ["--version" | "-V" | "version", *_]:
            print("sandmesh", importlib.import_module("sandmesh").__version__)
            return 0
        case ["help", *words]:
            return main([*words, "--help"])
    name = overview.ALIASES.get(argv[0], argv[0])
    if name not in overview.COMMANDS:
        print(f"sandmesh: {escape_unprintable(overview.no_such_command(name))}", file=sys.stderr)
        return EXIT_USAGE
    if (module := overview.COMMANDS[name][0]) in overview.STANDALONE:
        return _run_server_command(module, argv)
    from sandmesh.cli.dispatch import dispatch

    return dispatch(name, argv[1:])


def _fill_closed_streams() -> None:
    """Opens the null device on each closed standard stream.

    Otherwise a connection could be given descriptor 1, and with it the guest's output.
    """
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        if getattr(sys, name) is None:
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
            setattr(sys, name, os.fdopen(descriptor, "w" if descriptor else "r"))


def _run_server_command(module: str, argv: list[str]) -> int:
    try:
        # By name: the client never depends on the server.
        return int(importlib.import_module(module).main(argv))
    except ModuleNotFoundError as error:
        print(
            f"sandmesh: `{argv[0]}` needs the server, and {error.name} is missing;"
            " install Sandmesh again with its [server] extra",
            file=sys.stderr,
        )
        return 1
