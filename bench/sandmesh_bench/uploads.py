"""Benchmarks the bytes that a suspend adds to a bucket, with its own stack and S3 service."""

import shutil
from pathlib import Path

from sandmesh import AsyncClient
from sandmesh_bench import workloads
from sandmesh_bench.figures import Row, Series, Target
from sandmesh_bench.plan import Plan
from sandmesh_bench.settings import host_settings
from sandmesh_checks.harness.failure import expect
from sandmesh_checks.harness.s3 import start_s3
from sandmesh_checks.harness.stack import start_stack
from sandmesh_worker.drivers.pages import PAGE_BYTES
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.boot_snapshots import DISK, MEMORY
from sandmesh_worker.storage.bucket import connect

CHANGE_MIB = 10
_MIB = 1 << 20


async def uploads(plan: Plan) -> list[Row]:
    expect(bool(shutil.which("weed")), "it needs SeaweedFS's `weed` on PATH")
    measured = Series(f"Uploaded by a suspend after {CHANGE_MIB} MiB were written", "MiB")
    floor = Series("the pages of disk and memory that differ", "MiB")
    disk_mib = max(4096, plan.data_mib * 5 // 4)
    with start_s3() as s3, start_stack(host_settings() | s3.env()) as stack:
        bucket, cache = connect(stack.settings), stack.home / "worker/cache"
        kept = stack.home / "worker/bench"
        async with (
            AsyncClient(url=stack.url, api_key=stack.api_key) as client,
            await client.create(disk_mib=disk_mib) as box,
        ):
            await workloads.write_file(box, "data", plan.data_mib)
            await workloads.run_commands(box)
            await box.suspend()
            for number in range(2 * plan.long_rounds):
                kept.mkdir()
                for part in (DISK, MEMORY):
                    (kept / part).hardlink_to(max(cache.glob("snp_*")) / part)
                await workloads.write_file(box, f"change{number}", CHANGE_MIB)
                before = bucket.keys("")
                await box.suspend()
                new = bucket.keys("").keys() - before
                measured.add(sum(bucket.read(key, 0, 1)[1] for key in new) / _MIB)
                latest = max(cache.glob("snp_*"))
                changed = {p: _difference(kept / p, latest / p) / _MIB for p in (DISK, MEMORY)}
                floor.add(sum(changed.values()), changed)
                shutil.rmtree(kept)
    ratio = sum(measured.samples) / sum(floor.samples)
    return [Row("uploads", measured, [floor], targets=[Target("the ratio of the sums", ratio, 3)])]


def _difference(old: Path, new: Path) -> int:
    """The bytes of the pages that `new` has, and that are otherwise in `old`."""
    pages = 0
    with old.open("rb") as file:
        for offset, data in sparse.read_chunks(new):
            file.seek(offset)
            if data != (before := file.read(len(data))):
                starts = range(0, len(data), PAGE_BYTES)
                pages += sum(not data.startswith(before[n : n + PAGE_BYTES], n) for n in starts)
    return pages * PAGE_BYTES
