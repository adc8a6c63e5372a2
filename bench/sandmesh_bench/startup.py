"""Benchmarks `sandmesh up` and `sandmesh --help`."""

import asyncio
import subprocess
import sys

from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.rig import Rig
from sandmesh_bench.settings import host_settings
from sandmesh_checks.harness.stack import start_stack


async def up(rig: Rig) -> list[Row]:
    """Times a home's first start, which boots the default template, and a later one."""
    first = Series("`sandmesh up`, with a filled cache, in a new home")
    again = Series("`sandmesh up`, after `down`")
    floor = Series("a bare cold boot")
    for _ in range(rig.plan.long_rounds):
        await rig.wait_until_idle()
        async with rig.floor.bare() as bare:
            floor.add_laps(await bare.boot())
        await asyncio.to_thread(_start_twice, first, again)

    def target(series: Series) -> list[Target]:
        return [Target("the time in seconds", series.median / 1000, 8)]

    return [
        Row("up", first, [floor], first.median - floor.median, target(first)),
        Row("up-again", again, own_ms=again.median, targets=target(again)),
    ]


async def help_text(rig: Rig) -> list[Row]:
    measured, floor = Series("`sandmesh --help`"), Series("Python, doing nothing")
    await rig.wait_until_idle()
    for _ in range(rig.plan.rounds):
        for series, argv in (
            (floor, [sys.executable, "-c", ""]),
            (measured, ["sandmesh", "--help"]),
        ):
            laps = Laps()
            subprocess.run(argv, env=rig.stack.env, check=True, stdout=subprocess.DEVNULL)
            laps.lap("run")
            series.add(laps.total)
    target = Target("the time in ms", measured.median, 150)
    return [Row("help", measured, [floor], measured.median - floor.median, [target])]


def _start_twice(first: Series, again: Series) -> None:
    with start_stack(host_settings(), up=False) as stack:
        for series in (first, again):
            laps = Laps()
            stack.up()
            laps.lap("up")
            series.add(laps.total)
            stack.down()
