"""Benchmarks a create from the `docker` template, until the daemon has answered."""

from sandmesh import AsyncSandbox
from sandmesh_bench.creates import RESTORE
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.rig import Rig
from sandmesh_checks.harness.failure import expect

_LIST = ("docker", "ps")


async def first_listing(rig: Rig) -> list[Row]:
    measured = Series("Create from `docker` to a first `docker ps`")
    running, restore = Series("`docker ps` in a running sandbox"), Series(RESTORE)
    cold = Series("bare restore to a first `docker ps`")
    async with await rig.create_built_in("docker") as box:
        await _list(box, Laps())
        for _ in range(rig.plan.rounds):
            await rig.wait_until_idle()
            running.add((await _list(box, Laps())).total)
            async with rig.floor.bare_of(box.info.template_digest) as bare:
                restore.add_laps(await bare.restore())
            async with rig.floor.bare_of(box.info.template_digest) as bare:
                cold.add_laps(await bare.restore(_LIST))
            await rig.wait_until_idle()
            laps = Laps()
            async with await rig.create_built_in("docker") as new:
                laps.lap("create")
                measured.add_laps(await _list(new, laps))
    ratio = measured.median / (running.median + restore.median)
    target = Target("the ratio to the sum of the first two floors", ratio, 2)
    own = measured.median - cold.median
    return [Row("docker", measured, [running, restore, cold], own, [target])]


async def _list(box: AsyncSandbox, laps: Laps) -> Laps:
    expect((await box.run(_LIST)).exit_code == 0, "the Docker daemon does not answer")
    laps.lap("command")
    return laps
