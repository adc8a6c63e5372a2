"""The command line of `sandmesh verify`: its options, signals and exit status."""

import argparse
import importlib.metadata
import os
import platform
import signal
import subprocess
import sys
from pathlib import Path

import sandmesh
from sandmesh.cli.printing import complain
from sandmesh_checks.harness.failure import Failure
from sandmesh_checks.verify.report import Report, print_report

EXIT_FAILURE = 1
EXIT_SIGNAL_BASE = 128


class Interrupted(BaseException):
    """A signal asked the run to stop."""

    def __init__(self, number: int) -> None:
        self.number = number


def main(argv: list[str]) -> int:
    parser = _parser()
    arguments = parser.parse_args(argv[1:])
    if not arguments.deployed and (
        arguments.worker or arguments.allowed_site or arguments.blocked_site
    ):
        parser.error("--worker, --allowed-site and --blocked-site need --deployed")
    if bool(arguments.allowed_site) != bool(arguments.blocked_site):
        parser.error("give both --allowed-site and --blocked-site")
    if not arguments.deployed and (sys.platform != "linux" or os.geteuid()):
        complain("`verify` needs root on the Linux host; run it with sudo, or use --deployed")
        return EXIT_FAILURE
    report = Report("deployed" if arguments.deployed else "host")
    report.versions = {
        "sandmesh": importlib.metadata.version("sandmesh"),
        "python": platform.python_version(),
    }
    try:
        _run(arguments, report)
    except Interrupted as ending:
        complain(*report.errors, *getattr(ending, "__notes__", ()))
        return EXIT_SIGNAL_BASE + ending.number
    if report.boundaries or arguments.json:
        print_report(report, as_json=arguments.json)
    if not report.boundaries:
        complain(*(line for error in report.errors for line in error.splitlines()))
    return 0 if report.passed else EXIT_FAILURE


def _run(arguments: argparse.Namespace, report: Report) -> None:
    if not arguments.deployed:
        from sandmesh_checks.harness.isolation import isolate_network

        # Isolate before importing gRPC, which starts threads.
        try:
            isolate_network()
        except OSError as error:
            report.errors.append(f"cannot isolate the network: {error}")
            return
    from sandmesh_checks.verify.boundaries.catalog import names
    from sandmesh_checks.verify.runner import STOP_SIGNALS, ignore_stop_signals
    from sandmesh_common.errors import StartupError

    if unknown := [name for name in arguments.only if name not in names()]:
        _parser().error(f"--only {unknown[0]!r}: choose from {', '.join(names())}")

    def interrupt(number: int, frame: object) -> None:
        ignore_stop_signals()
        complain("interrupted; removing what was made")
        raise Interrupted(number)

    for number in STOP_SIGNALS:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, interrupt)
    try:
        if arguments.deployed:
            from sandmesh_checks.verify.deployed import verify_deployment

            sites = arguments.allowed_site, arguments.blocked_site
            verify_deployment(arguments.worker, *sites, arguments.only, report)
        else:
            from sandmesh_checks.verify.on_host import verify_host

            verify_host(arguments.folder.resolve(), arguments.only, report)
    except StartupError as error:
        report.errors += error.args
    except (Failure, OSError, subprocess.SubprocessError, sandmesh.SandmeshError) as error:
        report.errors.append(str(error))


def _site(text: str) -> str:
    from sandmesh_checks.verify.boundaries.named_sites import parse_site

    try:
        return parse_site(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="sandmesh verify",
        allow_abbrev=False,
        description="Check the VM, network, authority and lifecycle boundaries: with this host's"
        " driver, in a temporary stack and an isolated network; or on an existing deployment.",
    )
    add = parser.add_argument
    add("--json", action="store_true", help="print JSON")
    add(
        "--only",
        action="append",
        default=[],
        type=str.lower,
        metavar="NAME",
        help="only this boundary or check; may be repeated",
    )
    add(
        "--folder",
        type=Path,
        default=Path("/var/tmp"),
        help="where the temporary stack keeps its files (default: %(default)s)",
    )
    add = parser.add_argument_group("an existing deployment").add_argument
    add("--deployed", action="store_true", help="use the public API, as the operator who logged in")
    add("--worker", action="append", default=[], help="an id or host name; by default, all")
    add("--allowed-site", type=_site, metavar="URL", help="a static page on a test site of yours")
    add(
        "--blocked-site",
        action="append",
        default=[],
        type=_site,
        metavar="URL",
        help="another; give one at the allowed site's address, and one elsewhere",
    )
    return parser
