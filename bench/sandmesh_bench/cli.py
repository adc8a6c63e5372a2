"""The command line of `sandmesh bench`. It isolates the network before gRPC is imported."""

import argparse
import os
import signal
import sys
from collections.abc import Callable

from sandmesh_bench.catalog import BENCHMARKS, USUAL
from sandmesh_bench.plan import Plan

EXIT_FAILURE = 1
EXIT_INTERRUPTED = 130


def main(argv: list[str]) -> int:
    arguments = _parser().parse_args(argv[1:])
    if sys.platform != "linux" or os.geteuid():
        print("sandmesh: `bench` starts VMs, so it needs root on Linux", file=sys.stderr)
        return EXIT_FAILURE
    from sandmesh_checks.harness.isolation import isolate_network

    # So that a run which is told to stop removes its stack.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    plan = Plan(arguments.rounds, arguments.sandboxes, arguments.stream_mib, arguments.data_mib)
    names = [name for name in BENCHMARKS if name in (arguments.only or USUAL)]
    try:
        isolate_network()
        from sandmesh_bench.run import run

        return 0 if run(plan, names, as_json=arguments.json) else EXIT_FAILURE
    except OSError as error:
        print(f"sandmesh: {error}", file=sys.stderr)
        return EXIT_FAILURE
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED


def _parser() -> argparse.ArgumentParser:
    listing = "\n".join(f"  {name:<10}{what}" for name, (_, _, what) in BENCHMARKS.items())
    parser = argparse.ArgumentParser(
        prog="sandmesh bench",
        allow_abbrev=False,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        description="Time Sandmesh beside the bare VM driver, in a temporary stack that has no\n"
        "route out. A missed target is reported; only a row that cannot be measured fails.",
        epilog=f"benchmarks:\n{listing}",
    )
    usual = Plan()
    parser.add_argument(
        "--only", type=_names, action="extend", metavar="NAME,...", help="run only these"
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with every sample")
    for option, default, most, meaning in (
        ("--rounds", usual.rounds, 10_000, "samples of each row; slow rows take a seventh"),
        ("--sandboxes", usual.sandboxes, 900, "how many idle; half that at once; a tenth forked"),
        ("--stream-mib", usual.stream_mib, 64, "the size of each stream"),
        ("--data-mib", usual.data_mib, 51_200, "the data on a working sandbox's disk"),
    ):
        parser.add_argument(
            option, type=_count(most), default=default, metavar="N", help=f"{meaning} ({default})"
        )
    return parser


def _names(text: str) -> list[str]:
    names = text.lower().replace(",", " ").split()
    for name in names or [""]:
        if name not in BENCHMARKS:
            raise argparse.ArgumentTypeError(f"{name!r} is not one of {', '.join(BENCHMARKS)}")
    return names


def _count(most: int) -> Callable[[str], int]:
    def read(text: str) -> int:
        if not (text.isascii() and text.isdecimal() and len(text) < 10 and 1 <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"must be a whole number from 1 to {most}")
        return int(text)

    return read
