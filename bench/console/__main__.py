"""The console's first page with 5,000 sandboxes, and its stalls in 50 MiB of output.

Run `sudo .venv/bin/python -m bench.console` in a checkout where the console is built. It starts a
stack of its own, and drives the tests' Chromium.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

from sandmesh import Client
from sandmesh_bench.figures import Row
from sandmesh_bench.machine import hardware
from sandmesh_checks.harness.isolation import isolate_network
from sandmesh_checks.harness.stack import start_stack
from tests.console.browsing import Profile, chromium

from . import flood, listing


def _rows(given: argparse.Namespace) -> Iterator[Row]:
    with (
        start_stack() as stack,
        Client(url=stack.url, api_key=stack.api_key) as client,
        chromium() as browser,
        contextlib.closing(Profile(browser, stack.url, stack.data_url)) as profile,
    ):
        if given.only != "flood":
            with profile.enter(client) as page:
                yield listing.measure(stack, client, page, given.loads)
        if given.only != "list":
            yield from flood.measure(stack, client, profile.enter(client), given.floods)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench.console", description=__doc__)
    parser.add_argument("--only", choices=["list", "flood"])
    parser.add_argument("--loads", type=int, default=7, help="page loads in each of a size's turns")
    parser.add_argument("--floods", type=int, default=3, help="floods of each kind")
    given = parser.parse_args()
    isolate_network()
    print(hardware(), f"load {os.getloadavg()[0]:.1f}", flush=True)
    met = True
    for row in _rows(given):
        print(row, flush=True)
        met &= all(target.met for target in row.targets)
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
