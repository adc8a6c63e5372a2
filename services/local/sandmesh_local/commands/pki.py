"""`sandmesh pki`: a fleet's certificates. It needs no root and no running stack."""

import argparse
import json
from pathlib import Path

from sandmesh_common import pki
from sandmesh_common.pki import Root, Step
from sandmesh_local.terminal import say, show

_MAX_DAYS = 3650
_AFTER = {
    Step.TRUST: "When every service has these files, run `switch`.",
    Step.SWITCH: "When every service has these files, run `retire`.",
    Step.RETIRE: "The rotation is complete when every service has these files.",
}
_BEFORE_RETIRING_EGRESS = (
    "First wait an hour for the nodes, and then until every running sandbox has been woken or"
    " restarted: one that has not would refuse its proxy."
)


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv)
    try:
        _run(arguments, arguments.folder)
    except (pki.PkiError, OSError) as error:
        say(f"sandmesh: {error}")
        return 1
    return 0


def _run(arguments: argparse.Namespace, folder: Path) -> None:
    match arguments.command:
        case "init":
            pki.create(folder, arguments.days)
            say(f"Keep {folder / 'roots'} offline. Each other folder is one TLS secret.")
        case "renew":
            pki.renew(folder, arguments.days)
        case "rotate":
            step = Step(arguments.step)
            pki.rotate(folder, Root(arguments.root), step, arguments.days)
            say(_AFTER[step])
            if arguments.root == Root.EGRESS and step is Step.SWITCH:
                say(_BEFORE_RETIRING_EGRESS)
        case "public":
            pki.issue_public(folder, arguments.hosts, arguments.days)
    expiries = pki.expiries(folder)
    if arguments.json:
        show(json.dumps({name: expiry.isoformat() for name, expiry in expiries.items()}))
    else:
        for name, expiry in expiries.items():
            show(f"{name:<12}expires {expiry:%Y-%m-%d}")


def _days(text: str) -> int:
    if not (text.isdecimal() and 1 <= int(text) <= _MAX_DAYS):
        raise argparse.ArgumentTypeError(f"must be from 1 to {_MAX_DAYS}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sandmesh pki", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    def add(name: str, description: str) -> argparse.ArgumentParser:
        command = commands.add_parser(
            name, help=description, description=description, allow_abbrev=False
        )
        command.add_argument("folder", type=Path)
        command.add_argument("--json", action="store_true", help="print JSON")
        if name != "show":
            meaning = "how long new certificates last (default: %(default)s)"
            command.add_argument("--days", type=_days, default=pki.DEFAULT_DAYS, help=meaning)
        return command

    add("init", "Make the roots, and a folder for each of a fleet's secrets.")
    add("renew", "Issue every service's certificate again, under the same roots.")
    rotate = add("rotate", "Take the next of three steps in replacing a root.")
    rotate.add_argument("root", choices=[Root.SERVICES.value, Root.EGRESS.value])
    rotate.add_argument("step", choices=[step.value for step in Step])
    public = add("public", "Make a certificate for the public listeners, under a private root.")
    public.add_argument("hosts", nargs="+", metavar="host", help="a name, *.domain or an address")
    add("show", "List when each certificate expires.")
    return parser
