"""Which guests are paused as a disk runs low, and how much a volume keeps ready."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh_worker import limits
from sandmesh_worker.vm.pressure import Demand, Pressure, Room, seconds_to_next_look, wanted_slack

MIB, GIB = 1 << 20, 1 << 30
BASE = 512 * MIB


class ModelDisk:
    """A disk whose guests write only while `Pressure` lets them. It begins just short."""

    def __init__(self, guests):
        self.guests = set(guests)
        self.written = Counter()
        self.pressure = Pressure(self.written.__getitem__)
        room = Room(
            0, 0, 0, BASE, Demand(memory_bytes=(memory := len(self.guests) * 128 * MIB)), memory
        )
        self.room = room
        self.set_free(room.reserve - 1)

    def set_free(self, size):
        self.room = replace(self.room, writable=size)
        self.held = self.pressure.review(self.room, self.guests)

    def write(self, sizes, *, in_place=()):
        """What each guest tries to write between two looks."""
        sizes = {guest: size for guest, size in sizes.items() if guest not in self.held}
        self.written.update(sizes)
        self.set_free(self.room.free - sum(sizes[each] for each in sizes if each not in in_place))

    @property
    def can_suspend_all(self):
        return self.room.free >= BASE + self.room.demand.memory_bytes


@pytest.mark.parametrize(
    ("fillers", "step"), [(1, 20 * MIB), (4, 20 * MIB), (1, 64 << 10), (40, 64 << 10)]
)
def test_fillers_are_paused_however_slow_or_many_and_a_light_writer_is_not(fillers, step):
    disk = ModelDisk([*range(fillers), "light"])
    for _ in range(1000):
        disk.write(dict.fromkeys(range(fillers), step) | {"light": 512})
    assert disk.held == set(range(fillers))
    assert disk.can_suspend_all


@given(st.lists(st.tuples(st.integers(0, 29), st.integers(0, 40), st.booleans()), max_size=200))
def test_no_order_of_writes_and_restarts_takes_the_room_for_suspends(moves):
    disk, vms = ModelDisk((box, 0) for box in range(30)), Counter()
    for box, mib, restart in moves:
        for _ in range(mib):
            disk.write({(box, vms[box]): MIB})
        if restart and (box, vms[box]) not in disk.held:
            disk.guests ^= {(box, vms[box]), (box, vms[box] + 1)}
            vms[box] += 1
            disk.write({})
    # Each VM may get one last write in.
    last_writes = (len(disk.held) + 1) * MIB
    assert disk.room.free >= BASE + disk.room.demand.memory_bytes - last_writes


def test_a_guest_is_charged_neither_for_rewriting_its_blocks_nor_for_another_program():
    disk = ModelDisk(["database", "light"])
    for _ in range(100):
        disk.write({"database": 100 * MIB}, in_place=["database"])
    disk.write({"light": 2 * MIB})
    disk.written["light"] += MIB
    disk.set_free(disk.room.floor)
    assert disk.held == set()


def test_at_the_floor_all_are_paused_and_only_growers_wait_for_the_whole_reserve():
    disk = ModelDisk(["filler", "idle"])
    disk.write({"filler": 100 * MIB})
    room = disk.room
    for free, held in [
        (room.floor - 1, {"filler", "idle"}),
        (room.floor + 1, {"filler", "idle"}),
        (BASE, {"filler"}),
        (room.reserve + 1, {"filler"}),
        (room.reserve + room.allowance, set()),
    ]:
        disk.set_free(free)
        assert disk.held == held


def test_a_volume_that_has_not_grown_in_time_is_short_though_its_host_is_not():
    disk = ModelDisk(["filler", "idle"])
    disk.room = replace(disk.room, obtainable=100 * GIB)
    disk.set_free(BASE - 1)
    disk.written["filler"] += 100 * MIB
    disk.set_free(BASE - 100 * MIB)
    assert disk.held == {"filler"}


def test_idle_sandboxes_memory_limits_admission_but_holds_nobody():
    disk = ModelDisk(range(178))
    disk.room = replace(disk.room, demand=Demand(0, 178 * 512 * MIB), memory_in_use=4 * GIB)
    disk.set_free(90 * GIB)
    for _ in range(70):
        disk.write({0: GIB})
    assert (disk.held, disk.room.admissible < 0 < disk.room.spare) == (set(), True)


sizes = st.integers(0, 1 << 42)
rooms = st.builds(
    Room, sizes, sizes, st.just(0), st.just(BASE), st.builds(Demand, sizes, sizes), sizes
)


@given(rooms)
def test_the_slack_ends_a_hold_if_the_host_can_and_leaves_the_host_half_otherwise(room):
    slack = wanted_slack(room)
    kept = room.reserve + 2 * room.allowance
    assert slack <= max(kept, room.free // 2)
    unwatched = wanted_slack(room, unwatched=True)
    assert slack <= unwatched <= min(max(kept, room.free // 2), 26 * GIB)
    if room.demand.memory_bytes <= limits.MAX_SLACK_BYTES:
        assert replace(room, writable=slack, obtainable=0).margin > room.allowance


@given(rooms, st.integers(1, 1 << 38))
def test_guests_cannot_reach_the_floor_between_two_looks_unless_those_are_the_closest(room, rate):
    seconds = seconds_to_next_look(room, rate)
    assert seconds == limits.DISK_LOOK_SECONDS[0] or room.writable - seconds * rate > room.floor
