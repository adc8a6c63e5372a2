"""Benchmarks a command in a running sandbox, alone and among many idle ones."""

import asyncio

from sandmesh import AsyncSandbox
from sandmesh_bench import machine
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.floor import BareVm
from sandmesh_bench.rig import UNPOOLED, Rig, first_output
from sandmesh_checks.harness.failure import expect
from sandmesh_worker.vm.capacity import available_memory_mib

TRUE = ("true",)
# A command is short, so it can afford more samples than a create.
_SAMPLES_A_ROUND = 5
# What an idle VM takes under emulation, with a margin. KVM needs less.
_IDLE_VM_MIB = 100
# As long as the slowest of the services' timers, so that each sample has them all.
_IDLE_SAMPLE_SECONDS = 5


async def true(rig: Rig) -> list[Row]:
    """Times `true` in a running sandbox, against the bare agent."""
    measured, agent = Series("`true` in a running sandbox"), Series("the same on the bare agent")
    async with await rig.create() as box, rig.floor.bare() as bare:
        await bare.restore()
        await _sample_alternately(rig, box, measured, bare, agent)
    own = measured.median - agent.median
    return [Row("true", measured, [agent], own, [Target("the excess in ms", own, 10)])]


async def services_at_rest(rig: Rig) -> list[Row]:
    """Measures the memory of the idle services."""
    await rig.warm_up()
    await rig.wait_until_idle()
    measured = Series("Memory of the five services and both Envoys, idle", "MiB")
    measured.add(sum((each := _memory(rig)).values()), each)
    facts = {"the sum of their resident sets, MiB": sum(_memory(rig, "Rss").values())}
    target = Target("their proportional memory in MiB", measured.median, 600)
    return [Row("services", measured, targets=[target], facts=facts)]


async def idle(rig: Rig) -> list[Row]:
    """Measures the services' memory and CPU, and a command, among many idle sandboxes."""
    count = rig.plan.sandboxes
    needed, available = count * _IDLE_VM_MIB, available_memory_mib()
    expect(needed < available, f"this needs {needed} MiB of free memory; lower --sandboxes")
    alone = Series("`true` with one sandbox")
    crowded = Series(f"`true` among {count} idle sandboxes")
    agent = Series("the same on the bare agent, among them")
    cpu = Series(f"CPU of the services with {count} idle sandboxes", "% of a core")
    memory = Series("Memory of the services for each idle sandbox", "MiB")
    concurrency = asyncio.Semaphore(machine.cores())

    async def add() -> None:
        async with concurrency:
            await first_output(await rig.create(**UNPOOLED), Laps())

    await rig.warm_up(**UNPOOLED)
    async with await rig.create() as box, rig.floor.bare() as bare:
        await bare.restore()
        await _sample_alternately(rig, box, alone, bare, Series(""))
        before = _memory(rig)
        async with asyncio.TaskGroup() as tasks:
            for _ in range(count - 1):
                tasks.create_task(add())
        await rig.wait_until_idle()
        for _ in range(2 * rig.plan.long_rounds):
            with rig.metering() as used:
                await asyncio.sleep(_IDLE_SAMPLE_SECONDS)
            percent = {name: ms / _IDLE_SAMPLE_SECONDS / 10 for name, ms in used.items()}
            cpu.add(sum(percent.values()), percent)
        each = {
            name: (mib - before[name]) / max(1, count - 1) for name, mib in _memory(rig).items()
        }
        memory.add(sum(each.values()), each)
        await _sample_alternately(rig, box, crowded, bare, agent)
    slowdown = Target("the ratio to one sandbox", crowded.median / alone.median, 1.5)
    return [
        Row("idle-memory", memory, targets=[Target("the growth in MiB", memory.median, 2)]),
        # Its own share is of each second.
        Row(
            "idle-cpu",
            cpu,
            (),
            cpu.median * 10,
            [Target("the percentage of a core", cpu.median, 5)],
        ),
        Row("idle-command", crowded, [alone, agent], crowded.median - agent.median, [slowdown]),
    ]


async def _sample_alternately(
    rig: Rig, box: AsyncSandbox, measured: Series, bare: BareVm, agent: Series
) -> None:
    await box.run(TRUE)
    await bare.run(TRUE)
    await rig.wait_until_idle()
    for _ in range(rig.plan.rounds * _SAMPLES_A_ROUND):
        await rig.sleep_briefly()
        laps = Laps()
        await bare.run(TRUE)
        laps.lap("command")
        agent.add(laps.total)
        await rig.sleep_briefly()
        with rig.timing() as laps:
            # What `run` does.
            process = await box.start(TRUE, stdin=False)
            laps.lap("start the command")
            expect((await process.wait()).exit_code == 0, "`true` failed")
            laps.lap("outcome")
        measured.add_laps(laps)


def _memory(rig: Rig, kind: str = "Pss") -> dict[str, float]:
    return {name: machine.memory_mib(pid, kind) for name, pid in rig.services.items()}
