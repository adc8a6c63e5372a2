import argparse
import sys
import time

from sandmesh_bench.machine import hardware
from sandmesh_checks.harness.isolation import isolate_network
from tests.e2e import chaos
from tests.e2e.chaos.run import DISK_SIZE, run_chaos
from tests.support.host_disk import stack_on_own_disk


def main() -> int:
    parser = argparse.ArgumentParser(
        description=chaos.__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--operations", type=int, default=1000)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    isolate_network()
    began = time.monotonic()
    with stack_on_own_disk(size=DISK_SIZE) as (stack, disk):
        tally = run_chaos(stack, disk, **vars(options))
        driver = stack.status()["driver"]
        print(f"{driver['name']} {driver['version']} on {hardware()}, seed {options.seed}")
        for name in ("operations", "kills", "fills", "excused"):
            counts = getattr(tally, name)
            print(f"{counts.total()} {name}: {dict(counts.most_common())}")
        print(f"{len(tally.problems)} problems", *tally.problems, sep="\n")
        if tally.problems:
            print(stack.log_tails())
    print(f"No process, mount or loop device is left, after {time.monotonic() - began:.0f} s")
    return bool(tally.problems)


sys.exit(main())
