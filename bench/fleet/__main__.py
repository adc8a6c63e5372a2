"""What the controller's calls cost with 10,000 sandboxes, against what they cost with 1,000.

Run `sudo .venv/bin/python -m bench.fleet` in a checkout: it needs the tests' PostgreSQL and their
fake workers. The controllers are real processes, and every timed call goes through their gRPC API.
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import sys
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from sandmesh_bench.figures import Row, Series, Target
from sandmesh_bench.machine import hardware
from sandmesh_checks.harness.failure import expect
from sandmesh_checks.harness.isolation import isolate_network
from tests.support.postgres import start_postgres

from .simulation import RARE, WORKERS, Fleet, simulated_fleet

SIZES = (1_000, 10_000)
MAX_RATIO = 2.0
PAGE = 20
LISTS: dict[str, dict[str, list[str]]] = {
    "list": {},
    "list by a common label": {"label": ["team=3"]},
    "list by a rare label": {"label": ["rare=yes"]},
    "list by a common state": {"state": ["STATE_RUNNING"]},
    "list by a rare state": {"state": ["STATE_PAUSED"]},
    "list by label and state": {"label": ["rare=yes"], "state": ["STATE_RUNNING"]},
}
# Enough to keep every lease.
REPORTS_IN_A_ROUND = 10
WARMING_ROUNDS = 5
COPIES = 500
CALLERS = 16

Times = dict[str, list[float]]


async def _timed(times: Times, name: str, call: Awaitable[Any]) -> Any:
    began = time.perf_counter()
    answer = await call
    times.setdefault(name, []).append((time.perf_counter() - began) * 1000)
    return answer


async def _call(fleet: Fleet, name: str, times: Times, chance: random.Random) -> None:
    api = fleet.api
    if name == "get":
        await _timed(times, name, api.GetSandbox(sandbox_id=chance.choice(fleet.ids)))
    elif name == "placement":
        placed = await _timed(times, name, api.CreateSandbox(sandbox={"labels": {"team": "0"}}))
        await api.do("delete", (await api.result(placed)).id)
    else:
        page = await _timed(times, name, api.ListSandboxes(page_size=PAGE, **LISTS[name]))
        expect(len(page.sandboxes) == PAGE, f"{name} gave {len(page.sandboxes)} sandboxes")


async def _compare(fleets: list[Fleet], rounds: int) -> list[Row]:
    """One call at a time, and the fleets in turn, so that what else the machine does hits both."""
    times: list[Times] = [{} for _ in fleets]
    chance, reporters = random.Random(1), itertools.cycle(range(WORKERS))
    for number in range(WARMING_ROUNDS + rounds):
        turns = [
            (fleet, own if number >= WARMING_ROUNDS else {})
            for fleet, own in zip(fleets, times, strict=True)
        ]
        for index in itertools.islice(reporters, REPORTS_IN_A_ROUND):
            for fleet, own in turns:
                await _timed(own, "report", fleet.api.Report(fleet.workers[index].make_report()))
        for name in ("get", *LISTS, "placement"):
            for fleet, own in chance.sample(turns, len(turns)):
                await _call(fleet, name, own, chance)
    rows = []
    for name in times[0]:
        few, many = (
            Series(f"{name}, {size:,} sandboxes", samples=own[name])
            for size, own in zip(SIZES, times, strict=True)
        )
        # A report names each of its worker's sandboxes, so it grows with those.
        targets = [Target("the ratio of medians", many.median / few.median, MAX_RATIO)]
        rows.append(Row(name, many, [few], targets=[] if name == "report" else targets))
    return rows


async def _copy_a_snapshot(fleet: Fleet, period: float) -> Row:
    api, times = fleet.api, Times()
    turns = asyncio.Semaphore(CALLERS)

    async def copy(snapshot_id: str) -> str:
        async with turns:
            return str(await _timed(times, "copy", api.create(snapshot=snapshot_id)))

    await fleet.report()
    async with fleet.reporting(period):
        origin = {"sandbox_id": await api.create()}
        snapshot = await api.result(api.CreateSnapshot(snapshot=origin))
        began = time.perf_counter()
        copies = set(await asyncio.gather(*(copy(snapshot.id) for _ in range(COPIES))))
        seconds = time.perf_counter() - began
    shares = [share for worker in fleet.workers if (share := len(worker.vms() & copies))]
    return Row(
        "copies",
        Series(f"create from one snapshot to ready, {CALLERS} at once", samples=times["copy"]),
        targets=[Target("the number that run", sum(shares), COPIES, at_least=True)],
        facts={
            "seconds for all": seconds,
            "workers that got some": len(shares),
            "the most on one worker": max(shares),
        },
    )


async def _measure(postgres: Any, folder: Path, rounds: int, period: float) -> list[Row]:
    async with contextlib.AsyncExitStack() as undo:
        fleets = [
            await undo.enter_async_context(simulated_fleet(postgres, folder / str(size), size))
            for size in SIZES
        ]
        rows = await _compare(fleets, rounds)
        print(*rows, sep="\n", flush=True)
        rows.append(await _copy_a_snapshot(fleets[-1], period))
        print(rows[-1])
        return rows


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument(
        "--report-seconds",
        type=float,
        default=2.0,
        help="between a worker's reports, while copying",
    )
    given = parser.parse_args()
    rounds = given.rounds
    if rounds < 1:
        parser.error("--rounds must be at least 1")
    isolate_network()
    print(f"{WORKERS} fake workers, pages of {PAGE}, {RARE} of each rare kind, {hardware()}")
    with start_postgres(fsync="on") as postgres, tempfile.TemporaryDirectory() as folder:
        rows = asyncio.run(_measure(postgres, Path(folder), rounds, given.report_seconds))
    return 0 if all(target.met for row in rows for target in row.targets) else 1


if __name__ == "__main__":
    sys.exit(main())
