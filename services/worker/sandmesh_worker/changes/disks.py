"""Gathers clones of a template and of two disks in one file, for the VM that compares them."""

import asyncio
import os
from contextlib import suppress
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.comparisons_pb2 import CompareDisksRequest
from sandmesh_guest.v1.comparison_pb2 import Job
from sandmesh_worker import reflinks
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.changes import limits
from sandmesh_worker.sandbox import saving
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.sandbox.sources import restore_disk
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage import layers, sparse
from sandmesh_worker.storage.assets import BootSpec
from sandmesh_worker.storage.boot_snapshots import BootSnapshot
from sandmesh_worker.storage.manifest import Manifest, SnapshotReader
from sandmesh_worker.storage.records import State, VmInfo
from sandmesh_worker.threads import to_completion

_MIB = 1 << 20
ACTION = "compare the sandbox's disk"

# What a VM was started from. A failed sandbox has neither.
_Origin = VmInfo | Manifest | None


async def gather(sandbox: Sandbox, request: CompareDisksRequest, device: Path, job: Job) -> bool:
    """Appends the disks to `device`, and says in `job` where each is.

    Returns whether the sandbox's may lack writes, because its guest did not flush.
    """
    worker, scratch = sandbox.worker, device.with_name("clone")
    origin, unflushed = await _copy_present(sandbox, scratch, for_template=not request.query.since)
    job.after.CopyFrom(await _append(worker, scratch, device))
    await in_thread(scratch.unlink)

    digest = sandbox.record.template
    await worker.fetch_template(digest)
    if since := request.query.since:
        earlier = await _copy_saved(worker, since, request.snapshot_key, scratch)
        if earlier.boot_spec.template != digest:
            raise ServiceError(Reason.SNAPSHOT_CORRUPT, f"snapshot {since} has another template")
        job.before.CopyFrom(await _append(worker, scratch, device))
        await in_thread(scratch.unlink)
        began_as = earlier.boot_snapshot_id
    else:
        booted = await _boot_snapshot(worker, digest, origin, offline=request.offline)
        job.before.CopyFrom(await _append(worker, booted.disk, device))
        began_as = booted.manifest.id
    job.platform.rebooted = not (origin and began_as and origin.boot_snapshot_id == began_as)

    assets = worker.launcher.assets
    await assets.verify(digest)
    template = assets.template(digest)
    whole = await _append(worker, assets.file(template.disk), device)
    for offset, size in layers.places(template.layers_mib) or [(0, whole.size)]:
        job.layers.add(offset=whole.offset + offset, size=size)
    return unflushed


async def _copy_present(
    sandbox: Sandbox, target: Path, *, for_template: bool
) -> tuple[_Origin, bool]:
    async def copy() -> tuple[_Origin, bool]:
        worker, record = sandbox.worker, sandbox.record
        if record.suspended_in and not record.has_disk:
            saved, key = record.suspended_in.id, record.snapshot_key
            if for_template:
                # Brings its own boot snapshot from a bucket. Another can stand in for that.
                with suppress(ServiceError):
                    await worker.archive.fetch(saved, key)
            return await _copy_saved(worker, saved, key, target), False
        if record.state is State.FAILED and not record.has_disk:
            raise ServiceError(Reason.WRONG_STATE, f"sandbox {sandbox.id} failed without a disk")
        await saving.copy_disk(sandbox, target)
        return record.vm_info, bool(sandbox.machine and sandbox.machine.flush_failed)

    order = sandbox.orders.submit("copy the sandbox's disk", None, copy)
    # To its end, since an order that is cancelled leaves the VM paused.
    await to_completion(asyncio.wait([order]))
    return order.result()


async def _copy_saved(worker: Worker, snapshot_id: str, key: bytes, target: Path) -> Manifest:
    async def copy(snapshot: SnapshotReader) -> Manifest:
        manifest = await in_thread(snapshot.manifest)
        await restore_disk(worker, snapshot, target, manifest.boot_spec.shape.disk_mib)
        return manifest

    archive = worker.archive
    if archive.shared and archive.manifests.get(snapshot_id):
        # The cached copy shares its blocks with the sandbox. It may be evicted meanwhile.
        try:
            return await copy(archive.snapshots.local(snapshot_id))
        except (ServiceError, FileNotFoundError):
            target.unlink(missing_ok=True)
    return await copy(await archive.reader(snapshot_id, key))


async def _boot_snapshot(
    worker: Worker, template: str, origin: _Origin, *, offline: bool
) -> BootSnapshot:
    """The template as it was once booted: the boot that the sandbox began as, or else its like."""
    library = worker.images.boot_snapshots
    own = library.by_id.get(origin.boot_snapshot_id or "") if origin else None
    if own and (own.intact or await in_thread(own.verify)):
        return own
    shape = origin.boot_spec.shape if origin else worker.launcher.assets.template(template).shape
    wanted = BootSpec(platform=worker.platform, template=template, shape=shape, offline=offline)
    # Any shape will do, and saves a boot.
    booted = [each.manifest.boot_spec.shape for each in library.by_id.values()]
    alike = (wanted.model_copy(update={"shape": each}) for each in (shape, *booted))
    found = next(
        (each for each in alike if library.peek(each, worker.launcher.driver.boot_key)), None
    )
    return await worker.images.boot_snapshot(found or wanted)


async def _append(worker: Worker, source: Path, device: Path) -> Job.Place:
    # Opened before any wait, since the garbage collector may remove it.
    with source.open("rb", buffering=0) as reader, device.open("r+b", buffering=0) as writer:
        size = os.fstat(reader.fileno()).st_size
        # After a gap, so that nothing which the VM read ahead before it was saved is stale.
        offset = (device.stat().st_size // _MIB + 16) * _MIB
        if offset + size > limits.DEVICE_BYTES:
            raise ServiceError(Reason.UNSUPPORTED, "the disk and its template are too large")
        room = 0 if worker.archive.snapshots.clones else sparse.allocated_bytes(source)
        async with worker.capacity.reserving(room, ACTION):
            writer.truncate(offset + size)
            await in_thread(reflinks.clone_range, reader.fileno(), writer.fileno(), 0, size, offset)
    return Job.Place(offset=offset, size=size)
