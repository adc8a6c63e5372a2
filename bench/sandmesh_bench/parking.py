"""Benchmarks pauses, suspends, wakes, rollbacks and forks. A command wakes its sandbox."""

import asyncio

from sandmesh_bench import machine
from sandmesh_bench.creates import RESTORE
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.rig import UNPOOLED, Rig, first_output

LARGE_MEMORY_MIB = 4096
# What a wake reads, less the assets: those are links into a cache that other stacks share.
_OWN_FOLDERS = ("snapshots", "bases", "images", "sandboxes")


async def resume(rig: Rig) -> list[Row]:
    measured = Series("Resume from pause to first output")
    agent = Series("the command alone, on the bare agent")
    async with await rig.create() as box, rig.floor.bare() as bare:
        await bare.restore()
        await first_output(box, Laps())
        for _ in range(rig.plan.rounds):
            await box.pause()
            await rig.wait_until_idle()
            agent.add((await bare.first_output()).total)
            with rig.timing() as laps:
                await first_output(box, laps)
            measured.add_laps(laps)
    own = measured.median - agent.median
    return [Row("resume", measured, [agent], own, [Target("the excess in ms", own, 25)])]


async def wake(rig: Rig) -> list[Row]:
    measured = Series("Wake from a local snapshot to first output")
    floor = await _wakes(rig, measured, rig.plan.rounds, cold=False)
    target = Target("the ratio to the floor", measured.median / floor.median, 1.15)
    return [Row("wake", measured, [floor], measured.median - floor.median, [target])]


async def cold_wake(rig: Rig) -> list[Row]:
    measured = Series("Wake to first output, from a cold page cache")
    floor = await _wakes(rig, measured, 2 * rig.plan.long_rounds, cold=True)
    return [Row("cold", measured, [floor], measured.median - floor.median)]


async def rollback(rig: Rig) -> list[Row]:
    """Takes turns with a wake. Each restores a snapshot that its sandbox has just been saved in."""
    measured = Series("Rollback of a running sandbox to first output")
    floor = Series("a wake to first output")
    async with await rig.create(**UNPOOLED) as box:
        await first_output(box, Laps())
        for _ in range(rig.plan.rounds):
            await box.suspend()
            await rig.wait_until_idle()
            with rig.timing() as laps:
                await first_output(box, laps)
            floor.add(laps.total, laps.stages | rig.start_of(box).stages)
            snapshot = await box.snapshot()
            await rig.wait_until_idle()
            with rig.timing() as laps:
                await box.rollback(snapshot)
                laps.lap("rollback")
                await first_output(box, laps)
            measured.add(laps.total, laps.stages | rig.start_of(box).stages)
            await rig.client.snapshots.delete(snapshot.id)
    target = Target("the ratio to a wake", measured.median / floor.median, 1.3)
    return [Row("rollback", measured, [floor], targets=[target])]


async def suspend(rig: Rig) -> list[Row]:
    small = Series("Suspend, 512 MiB")
    large = Series(f"Suspend, {LARGE_MEMORY_MIB} MiB with little in use")
    await rig.warm_up(memory_mib=LARGE_MEMORY_MIB)
    for _ in range(2 * rig.plan.long_rounds):
        for series, shape in ((small, UNPOOLED), (large, {"memory_mib": LARGE_MEMORY_MIB})):
            async with await rig.create(**shape) as box:
                await first_output(box, Laps())
                await rig.wait_until_idle()
                with rig.timing() as laps:
                    await box.suspend()
                    laps.lap("suspend")
                series.add_laps(laps)
    target = Target("the ratio to 512 MiB", large.median / small.median, 2)
    return [Row("suspend", large, [small], targets=[target])]


async def fork(rig: Rig) -> list[Row]:
    count = rig.plan.children
    measured = Series(f"Fork {count} children, all answering")
    floor, together = Series(RESTORE), Series(f"{count} bare restores at once")
    async with await rig.create() as parent:
        await first_output(parent, Laps())
        for _ in range(rig.plan.long_rounds):
            for _ in range(2):
                await rig.wait_until_idle()
                async with rig.floor.bare() as bare:
                    floor.add_laps(await bare.restore())
            together.add((await rig.floor.restore_many(count)).total)
            await rig.wait_until_idle()
            with rig.timing() as laps:
                children = await parent.fork(count)
                laps.lap("fork")
                await asyncio.gather(*(first_output(child, Laps()) for child in children))
                laps.lap("all answer")
            measured.add(laps.total, laps.stages | rig.start_of(children[-1]).stages)
            await asyncio.gather(*(child.delete() for child in children))
    target = Target("the ratio to the floor", measured.median / floor.median, count)
    return [Row("fork", measured, [floor, together], measured.median - together.median, [target])]


async def _wakes(rig: Rig, measured: Series, rounds: int, *, cold: bool) -> Series:
    """Times wakes, and returns their floor.

    It uses a shape that no pooled VM has mapped, since mapped pages cannot be evicted.
    """
    floor = Series(f"{RESTORE}, as cold" if cold else RESTORE)

    async def prepare() -> None:
        await rig.wait_until_idle()
        for name in _OWN_FOLDERS if cold else ():
            machine.evict(rig.stack.home / "worker" / name)

    async with await rig.create(**UNPOOLED) as box:
        await first_output(box, Laps())
        for _ in range(rounds):
            await box.suspend()
            async with rig.floor.bare(**UNPOOLED) as bare:
                await prepare()
                floor.add_laps(await bare.restore())
            await prepare()
            with rig.timing() as laps:
                await first_output(box, laps)
            measured.add(laps.total, laps.stages | rig.start_of(box).stages)
    return floor
