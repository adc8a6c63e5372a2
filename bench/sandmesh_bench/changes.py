"""Benchmarks `changes`, whose cost should follow what changed and not what is on the disk."""

from contextlib import AsyncExitStack

from sandmesh_bench import workloads
from sandmesh_bench.figures import Row, Series, Target
from sandmesh_bench.rig import Rig
from sandmesh_checks.harness.failure import expect

FILES = 10


async def changes(rig: Rig) -> list[Row]:
    mib = rig.plan.data_mib
    beside = Series(f"Changes to {FILES} files, beside {mib} unchanged ones of 1 MiB")
    alone = Series("the same without those")
    async with AsyncExitStack() as undo:
        cases = []
        for series, data_mib in ((alone, 0), (beside, mib)):
            box = await undo.enter_async_context(await rig.create())
            await workloads.write_tree(box, "project/data", data_mib)
            edit = f"mkdir -p project; for n in $(seq {FILES}); do date +%N >> project/$n; done"
            await box.run(edit)
            point = await box.snapshot()
            undo.push_async_callback(rig.client.snapshots.delete, point.id)
            await box.run(edit)
            # The first also boots the VM that all later ones restore.
            await box.changes(point)
            cases.append((series, box, point))
        for _ in range(2 * rig.plan.long_rounds):
            for series, box, point in cases:
                await rig.wait_until_idle()
                with rig.timing() as laps:
                    found = await box.changes(point, diff=True)
                    laps.lap("changes")
                expect(len(found) == FILES, f"it lists {found} for {FILES} changed files")
                series.add(laps.total, laps.stages | rig.stages_of(box, "compared disks"))
    target = Target("the ratio to that", beside.median / alone.median, 2)
    return [Row("changes", beside, [alone], targets=[target])]
