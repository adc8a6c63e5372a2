"""Gathers what a start needs from its source: a template, a snapshot or a kept disk."""

from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.worker_pb2 import RollbackSandboxRequest, StartSandboxRequest
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.drivers.interface import DriverError, MemoryImage, Rates
from sandmesh_worker.failures import explain, unrestorable
from sandmesh_worker.network.egress import lost_state
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import BootSpec, Shape
from sandmesh_worker.storage.boot_snapshots import DISK, BootSnapshot
from sandmesh_worker.storage.manifest import OUTPUT, SnapshotReader
from sandmesh_worker.storage.records import SandboxRecord
from sandmesh_worker.storage.snapshots import LocalSnapshot
from sandmesh_worker.vm.pool import Warm

_UNREADABLE = (Reason.SNAPSHOT_CORRUPT, Reason.SNAPSHOT_INCOMPATIBLE)


class BrokenBootSnapshotError(DriverError):
    """A boot snapshot failed to restore, and will not be used again."""


@dataclass(frozen=True)
class Source:
    """What a VM is started from."""

    boot_spec: BootSpec
    # None for a cold boot.
    image: MemoryImage | None = None
    boot_snapshot_id: str | None = None
    snapshot_id: str | None = None
    network: bytes = b""
    # A VM from the pool, which has restored `image` already.
    warm: Warm | None = None
    # The boot snapshot that `image` is, for a sandbox that is new from its template.
    boot_snapshot: BootSnapshot | None = None

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Takes a boot snapshot out of use if it fails to restore, so that another is made."""
        try:
            yield
        except DriverError as error:
            if self.boot_snapshot is None or explain(error, "restore").reason is Reason.DISK_FULL:
                raise
            self.boot_snapshot.broken = True
            raise BrokenBootSnapshotError(str(error)) from error


def rates_of(request: StartSandboxRequest, defaults: Rates) -> Rates:
    given = request.rate_limits.ListFields()
    return replace(defaults, **{field.name: value for field, value in given if value > 0})


async def gather(
    worker: Worker,
    undo: AsyncExitStack,
    request: StartSandboxRequest,
    record: SandboxRecord,
    disk: Path,
    output: Path,
) -> Source:
    """Makes the sandbox's `disk` and `output`, and returns what its VM is started from."""
    shape, key = _shape_of(request), request.snapshot_keys.get(request.snapshot_id, b"")
    if request.snapshot_id and not request.cold:
        source, snapshot = await _from_snapshot(worker, request, disk)
        await restore_output(worker, snapshot, output)
        return source
    boot_spec = BootSpec(
        platform=worker.platform,
        template=request.template_digest,
        shape=shape,
        offline=request.offline,
    )
    await worker.fetch_template(boot_spec.template)
    worker.launcher.assets.template(boot_spec.template)
    if request.snapshot_id:
        snapshot = await worker.archive.reader(request.snapshot_id, key)
        await restore_disk(worker, snapshot, disk, shape.disk_mib)
        return Source(boot_spec, network=await _salvage_network(snapshot))
    if not request.HasField("restart"):
        pooled = rates_of(request, worker.launcher.rates) == worker.launcher.rates
        return await _from_template(worker, undo, boot_spec, disk, pooled=pooled)
    # The controller may not have heard of the latest suspend.
    latest = record.suspended_in.id if record.suspended_in else request.restart.snapshot_id
    if not disk.exists():
        if not latest:
            raise ServiceError(
                Reason.WRONG_STATE, "the sandbox has no disk to restart from; delete it"
            )
        key = request.snapshot_keys.get(latest, record.snapshot_key)
        snapshot = await worker.archive.reader(latest, key)
        await restore_disk(worker, snapshot, disk, await _saved_disk_mib(snapshot, request))
        with _unless_unreadable():
            await restore_output(worker, snapshot, output)
        return Source(boot_spec, network=await _salvage_network(snapshot))
    return Source(boot_spec)


async def stage(worker: Worker, request: StartSandboxRequest, disk: Path, output: Path) -> Source:
    """Makes a rollback's `disk`, and an `output` with the processes that run in its snapshot."""
    source, snapshot = await _from_snapshot(worker, request, disk)
    if isinstance(snapshot, LocalSnapshot):
        await in_thread(snapshot.restore_output, output, running_only=True)
    else:
        await restore_output(worker, snapshot, output)
    return source


