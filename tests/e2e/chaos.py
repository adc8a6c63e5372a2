"""Lifecycle operations on real VMs, while every service and both Envoys are killed with -9.

    sudo .venv/bin/python -m tests.e2e.chaos [--seed N] [--operations N] [--kills N]

Each sandbox holds a counter in a process's memory, and counts its commands in a file. Any operation
that fails, any count that is lost or repeated, any operation left open and anything left on the
host is a problem.
"""

import argparse
import collections
import os
import random
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from sandmesh import Client, SandmeshError
from sandmesh_bench.machine import hardware
from sandmesh_checks.harness.counter import Counter
from sandmesh_checks.harness.isolation import isolate_network
from sandmesh_checks.harness.stack import SERVICES, Stack, start_stack
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.holdings import holdings, wait_for_holdings

ENVOYS = {"the gateway's Envoy": "gateway", "the egress Envoy": "egress"}
CALLERS = 2
MOST_SANDBOXES_EACH = 3
LABELS = {"suite": "chaos"}


@dataclass
class Tally:
    operations: collections.Counter[str] = field(default_factory=collections.Counter)
    kills: collections.Counter[str] = field(default_factory=collections.Counter)
    problems: list[str] = field(default_factory=list)
    progress: threading.Condition = field(default_factory=threading.Condition)


@dataclass
class Tracked:
    counter: Counter
    count: int = 0
    runs: int = 0
    state: str = "running"

    def copied_into(self, box) -> "Tracked":
        return Tracked(self.counter.copied_into(box), self.count, self.runs)

    def run(self) -> None:
        """A command that lasts long enough for kills to land in it."""
        self.runs += 1
        self.state = "running"
        seen = self.counter.box.run("echo >> ~/runs; echo began; sleep 0.3; wc -l < ~/runs").text
        if seen != f"began\n{self.runs}\n":
            raise AssertionError(f"command {self.runs} printed {seen!r}")

    def count_on(self) -> None:
        self.count += 1
        self.state = "running"
        if (seen := self.counter.next()) != self.count:
            raise AssertionError(f"counted {seen}, and not {self.count}")


class Caller:
    """Makes random requests, one at a time, and knows what each must lead to."""

    def __init__(self, client: Client, chance: random.Random, tally: Tally) -> None:
        self._client = client
        self._chance = chance
        self._tally = tally
        self._boxes: list[Tracked] = []

    def run(self, operations: int) -> None:
        for _ in range(operations):
            box = self._chance.choice(self._boxes) if self._boxes else None
            verb = self._chance.choice(self._verbs(box))
            try:
                self._apply(verb, box)
            except (SandmeshError, AssertionError) as error:
                self._tally.problems.append(f"{verb} {box and box.counter.box.id}: {error!r}")
                self._boxes = [other for other in self._boxes if other is not box]
            with self._tally.progress:
                self._tally.operations[verb] += 1
                self._tally.progress.notify()
        for box in self._boxes:
            self._check(box)

    def _verbs(self, box: Tracked | None) -> list[str]:
        if box is None:
            return ["create"]
        verbs = ["delete", "set policy", "suspend", "suspend", "suspend", "run", "run", "run"]
        verbs += ["pause"] * 2 if box.state == "running" else ["wake"] * 6
        if len(self._boxes) < MOST_SANDBOXES_EACH:
            verbs += ["create", "fork", "fork", "snapshot"]
        return verbs

    def _apply(self, verb: str, tracked: Tracked | None) -> None:
        if tracked is None or verb == "create":
            self._add(Tracked(Counter.start(self._client.create(labels=LABELS))))
            return
        box = tracked.counter.box
        match verb:
            case "pause":
                box.pause()
                tracked.state = "paused"
            case "suspend":
                box.suspend()
                tracked.state = "suspended"
            case "wake":
                box.wake()
                tracked.count_on()
            case "run":
                tracked.run()
            case "set policy":
                box.set_policy(allow=[f"host{self._chance.randrange(100)}.example"])
            case "fork":
                self._add(tracked.copied_into(box.fork()[0]))
            case "snapshot":
                snapshot = box.snapshot()
                copy = self._client.create(snapshot=snapshot.id, labels=LABELS)
                self._client.snapshots.delete(snapshot.id)
                self._add(tracked.copied_into(copy))
            case "delete":
                self._check(tracked)
                self._boxes.remove(tracked)
                box.delete()
                tracked.state = "deleted"
        if (state := box.state) != tracked.state:
            raise AssertionError(f"it is {state}, and not {tracked.state}")

    def _add(self, tracked: Tracked) -> None:
        self._boxes.append(tracked)
        tracked.count_on()

    def _check(self, tracked: Tracked) -> None:
        tracked.count_on()
        tracked.run()
        if (seen := tracked.counter.on_disk()) != list(range(1, tracked.count + 1)):
            raise AssertionError(f"its disk has {seen} after counting to {tracked.count}")


def _envoy_of(stack: Stack, service: str) -> int | None:
    for children in Path(f"/proc/{stack.pid(service)}/task").glob("*/children"):
        try:
            for child in children.read_text().split():
                if b"--config-path" in Path(f"/proc/{child}/cmdline").read_bytes():
                    return int(child)
        except OSError:
            continue
    return None


def _kill(stack: Stack, victim: str) -> None:
    if victim in ENVOYS:
        os.kill(wait_until(lambda: _envoy_of(stack, ENVOYS[victim]), victim), signal.SIGKILL)
    else:
        stack.kill(victim)


def run_chaos(stack: Stack, *, seed: int, operations: int, kills: int) -> Tally:
    """The seed fixes the requests and the victims. Where each kill lands is up to the scheduler."""
    chance, tally, before = random.Random(seed), Tally(), holdings(stack)
    victims: list[str] = []
    while len(victims) < kills:
        victims += chance.sample([*SERVICES, *ENVOYS], len(SERVICES) + len(ENVOYS))
    each = -(-operations // CALLERS)
    with (
        Client(url=stack.url, api_key=stack.api_key, retry_timeout=120) as client,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        callers = [Caller(client, random.Random(chance.random()), tally) for _ in range(CALLERS)]
        running = [pool.submit(caller.run, each) for caller in callers]
        for number, victim in enumerate(victims[:kills]):
            with tally.progress:
                while tally.operations.total() < number * operations // kills and not all(
                    future.done() for future in running
                ):
                    tally.progress.wait(1)
            # Into the middle of whatever came next.
            time.sleep(chance.uniform(0, 0.3))
            _kill(stack, victim)
            tally.kills[victim] += 1
        for future in running:
            future.result()
        stack.wait_healthy()
        client.purge(labels=LABELS)
        try:
            wait_until(lambda: not client.operations.list(open_only=True), "every operation to end")
            wait_for_holdings(stack, before)
        except AssertionError as error:
            tally.problems.append(str(error))
    return tally


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--operations", type=int, default=320)
    parser.add_argument("--kills", type=int, default=42)
    options = parser.parse_args()
    isolate_network()
    with start_stack() as stack:
        tally = run_chaos(stack, **vars(options))
        driver = stack.status()["driver"]
        print(f"{driver['name']} {driver['version']} on {hardware()}, seed {options.seed}")
        for name, counts in (("operations", tally.operations), ("kills", tally.kills)):
            print(f"{counts.total()} {name}: {dict(counts.most_common())}")
        print(f"{len(tally.problems)} problems", *tally.problems, sep="\n")
        if tally.problems:
            print(stack.log_tails())
    return bool(tally.problems)


if __name__ == "__main__":
    sys.exit(main())
