"""Benchmarks what things take on a worker's disk, and what its volume costs a guest that writes."""

import os
import tempfile
from contextlib import suppress
from pathlib import Path

from sandmesh import AsyncClient
from sandmesh_bench import workloads
from sandmesh_bench.figures import MIB_A_SECOND, Laps, Row, Series, Target
from sandmesh_bench.rig import Rig
from sandmesh_bench.settings import host_settings
from sandmesh_checks.harness.stack import Stack, start_stack
from sandmesh_worker.storage.extents import physical_map

_DATA_FOLDERS = ("sandboxes", "snapshots", "images", "bases", "assets", "build-cache")
_DOCKERFILE = "FROM base\nRUN echo small > ~/file\n"
_WRITE_MIB = 1024


def used_mib(stack: Stack) -> float:
    """The blocks that the worker's data takes, each counted once however many files share it."""
    placed: list[tuple[int, int]] = []
    for name in _DATA_FOLDERS:
        for parent, _, files in os.walk(stack.home / "worker" / name):
            for file in files:
                with suppress(FileNotFoundError), open(os.path.join(parent, file), "rb") as opened:
                    os.fdatasync(opened.fileno())
                    extents = physical_map(opened.fileno())
                    placed += ((e.address, e.length) for e in extents if e.address is not None)
    total = end = 0
    for address, length in sorted(placed):
        total += max(0, address + length - max(end, address))
        end = max(end, address + length)
    return total / (1 << 20)


async def template(rig: Rig) -> list[Row]:
    measured = Series("Disk for a template that adds a file, with its boot snapshot", "MiB")
    await rig.wait_for_snapshots(0)
    await rig.wait_until_idle()
    before = used_mib(rig.stack)
    with tempfile.TemporaryDirectory() as context:
        Path(context, "Dockerfile").write_text(_DOCKERFILE)
        await rig.client.templates.build("bench", context=context)
    measured.add(used_mib(rig.stack) - before)
    return [Row("template", measured, targets=[Target("the disk in MiB", measured.median, 200)])]


async def sequential_write(rig: Rig) -> list[Row]:
    size_mib = min(_WRITE_MIB, rig.plan.data_mib)
    measured = Series(f"A guest writes and flushes {size_mib} MiB", MIB_A_SECOND)
    floor = Series("the same on a worker with no volume", MIB_A_SECOND)
    without = {"SANDMESH_WORKER_VOLUME": "off", "SANDMESH_POOL_SIZE": "0"}
    with start_stack(host_settings() | without) as plain:
        async with AsyncClient(url=plain.url, api_key=plain.api_key) as other:
            for _ in range(2 * rig.plan.long_rounds):
                for series, client in ((measured, rig.client), (floor, other)):
                    async with await client.create() as box:
                        await workloads.write_file(box, "warm", 1)
                        await rig.wait_until_idle()
                        laps = Laps()
                        await workloads.write_file(box, "data", size_mib)
                        laps.lap("write")
                    series.add(size_mib / laps.total * 1000)
    target = Target("the ratio to the floor", measured.median / floor.median, 0.8, at_least=True)
    return [Row("write", measured, [floor], targets=[target])]