async def recall(
    worker: Worker, request: RollbackSandboxRequest, record: SandboxRecord, output: Path
) -> bytes:
    """Restores what outlives a rollback, if the sandbox's own last snapshot is all that has it.

    That is its `output`, and its egress log and count of names, which it returns.
    """
    latest = record.suspended_in.id if record.suspended_in else request.last_snapshot_id
    if record.has_disk or not latest:
        return b""
    with _unless_unreadable():
        key = request.start.snapshot_keys.get(latest, record.snapshot_key)
        snapshot = await worker.archive.reader(latest, key)
        with _unless_unreadable():
            await restore_output(worker, snapshot, output)
        return await _salvage_network(snapshot)
    return lost_state()


def _shape_of(request: StartSandboxRequest) -> Shape:
    size = request.resources
    return Shape(vcpus=size.vcpus, memory_mib=size.memory_mib, disk_mib=size.disk_mib)


async def _from_template(
    worker: Worker, undo: AsyncExitStack, boot_spec: BootSpec, disk: Path, *, pooled: bool
) -> Source:
    boot_snapshot = await worker.images.boot_snapshot(boot_spec)
    warm = worker.pool.take(boot_snapshot, disk, undo) if pooled else None
    if warm is None:
        await in_thread(sparse.clone, boot_snapshot.disk, disk)
    return Source(
        boot_spec,
        boot_snapshot.image,
        boot_snapshot.manifest.id,
        warm=warm,
        boot_snapshot=boot_snapshot,
    )


async def _from_snapshot(
    worker: Worker, request: StartSandboxRequest, disk: Path
) -> tuple[Source, SnapshotReader]:
    key = request.snapshot_keys.get(request.snapshot_id, b"")
    manifest, snapshot = await worker.archive.fetch(request.snapshot_id, key)
    boot_spec = manifest.boot_spec
    # The sandbox's reserved resources are what bounds the files that it unpacks to.
    if boot_spec.shape != _shape_of(request):
        message = f"snapshot {manifest.id} does not have the sandbox's resources"
        raise ServiceError(Reason.SNAPSHOT_CORRUPT, message)
    if (offline := boot_spec.offline) != request.offline:
        raise unrestorable(f"it was saved {'without' if offline else 'with'} a network device")
    image = await worker.images.image_of(manifest, snapshot)
    await restore_disk(worker, snapshot, disk, boot_spec.shape.disk_mib)
    network = await in_thread(snapshot.network_state)
    return Source(boot_spec, image, manifest.boot_snapshot_id, manifest.id, network), snapshot


async def _saved_disk_mib(snapshot: SnapshotReader, request: StartSandboxRequest) -> int:
    """The size of a snapshot's disk, which the sandbox may have outgrown, or be about to."""
    with _unless_unreadable():
        saved = (await in_thread(snapshot.manifest)).boot_spec.shape.disk_mib
        # The sandbox's reserved resources are what bounds the file that it unpacks to.
        return min(saved, request.resources.disk_mib)
    return request.restart.old_disk_mib or request.resources.disk_mib


async def _salvage_network(snapshot: SnapshotReader) -> bytes:
    """Reads a snapshot's egress state for a cold boot.

    The count of names under wildcards goes with the disk, which holds what they could leak.
    """
    with _unless_unreadable():
        return await in_thread(snapshot.network_state)
    return lost_state()


@contextmanager
def _unless_unreadable() -> Iterator[None]:
    """Leaves the block if it meets a damaged part, which a cold boot can do without."""
    try:
        yield
    except ServiceError as error:
        if error.reason not in _UNREADABLE:
            raise


async def restore_disk(worker: Worker, snapshot: SnapshotReader, disk: Path, size_mib: int) -> None:
    room = await in_thread(snapshot.room_for, DISK)
    async with worker.capacity.reserving(room, "restore the sandbox's disk"):
        await in_thread(snapshot.restore_disk, disk, size_mib)


async def restore_output(worker: Worker, snapshot: SnapshotReader, output: Path) -> None:
    """Restores a snapshot's output logs, unless the sandbox still has its own on this worker."""
    if not output.exists():
        partial = output.with_suffix(".partial")
        await remove_folder(partial)
        room = await in_thread(snapshot.room_for, OUTPUT)
        async with worker.capacity.reserving(room, "restore the sandbox's output"):
            await in_thread(snapshot.restore_output, partial)
        partial.rename(output)
