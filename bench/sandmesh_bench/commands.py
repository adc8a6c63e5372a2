"""Benchmarks a command in a running sandbox, alone and among many idle ones."""

import asyncio
import statistics
import time
from collections.abc import Awaitable, Callable

from sandmesh import AsyncSandbox
from sandmesh_bench import machine
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.floor import BareVm
from sandmesh_bench.rig import UNPOOLED, Rig, first_output
from sandmesh_checks.harness.failure import expect
from sandmesh_worker.vm.capacity import available_memory_mib

TRUE = ("true",)
# A command is short, so it can afford more samples than a create.
SAMPLES_A_ROUND = 5
# What an idle VM takes under emulation, with a margin. KVM needs less.
_IDLE_VM_MIB = 100
# As long as the slowest of the services' timers, so that each sample has them all.
_IDLE_SAMPLE_SECONDS = 5
# Long enough for the work that follows a command's outcome, such as writing its audit entry.
_AFTERMATH_SECONDS = 0.5
# The controller's timers do not fall evenly into two samples, so "none" needs a margin.
_CONTROLLER_NOISE_MS = 0.1


async def true(rig: Rig) -> list[Row]:
    """Times `true` in a running sandbox, against the bare agent and a bare spawn."""
    measured, agent = Series("`true` in a running sandbox"), Series("the same on the bare agent")
    spawn = Series("a bare spawn and wait, inside the guest")
    async with await rig.create() as box, rig.floor.bare() as bare:
        await bare.restore()
        async with bare.spawner() as time_spawn:

            async def sample_spawn() -> None:
                spawn.add(await time_spawn())

            await time_spawn()
            await _sample_alternately(rig, box, measured, bare, agent, sample_spawn)
        cpu = await _cpu_of_a_command(rig, box)
    target = Target("the ratio to the bare agent", measured.median / agent.median, 1.4)
    facts = {"the ratio to the bare spawn": measured.median / spawn.median}
    own = measured.median - agent.median
    return [Row("true", measured, [agent, spawn], own, [target], facts), cpu]


async def _cpu_of_a_command(rig: Rig, box: AsyncSandbox) -> Row:
    """Meters the services over a run of commands, and then idle for as long."""
    busy = Series("CPU of the five services and both Envoys, for one `true`")
    resting = Series("their idle use over the same time")
    count = rig.plan.rounds * SAMPLES_A_ROUND
    for _ in range(rig.plan.long_rounds + 1):
        await rig.wait_until_idle()
        began = time.monotonic()
        with rig.metering() as working:
            for _ in range(count):
                await _run_true(box)
            await asyncio.sleep(_AFTERMATH_SECONDS)
        with rig.metering() as waiting:
            await asyncio.sleep(time.monotonic() - began)
        for series, used in ((busy, working), (resting, waiting)):
            series.add(sum(used.values()) / count, {name: ms / count for name, ms in used.items()})
    working_ms, idle_ms = (statistics.median(each.stages["controller"]) for each in (busy, resting))
    targets = [
        Target("the CPU time in ms", busy.median, 9),
        Target("the controller's beyond idle, in ms", working_ms - idle_ms, _CONTROLLER_NOISE_MS),
    ]
    return Row("true-cpu", busy, [resting], busy.median - resting.median, targets)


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
    rig: Rig,
    box: AsyncSandbox,
    measured: Series,
    bare: BareVm,
    agent: Series,
    sample_more: Callable[[], Awaitable[None]] | None = None,
) -> None:
    await box.run(TRUE)
    await bare.run(TRUE)
    await rig.wait_until_idle()
    for _ in range(rig.plan.rounds * SAMPLES_A_ROUND):
        await rig.sleep_briefly()
        laps = Laps()
        await bare.run(TRUE)
        laps.lap("command")
        agent.add(laps.total)
        await rig.sleep_briefly()
        with rig.timing() as laps:
            await _run_true(box)
            laps.lap("command")
        measured.add_laps(laps)
        if sample_more:
            await rig.sleep_briefly()
            await sample_more()


async def _run_true(box: AsyncSandbox) -> None:
    expect((await box.run(TRUE)).exit_code == 0, "`true` failed")


def _memory(rig: Rig, kind: str = "Pss") -> dict[str, float]:
    return {name: machine.memory_mib(pid, kind) for name, pid in rig.services.items()}
