"""Benchmarks parking and forking a sandbox that has done some work, beside an empty one."""

import asyncio
from dataclasses import dataclass

from sandmesh import AsyncSandbox
from sandmesh_bench import workloads
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.rig import UNPOOLED, Rig, first_output
from sandmesh_bench.room import used_mib

CHILDREN = 3


@dataclass
class _Cycles:
    """One sandbox's samples. Its first suspend is apart, since that saves all its work."""

    box: AsyncSandbox
    first: Series
    suspend: Series
    wake: Series
    fork: Series
    room: Series

    @classmethod
    def of(cls, box: AsyncSandbox, what: str) -> "_Cycles":
        verbs = ("First suspend", "Later suspend", "Wake to first output", f"Fork {CHILDREN}")
        first, suspend, wake, fork = (Series(f"{verb}, {what}") for verb in verbs)
        room = Series(f"Disk for {CHILDREN} children, {what}", "MiB")
        return cls(box, first, suspend, wake, fork, room)

    async def park(self, rig: Rig) -> None:
        await rig.wait_until_idle()
        with rig.timing() as laps:
            await self.box.suspend()
            laps.lap("suspend")
        (self.suspend if self.first.samples else self.first).add_laps(laps)
        await rig.wait_until_idle()
        with rig.timing() as laps:
            await first_output(self.box, laps)
        self.wake.add(laps.total, laps.stages | rig.start_of(self.box).stages)

    async def branch(self, rig: Rig) -> None:
        # The two that the sandboxes woke from.
        await rig.wait_for_snapshots(2)
        await rig.wait_until_idle()
        before = used_mib(rig.stack)
        with rig.timing() as laps:
            children = await self.box.fork(CHILDREN)
            laps.lap("fork")
            await asyncio.gather(*(first_output(child, Laps()) for child in children))
            laps.lap("all answer")
        self.fork.add(laps.total, laps.stages | rig.start_of(children[-1]).stages)
        self.room.add(used_mib(rig.stack) - before)
        await asyncio.gather(*(child.delete() for child in children))


async def working(rig: Rig) -> list[Row]:
    data_mib = rig.plan.data_mib
    disk_mib = max(UNPOOLED["disk_mib"], data_mib * 5 // 4)
    async with (
        await rig.create(disk_mib=disk_mib) as idle,
        await rig.create(disk_mib=disk_mib) as busy,
    ):
        await first_output(idle, Laps())
        await workloads.write_file(busy, "data", data_mib)
        await workloads.run_commands(busy)
        empty = _Cycles.of(idle, "empty")
        full = _Cycles.of(busy, f"{data_mib} MiB and {workloads.COMMANDS} commands")
        for _ in range(1 + 2 * rig.plan.long_rounds):
            for cycles in (empty, full):
                await cycles.park(rig)
        for _ in range(2 * rig.plan.long_rounds):
            for cycles in (empty, full):
                await cycles.branch(rig)
    rows = [
        _beside(f"working-{name}", getattr(full, name), getattr(empty, name))
        for name in ("first", "suspend", "wake", "fork")
    ]
    target = Target("the disk in MiB", full.room.median, 300)
    return [*rows, Row("working-room", full.room, [empty.room], targets=[target])]


async def memory_in_use(rig: Rig) -> list[Row]:
    async with await rig.create(**UNPOOLED) as idle, await rig.create(**UNPOOLED) as busy:
        await workloads.hold_memory(busy)
        empty = _Cycles.of(idle, "empty")
        full = _Cycles.of(busy, f"{workloads.MEMORY_MIB} MiB of memory in use")
        for _ in range(1 + 2 * rig.plan.long_rounds):
            for cycles in (empty, full):
                await cycles.park(rig)
    return [_beside("memory", full.suspend, empty.suspend)]


def _beside(name: str, measured: Series, empty: Series) -> Row:
    target = Target("the ratio to the empty one's", measured.median / empty.median, 1.5)
    return Row(name, measured, [empty], targets=[target])
