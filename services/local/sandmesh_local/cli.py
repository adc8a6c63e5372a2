"""The commands that act on this machine: a whole stack, or one part of a fleet."""

import argparse
import os
import signal
import sys
from pathlib import Path

from sandmesh_common.imports import quick_imports
from sandmesh_local.terminal import say

EXIT_FAILURE = 1
EXIT_INTERRUPTED = 130
_SERVICES = ("gateway", "tokens", "controller", "worker", "egress")


def main(argv: list[str]) -> int:
    if argv[:1] == ["pki"]:
        # It has commands of its own, and runs on any system.
        from sandmesh_local.commands import pki

        return pki.main(argv[1:])
    arguments = _parser().parse_args(argv)
    if sys.platform != "linux":
        say("sandmesh: the server needs Linux; run it in a VM and set SANDMESH_URL")
        return EXIT_FAILURE
    try:
        return _run(arguments)
    except ModuleNotFoundError as error:
        say(
            f"sandmesh: `{arguments.command}` needs the server, and {error.name} is missing;"
            " install Sandmesh again with its [server] extra"
        )
        return EXIT_FAILURE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def _run(arguments: argparse.Namespace) -> int:
    # Imported late, because the plain install has none of their dependencies.
    with quick_imports():
        from sandmesh_common.errors import StartupError
        from sandmesh_common.settings import load_settings
        from sandmesh_local.commands import doctor, fleet, service, status, up
        from sandmesh_local.stack import layout

    # So that a start which is told to stop undoes itself.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    os.environ["PATH"] = layout.search_path()
    os.umask(0o022)
    try:
        match arguments.command:
            case "up":
                settings = load_settings()
                if service.is_managed(settings) and not arguments.foreground:
                    service.start(settings)
                else:
                    up.up(settings, foreground=arguments.foreground)
            case "down":
                service.stop(layout.locate_stack(), force=arguments.force)
            case "service":
                service.act(arguments.action)
            case "status":
                return status.status(layout.locate_stack(), as_json=arguments.json)
            case "doctor":
                return doctor.doctor(as_json=arguments.json, node=arguments.node)
            case "serve":
                fleet.serve(arguments.service)
            case "migrate":
                return fleet.migrate(arguments.service)
            case "bootstrap":
                files = arguments.password_file, arguments.api_key_file
                fleet.bootstrap(*files, reset=arguments.reset)
    except StartupError as error:
        for line in error.args:
            say(f"sandmesh: {line}")
        return EXIT_FAILURE
    except OSError as error:
        say(f"sandmesh: {error}")
        return EXIT_FAILURE
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sandmesh", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(
        name: str, description: str, flag: str = "", meaning: str = ""
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=description, description=description, allow_abbrev=False
        )
        if flag:
            command.add_argument(flag, action="store_true", help=meaning)
        return command

    add(
        "up",
        "Start Sandmesh on this machine, and return when a sandbox can be created.",
        "--foreground",
        "stay until the stack stops; Ctrl-C or SIGTERM runs `down`",
    )
    add(
        "down",
        "Suspend running sandboxes and stop Sandmesh on this machine.",
        "--force",
        "stop even if a sandbox cannot be suspended, which loses its memory",
    )
    add("service", "Have systemd run Sandmesh, so that sandboxes outlive a reboot.").add_argument(
        "action",
        choices=("install", "uninstall", "show", "run"),
        help="write, enable and start the unit; stop and remove it; print it; or be its process",
    )
    add("status", "Show this machine's services and their health.", "--json", "print JSON")
    doctor = add(
        "doctor", "Check this machine, and say how to fix each problem.", "--json", "print JSON"
    )
    doctor.add_argument(
        "--node", action="store_true", help="check it for a fleet's worker, and not for `up`"
    )
    serve = add("serve", "Run one service in the foreground, with its log on standard error.")
    serve.add_argument("service", choices=_SERVICES, type=str.lower)
    migrate = add("migrate", "Bring the database to this release's schema.")
    migrate.add_argument(
        "service",
        nargs="?",
        choices=("tokens", "controller"),
        type=str.lower,
        help="only this service's, if each has a database of its own",
    )
    bootstrap = add(
        "bootstrap",
        "Make the project `default` and its operator `admin`, unless they exist.",
        "--reset",
        "if they exist, replace the password, and the first key if one is given",
    )
    bootstrap.add_argument(
        "--password-file", type=Path, required=True, metavar="FILE", help="holds the password"
    )
    bootstrap.add_argument(
        "--api-key-file",
        type=Path,
        metavar="FILE",
        help="holds a first API key, with every scope: `smk_` and 64 random hex digits",
    )
    return parser
