"""Spreads the faults evenly among the callers' operations."""

import itertools
import random
import time
from concurrent.futures import Future
from dataclasses import dataclass

from tests.e2e.chaos.caller import Caller
from tests.e2e.chaos.faults import Faults
from tests.e2e.chaos.tally import Tally

# Of each ten kills, these two meet a full disk.
FULL_DURING = (4, 5)
# An operation may be waiting for room, and so not end until the disk is emptied.
FULL_WAIT_SECONDS = 8


@dataclass
class Schedule:
    faults: Faults
    tally: Tally
    chance: random.Random
    callers: list[Caller]
    running: list[Future[None]]

    def run(self, operations: int, kills: int) -> None:
        """Returns after that many kills, and at least that many operations."""
        faults, tally, chance = self.faults, self.tally, self.chance
        fills, victims = itertools.cycle(faults.fills), []
        while (number := tally.kills.total()) < kills:
            if number % 10 not in FULL_DURING:
                self._make_room()
            elif faults.fills and not faults.is_full:
                tally.fills[how := next(fills)] += 1
                with tally.judging(f"filling the disk {how}"):
                    faults.fill(how)
            # Into the middle of whatever came next.
            time.sleep(chance.uniform(0, 0.3))
            victims = victims or chance.sample(faults.victims, len(faults.victims))
            boxes = [tracked.box for caller in self.callers for tracked in list(caller.boxes)]
            random.Random(number).shuffle(boxes)
            if faults.kill(victim := victims.pop(), boxes):
                tally.kills[victim] += 1
            self._wait_for(tally.operations.total() + operations // kills)
        self._make_room()
        self._wait_for(operations)

    def _make_room(self) -> None:
        if self.faults.is_full:
            with self.tally.judging("emptying the disk"):
                self.faults.make_room()

    def _wait_for(self, operations: int) -> None:
        deadline = time.monotonic() + FULL_WAIT_SECONDS
        with self.tally.progress:
            while self.tally.operations.total() < operations:
                waited_enough = self.faults.is_full and time.monotonic() > deadline
                if waited_enough or any(each.done() for each in self.running):
                    return
                self.tally.progress.wait(1)
