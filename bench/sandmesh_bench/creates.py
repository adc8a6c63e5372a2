"""Benchmarks creates: from the pool, without it, at a steady rate and all at once."""

import asyncio
import time

from sandmesh import SandmeshError
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.rig import UNPOOLED, Rig, first_output
from sandmesh_checks.harness.failure import expect

RESTORE = "bare restore to first output"
# One create in this many floors: a load that a single core carries easily.
STEADY_FLOORS = 3


async def from_the_pool(rig: Rig) -> list[Row]:
    """Times a create and one command, against that command in a VM that is as warm."""
    measured = Series("Create to first output, from the pool")
    agent = Series("the command alone, on a warmed bare agent")
    await rig.warm_up()
    for _ in range(rig.plan.rounds):
        await rig.wait_until_idle()
        async with rig.floor.bare() as bare:
            await bare.restore()
            await bare.agent.rehearse()
            await rig.wait_until_idle()
            agent.add((await bare.first_output()).total)
        await _create(rig, measured, pooled=True)
    own = measured.median - agent.median
    targets = [
        Target("the ratio to the floor", measured.median / agent.median, 1.3),
        Target("the platform's own share in ms", own, 40),
    ]
    return [Row("pool", measured, [agent], own, targets)]


async def without_the_pool(rig: Rig) -> list[Row]:
    measured, floor = Series("Create to first output, pool empty"), Series(RESTORE)
    await rig.warm_up(**UNPOOLED)
    for _ in range(rig.plan.rounds):
        await rig.wait_until_idle()
        async with rig.floor.bare(**UNPOOLED) as bare:
            floor.add_laps(await bare.restore())
        await _create(rig, measured, pooled=False)
    target = Target("the ratio to the floor", measured.median / floor.median, 1.25)
    return [Row("empty", measured, [floor], measured.median - floor.median, [target])]


async def steadily(rig: Rig) -> list[Row]:
    """Times creates that arrive at a fixed rate, whether or not the earlier ones have ended."""
    measured, floor = Series("Create to first output, under steady load"), Series(RESTORE)
    agent = Series("the command alone, on a warmed bare agent")
    await rig.warm_up()
    for _ in range(2 * rig.plan.long_rounds):
        await rig.wait_until_idle()
        async with rig.floor.bare() as bare:
            floor.add_laps(await bare.restore())
            await bare.agent.rehearse()
            agent.add((await bare.first_output()).total)
    await rig.wait_until_idle()
    interval = STEADY_FLOORS * floor.median / 1000

    async def visit(when: float) -> bool:
        await asyncio.sleep(when - time.monotonic())
        laps = Laps()
        async with await rig.create() as box:
            laps.lap("create")
            await first_output(box, laps)
        measured.add_laps(laps)
        return rig.start_of(box).pooled

    began, count = time.monotonic(), rig.plan.rounds * 3 // 2
    async with asyncio.TaskGroup() as tasks:
        visits = [tasks.create_task(visit(began + index * interval)) for index in range(count)]
    facts = {
        "creates a second": 1 / interval,
        "the pool's size": rig.stack.settings.pool_size,
        "the pool's hit rate": sum(visit.result() for visit in visits) / count,
    }
    return [Row("steady", measured, [floor, agent], measured.median - agent.median, facts=facts)]


async def at_once(rig: Rig) -> list[Row]:
    count, failures = rig.plan.burst, 0
    measured = Series(f"{count} creates at once, until all have answered")
    floor = Series(f"{count} bare restores at once")

    async def visit() -> None:
        nonlocal failures
        try:
            await first_output(await rig.create(**UNPOOLED), Laps())
        except SandmeshError:
            failures += 1

    await rig.warm_up(**UNPOOLED)
    for _ in range(rig.plan.long_rounds):
        await rig.wait_until_idle()
        floor.add((await rig.floor.restore_many(count, **UNPOOLED)).total)
        await rig.wait_until_idle()
        with rig.timing() as laps:
            await asyncio.gather(*(visit() for _ in range(count)))
            laps.lap("all answer")
        measured.add_laps(laps)
        await rig.clear()
    served = 1 - failures / (count * rig.plan.long_rounds)
    share = served * floor.median / measured.median
    targets = [
        Target("the number that failed", failures, 0),
        Target("the share of the floor's rate", share, 0.8, at_least=True),
    ]
    own = (measured.median - floor.median) / count
    facts = {"creates a second": served * count * 1000 / measured.median}
    return [Row("burst", measured, [floor], own, targets, facts)]


async def _create(rig: Rig, series: Series, *, pooled: bool) -> None:
    await rig.wait_until_idle()
    with rig.timing() as laps:
        box = await (rig.create() if pooled else rig.create(**UNPOOLED))
        laps.lap("create")
        await first_output(box, laps)
    await box.delete()
    start = rig.start_of(box)
    expect(start.pooled == pooled, "the create did not take the path that its row is about")
    series.add(laps.total, laps.stages | start.stages)
