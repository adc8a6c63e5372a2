"""Benchmarks output and files in bulk, and small files.

The floor of all three is the bare channel at its fastest, carrying a command's output. A file's own
share is over the same transfer on the bare agent, so what remains is the guest's work.
"""

import os
from collections.abc import Awaitable, Callable

from sandmesh import AsyncSandbox
from sandmesh_bench.figures import MIB_A_SECOND, Laps, Row, Series, Target
from sandmesh_bench.floor import BareVm
from sandmesh_bench.rig import Rig
from sandmesh_checks.harness.failure import expect
from sandmesh_guest.v1.agent_pb2 import Open
from sandmesh_guest.v1.file_operations_pb2 import FileOperation, FileReply
from sandmesh_worker.api.files.exchange import Exchange

_PATH = "/tmp/stream"


async def streams(rig: Rig) -> list[Row]:
    mib = rig.plan.stream_mib
    # Zeros in a file would travel as a count.
    content = os.urandom(mib << 20)
    print_zeros = ("dd", "if=/dev/zero", "bs=1M", f"count={mib}", "status=none")
    titles = {"output": "A command's output", "upload": "A file, in", "download": "A file, out"}
    measured = {name: Series(f"{title}, {mib} MiB", MIB_A_SECOND) for name, title in titles.items()}
    bare_rates = {name: Series("the same on the bare agent", MIB_A_SECOND) for name in titles}
    channel = bare_rates["output"] = Series("output on the bare channel", MIB_A_SECOND)

    async def sample(series: Series, move: Callable[[], Awaitable[int]], laps: Laps) -> None:
        expect(await move() == len(content), f"{series.title}: bytes were lost")
        laps.lap("transfer")

    async with await rig.create() as box, rig.floor.bare() as bare:
        await bare.restore()
        moves: dict[str, tuple[Callable[[], Awaitable[int]], Callable[[], Awaitable[int]]]] = {
            "output": (lambda: bare.run(print_zeros), lambda: _output(box, print_zeros)),
            "upload": (lambda: _bare_write(bare, content), lambda: _write(box, content)),
            "download": (lambda: _bare_read(bare), lambda: _read(box)),
        }
        for _ in range(rig.plan.long_rounds):
            for name, (on_bare, through_sdk) in moves.items():
                await rig.wait_until_idle()
                await sample(bare_rates[name], on_bare, laps := Laps())
                bare_rates[name].add(mib * 1000 / laps.total)
                await rig.wait_until_idle()
                with rig.timing() as laps:
                    await sample(measured[name], through_sdk, laps)
                stages = {f"{stage}, ms": ms for stage, ms in laps.stages.items()}
                measured[name].add(mib * 1000 / laps.total, stages)

    rows = []
    for name, series in measured.items():
        same = bare_rates[name]
        own = mib * 1000 * (1 / series.median - 1 / same.median)
        target = Target("the share of the channel", series.median / channel.median, 0.6, True)
        facts = {"the share of the same on the bare agent": series.median / same.median}
        floors = [channel] if same is channel else [channel, same]
        rows.append(Row(name, series, floors, own, [target], facts))
    return rows


async def small_files(rig: Rig) -> list[Row]:
    content = os.urandom(1024)
    writes, reads = Series("Write a file of 1 KiB"), Series("Read a file of 1 KiB")
    bare_writes, bare_reads = (Series("the same on the bare agent") for _ in range(2))
    async with await rig.create() as box, rig.floor.bare() as bare:
        await bare.restore()
        await _write(box, content)
        await _bare_write(bare, content)
        await rig.wait_until_idle()
        calls: list[tuple[Series, Callable[[], Awaitable[int]]]] = [
            (bare_writes, lambda: _bare_write(bare, content)),
            (writes, lambda: _write(box, content)),
            (bare_reads, lambda: _bare_read(bare)),
            (reads, lambda: _read(box)),
        ]
        for series, move in calls * rig.plan.rounds:
            await rig.sleep_briefly()
            laps = Laps()
            expect(await move() == len(content), f"{series.title}: bytes were lost")
            laps.lap("call")
            series.add(laps.total)
    return [
        Row("write", writes, [bare_writes], writes.median - bare_writes.median),
        Row("read", reads, [bare_reads], reads.median - bare_reads.median),
    ]


async def _output(box: AsyncSandbox, argv: tuple[str, ...]) -> int:
    process = await box.start(argv, stdin=False)
    return sum([len(chunk.data) async for chunk in process.output()])


async def _write(box: AsyncSandbox, content: bytes) -> int:
    return (await box.files.write(_PATH, content)).size


async def _read(box: AsyncSandbox) -> int:
    return len(await box.files.read(_PATH, max_bytes=1 << 40))


async def _bare_write(bare: BareVm, content: bytes) -> int:
    operation = FileOperation(path=_PATH, write=FileOperation.Write())
    with Exchange(await bare.agent.open_stream(Open(file=operation))) as exchange:
        await exchange.expect("ready")
        await exchange.send(content)
        await exchange.commit()
        return (await exchange.expect("written")).written.entry.size


async def _bare_read(bare: BareVm) -> int:
    operation, size = FileOperation(path=_PATH, read=FileOperation.Read()), 0
    with Exchange(await bare.agent.open_stream(Open(file=operation))) as exchange:
        await exchange.expect("reading")
        while not isinstance(record := await exchange.receive(), FileReply):
            size += record if isinstance(record, int) else len(record)
    return size
