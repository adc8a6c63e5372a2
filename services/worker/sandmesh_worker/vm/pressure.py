"""Decides how much disk to keep ready for guests, and which of them to pause as it runs low.

Guests' disks are sparse, so together they can ask for more than the host has, and a VMM can only
pass that on as an I/O error. So the worker keeps a reserve, and pauses a guest before it is gone.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

from sandmesh_worker import limits

Guest = TypeVar("Guest", bound=Hashable)


@dataclass(frozen=True)
class Demand:
    """What the VMs on a worker could come to write."""

    # The sizes of their writable disks.
    disk_bytes: int = 0
    # The memory of those that are sandboxes, which a suspend must be able to save.
    memory_bytes: int = 0


@dataclass(frozen=True)
class Room:
    """One reading of the worker's disk, in bytes."""

    # What can be written now.
    writable: int
    # What the host could give the volume on top of that.
    obtainable: int
    # Set aside for the platform's writes that are under way.
    promised: int
    # `worker_disk_reserve_mib`. No platform write and no growing guest may use it.
    base_reserve: int
    demand: Demand
    # What the sandboxes really use of their memory, as last measured.
    memory_in_use: int

    @property
    def for_suspends(self) -> int:
        """The room that is kept for saving memory. A save is of whole chunks, so it takes more."""
        return min(self.demand.memory_bytes, 2 * self.memory_in_use + limits.MEMORY_GROWTH_BYTES)

    @property
    def admissible(self) -> int:
        """What is spare if every sandbox came to use all of its memory."""
        return self.spare + self.for_suspends - self.demand.memory_bytes

    @property
    def free(self) -> int:
        return self.writable + self.obtainable

    @property
    def allowance(self) -> int:
        """What all guests together may still write once the disk is short."""
        return self.base_reserve // 2

    @property
    def reserve(self) -> int:
        return self.base_reserve + self.allowance + self.for_suspends

    @property
    def floor(self) -> int:
        """With less than this writable, no guest may run."""
        return self.base_reserve // 2

    @property
    def spare(self) -> int:
        """What new work may use. Negative once the reserve is being used."""
        return self.free - self.promised - self.reserve

    @property
    def margin(self) -> int:
        """How far the disk is from short. It also counts a volume that has not grown in time."""
        return min(self.spare, self.writable - self.base_reserve)


def wanted_slack(room: Room, *, unwatched: bool = False) -> int:
    """How much a volume should have writable, and so keep from everything else on the host.

    It is what guests live on while no worker watches them, or after the host has filled. So it
    covers their reserve if it can, and beyond that takes at most half of what is free.
    """
    demand, most = room.demand, limits.MAX_SLACK_BYTES
    # Enough that paused guests can be resumed.
    least = room.base_reserve + 3 * room.allowance + min(room.for_suspends, most)
    for_disks = min(demand.disk_bytes, 2 * most if unwatched else most)
    return max(least, min(least + for_disks, room.free // 2)) + room.promised


def slack_error(room: Room) -> int:
    """By how much more is writable than is wanted. Zero if that is not worth a resize."""
    wanted = wanted_slack(room)
    error = room.writable - wanted
    return error if abs(error) > min(room.allowance // 2, limits.SLACK_TOLERANCE_BYTES) else 0


def seconds_to_next_look(room: Room, bytes_per_second: int) -> float:
    """Half the time in which guests that write at this rate could force a decision."""
    distance = max(room.margin, room.allowance // limits.ALLOWANCE_SHARES)
    seconds = min(distance, room.writable - room.floor) / 2 / max(bytes_per_second, 1)
    shortest, longest = limits.DISK_LOOK_SECONDS
    return min(max(seconds, shortest), longest) if bytes_per_second else longest


class Pressure(Generic[Guest]):
    """Follows one disk from reading to reading, and says which guests must be paused.

    While the disk is short, each loss of room is charged to the guests that wrote meanwhile, so one
    that only rewrites its blocks owes nothing. The charges come out of one allowance, and a guest
    is paused when it has taken more than a share of what is left of that. So neither writing slowly
    nor using many sandboxes gains anything.
    """

    def __init__(self, read_written: Callable[[Guest], int]) -> None:
        self._read_written = read_written
        self._short = self._at_floor = False
        self._growers: set[Guest] = set()
        self._charges: dict[Guest, int] = {}
        # The charges of guests that have been paused, or have ended.
        self._spent = 0
        # What was free, and what each guest had written, when they were last charged.
        self._free = 0
        self._written: dict[Guest, int] = {}

    def inherit(self, guest: Guest) -> None:
        """Takes over a guest that an earlier worker had paused."""
        self._short = True
        self._growers.add(guest)

    def review(self, room: Room, guests: Collection[Guest]) -> set[Guest]:
        """The guests that must not run now."""
        if room.margin >= room.allowance:
            self._short, self._spent = False, 0
            self._growers, self._charges, self._written = set(), {}, {}
        elif room.margin < 0:
            self._short = True
        if self._short:
            self._charge(room, guests)
            self._find_growers(room.allowance)
        self._at_floor = room.writable < (room.floor * 3 // 2 if self._at_floor else room.floor)
        return set(guests) if self._at_floor else set(self._growers)

    def _charge(self, room: Room, guests: Collection[Guest]) -> None:
        self._growers.intersection_update(guests)
        for gone in self._written.keys() - guests:
            del self._written[gone]
            self._spent += self._charges.pop(gone, 0)
        if not self._written:
            self._free = room.free
        for new in set(guests) - self._written.keys():
            self._written[new] = self._read_written(new)
        self._free = max(self._free, room.free)
        if (loss := self._free - room.free) < limits.CHARGE_STEP_BYTES:
            return
        before, self._free = self._written, room.free
        self._written = {guest: self._read_written(guest) for guest in guests}
        wrote = {guest: max(0, self._written[guest] - before[guest]) for guest in guests}
        # What no guest wrote is another program's doing.
        total = max(loss, sum(wrote.values()))
        for guest in wrote.keys() - self._growers:
            self._charges[guest] = self._charges.get(guest, 0) + wrote[guest] * loss // total

    def _find_growers(self, allowance: int) -> None:
        shares = limits.ALLOWANCE_SHARES
        for guest in sorted(self._charges, key=self._charges.__getitem__, reverse=True):
            left = max(0, allowance - self._spent)
            if self._charges[guest] <= max(0, left - sum(self._charges.values())) // shares:
                return
            self._growers.add(guest)
            # What it wrote before it could be stopped is not held against its neighbours.
            self._spent += min(self._charges.pop(guest), left // shares)
