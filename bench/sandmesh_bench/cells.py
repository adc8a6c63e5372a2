"""Benchmarks a call in a shell, a cell from each client, and a create to its first result."""

from collections.abc import Awaitable, Callable
from typing import Any

from sandmesh import AsyncSandbox
from sandmesh_bench.commands import SAMPLES_A_ROUND, TRUE
from sandmesh_bench.creates import RESTORE
from sandmesh_bench.figures import Laps, Row, Series, Target
from sandmesh_bench.rig import Rig
from sandmesh_checks.harness.failure import NotTested, expect
from sandmesh_guest.assets.interpreter import E2B_INTERPRETER

_Call = Callable[[], Awaitable[None]]


async def shell_call(rig: Rig) -> list[Row]:
    async with await rig.create() as box:

        async def call() -> None:
            expect((await box.shell().run("true")).exit_code == 0, "the shell failed")

        return [await _beside_true(rig, box, "shell", "`true` in a named shell", call)]


async def cell(rig: Rig) -> list[Row]:
    first, restore = Series("Create from `interpreter` to a first result"), Series(RESTORE)
    async with await rig.create_built_in("interpreter") as box:
        trivial = await _beside_true(rig, box, "cell", "The cell `1 + 1`", lambda: _add(box))
        for _ in range(rig.plan.rounds):
            await rig.wait_until_idle()
            async with rig.floor.bare_of(box.info.template_digest) as bare:
                restore.add_laps(await bare.restore())
            await rig.wait_until_idle()
            laps = Laps()
            async with await rig.create_built_in("interpreter") as new:
                laps.lap("create")
                await _add(new)
                laps.lap("cell")
            first.add_laps(laps)
    target = Target("the ratio to the floor", first.median / restore.median, 2.5)
    return [trivial, Row("first-result", first, [restore], targets=[target])]


async def e2b_cell(rig: Rig) -> list[Row]:
    try:
        import e2b_code_interpreter
    except ImportError:
        raise NotTested("it needs `pip install e2b-code-interpreter`") from None
    async with await rig.create_built_in(E2B_INTERPRETER.name) as box:
        # Without TLS, as the native client is.
        same: Any = await e2b_code_interpreter.AsyncSandbox.connect(
            box.id,
            api_url=f"{rig.stack.url}/e2b",
            sandbox_url=rig.stack.data_url,
            api_key=rig.stack.api_key,
        )

        async def call() -> None:
            expect((await same.run_code("1 + 1")).text == "2", "the cell gave a wrong result")

        measured = Series("The cell `1 + 1` through E2B's client")
        floor = Series("the same cell through the native client, in the same sandbox")
        await _in_turn(rig, (measured, call), (floor, lambda: _add(box)))
    target = Target("the ratio to the native cell", measured.median / floor.median, 1.3)
    return [Row("e2b-cell", measured, [floor], targets=[target])]


async def _add(box: AsyncSandbox) -> None:
    expect((await box.run_code("1 + 1")).text == "2", "the cell gave a wrong result")


async def _beside_true(rig: Rig, box: AsyncSandbox, name: str, title: str, call: _Call) -> Row:
    """Times `call` and the command `true` in turn, in one sandbox."""

    async def true() -> None:
        expect((await box.run(TRUE)).exit_code == 0, "`true` failed")

    measured, floor = Series(title), Series("the command `true` in the same sandbox")
    await _in_turn(rig, (measured, call), (floor, true))
    target = Target("the ratio to `true`", measured.median / floor.median, 1)
    return Row(name, measured, [floor], targets=[target])


async def _in_turn(rig: Rig, *calls: tuple[Series, _Call]) -> None:
    """Samples each call in turn, after one of each that is not counted."""
    for _, call in calls:
        await call()
    await rig.wait_until_idle()
    for _ in range(rig.plan.rounds * SAMPLES_A_ROUND):
        for series, call in calls:
            await rig.sleep_briefly()
            laps = Laps()
            await call()
            laps.lap("call")
            series.add(laps.total)
