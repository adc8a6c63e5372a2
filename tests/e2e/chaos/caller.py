"""Makes random requests, one at a time, and knows what each must lead to."""

import contextlib
import random
from collections.abc import Callable

from sandmesh import CapacityError, Client, NotFoundError, SandmeshError
from sandmesh_checks.harness.waiting import wait_until
from tests.e2e.chaos.faults import LABELS, Faults
from tests.e2e.chaos.model import UNKNOWN, Lost, Tracked
from tests.e2e.chaos.tally import Tally

MOST_SANDBOXES = 3
MOST_SNAPSHOTS = 2
FILE_NAMES = "abcd"


class Caller:
    def __init__(
        self, name: str, client: Client, chance: random.Random, faults: Faults, tally: Tally
    ) -> None:
        self.boxes: list[Tracked] = []
        self._labels = LABELS | {"caller": name}
        self._client = client
        self._chance = chance
        self._faults = faults
        self._tally = tally
        self._snapshots: dict[str, Tracked] = {}
        # A step that failed may have left a sandbox or a snapshot that nobody was told of.
        self._may_have_strays = False

    def run(self) -> None:
        while not self._tally.over:
            tracked = self._chance.choice(self.boxes) if self.boxes else None
            verb = self._chance.choice(self._verbs(tracked))
            self._operate(verb, tracked)
            with self._tally.progress:
                self._tally.operations[verb] += 1
                self._tally.progress.notify()

    def check_all(self) -> None:
        """For the end, when no fault excuses anything."""
        for tracked in list(self.boxes):
            self._operate("delete", tracked)
        while self._snapshots and not self._tally.problems:
            self._operate("restore", None)
            for tracked in list(self.boxes):
                self._operate("delete", tracked)

    def _verbs(self, tracked: Tracked | None) -> list[str]:
        if tracked is None:
            return ["create"]
        verbs = ["delete", "set policy", "remove", "write and sync", "write", "write", "run", "run"]
        verbs += ["suspend"] * 4
        verbs += ["pause"] * 2 if tracked.state == "running" else ["wake"] * 6
        verbs += ["snapshot"] * (len(self._snapshots) < MOST_SNAPSHOTS)
        if len(self.boxes) < MOST_SANDBOXES:
            verbs += ["create", "create", "fork", "fork", *["restore"] * len(self._snapshots)]
        return verbs

    def _operate(self, verb: str, tracked: Tracked | None) -> None:
        if self._may_have_strays:
            self._attempt("sweep", None, self._sweep)
        if verb in ("create", "restore"):
            tracked = None
        before = list(self.boxes)
        self._attempt(verb, tracked, lambda: self._apply(verb, tracked))
        for new in [each for each in self.boxes if each not in before]:
            self._attempt(f"use after {verb}", new, new.count_on)

    def _attempt(self, what: str, tracked: Tracked | None, step: Callable[[], None]) -> None:
        """Takes a step, after restarting a sandbox that has crashed, and judges any failure."""
        faults, box_id = self._faults, tracked.box.id if tracked else ""
        with faults.calm():
            crashes, cuts, fills = faults.crashes(box_id), faults.crashes(""), faults.fills_ended
        known = list(self.boxes)
        try:
            if tracked:
                self._recover(tracked, crashes)
            step()
            if tracked in self.boxes:
                self._check_state(tracked)
        except (SandmeshError, AssertionError) as error:
            self._may_have_strays = True
            if faults.crashes(box_id) != crashes and not isinstance(error, Lost):
                self._tally.excused["a crash"] += 1
                if tracked:
                    tracked.state = UNKNOWN
            elif _lacks_room(error) and faults.fills_begun != fills:
                self._tally.excused["a full disk"] += 1
                if tracked and tracked.state != UNKNOWN:
                    tracked.state = _state_of(tracked)
            else:
                self._tally.add_problem(f"{what} {box_id}: {error!r}")
                self.boxes = [each for each in self.boxes if each is not tracked]
        if tracked:
            tracked.crashes_before, tracked.crashes_after = crashes, faults.crashes(box_id)
        for new in [each for each in self.boxes if each not in known]:
            new.crashes_before, new.crashes_after = cuts, faults.crashes("")

    def _recover(self, tracked: Tracked, crashes: int) -> None:
        was_hit = crashes != tracked.crashes_before and tracked.state != "suspended"
        if was_hit and tracked.state != UNKNOWN and tracked.crashes_after == tracked.crashes_before:
            # It had a VM, and no operation.
            wait_until(lambda: tracked.box.state == "failed", "it to fail", interval=0.2)
        if was_hit or tracked.state == UNKNOWN:
            tracked.restart()

    def _check_state(self, tracked: Tracked) -> None:
        if (state := _state_of(tracked)) != tracked.state:
            kind = Lost if tracked.state == "suspended" else AssertionError
            raise kind(f"it is {state}, and not {tracked.state}: {tracked.box.info.failure}")

    def _apply(self, verb: str, tracked: Tracked | None) -> None:
        chance, name = self._chance, self._chance.choice(FILE_NAMES)
        match verb:
            case "create":
                self.boxes.append(Tracked(self._client.create(labels=self._labels)))
            case "restore":
                snapshot_id = chance.choice(sorted(self._snapshots))
                box = self._client.create(snapshot=snapshot_id, labels=self._labels)
                self.boxes.append(self._snapshots.pop(snapshot_id).copied_into(box))
                self._client.snapshots.delete(snapshot_id)
            case "pause" if tracked.state == "running":
                tracked.box.pause()
                tracked.state = "paused"
            case "suspend":
                tracked.box.suspend()
                tracked.state = "suspended"
            case "wake":
                tracked.box.wake()
                tracked.count_on()
            case "run":
                tracked.run()
            case "write":
                tracked.write(name, chance.randbytes(chance.randrange(200_000)))
            case "remove":
                tracked.remove(name)
            case "write and sync":
                tracked.write_and_sync(name, chance.randbytes(8).hex(), chance.randrange(20_000))
            case "set policy":
                tracked.box.set_policy(allow=[f"host{chance.randrange(100)}.example"])
            case "fork":
                self.boxes.append(tracked.copied_into(tracked.box.fork()[0]))
            case "snapshot":
                self._snapshots[tracked.box.snapshot().id] = tracked.frozen()
            case "delete":
                tracked.check()
                self.boxes.remove(tracked)
                tracked.box.delete()
                assert tracked.box.state == "deleted"

    def _sweep(self) -> None:
        client, wanted = self._client, {tracked.box.id for tracked in self.boxes}
        for box in client.list(labels=self._labels):
            if box.id not in wanted:
                with contextlib.suppress(NotFoundError):
                    box.delete()
        for snapshot in client.snapshots.list(labels=self._labels):
            if snapshot.id not in self._snapshots:
                client.snapshots.delete(snapshot.id)
        self._may_have_strays = False


def _lacks_room(error: Exception) -> bool:
    return isinstance(error, CapacityError) and error.reason == "DISK_FULL"


def _state_of(tracked: Tracked) -> str:
    info = tracked.box.refresh()
    return "running" if info.pause_cause == "disk_full" else info.state
