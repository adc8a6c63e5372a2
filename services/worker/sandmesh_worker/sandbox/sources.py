"""Gathers what a start needs from its source: a template, a snapshot or a kept disk."""

from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.worker_pb2 import StartSandboxRequest
from sandmesh_worker.blocking import in_thread, remove_folder
from sandmesh_worker.drivers.interface import DriverError, MemoryImage, Rates
from sandmesh_worker.failures import explain, unrestorable
from sandmesh_worker.network.egress import lost_state
from sandmesh_worker.sandbox.node import Node
from sandmesh_worker.snapshots.memory_images import Images
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.assets import Build, Shape
from sandmesh_worker.storage.boot_snapshots import Base
from sandmesh_worker.storage.records import SandboxRecord
from sandmesh_worker.storage.snapshots import Manifest, SnapshotReader
from sandmesh_worker.vm.pool import Warm

_UNREADABLE = (Reason.SNAPSHOT_CORRUPT, Reason.SNAPSHOT_INCOMPATIBLE)


class SpoiledBaseError(DriverError):
    """A boot snapshot failed to restore, and will not be used again."""


@dataclass(frozen=True)
class Source:
    build: Build
    # None for a cold boot.
    image: MemoryImage | None = None
    base_id: str | None = None
    snapshot_id: str | None = None
    network: bytes = b""
    # A VM from the pool, which has restored `image` already.
    warm: Warm | None = None
    # The boot snapshot that `image` is, for a sandbox that is new from its template.
    base: Base | None = None

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Takes a boot snapshot out of use if it fails to restore, so that another is made."""
        try:
            yield
        except DriverError as error:
            if self.base is None or explain(error, "restore").reason is Reason.DISK_FULL:
                raise
            self.base.spoiled = True
            raise SpoiledBaseError(str(error)) from error


def rates_of(request: StartSandboxRequest, defaults: Rates) -> Rates:
    given = request.rate_limits.ListFields()
    return replace(defaults, **{field.name: value for field, value in given if value > 0})


async def gather(
    node: Node,
    undo: AsyncExitStack,
    request: StartSandboxRequest,
    record: SandboxRecord,
    disk: Path,
    output: Path,
) -> Source:
    resources = request.resources
    shape = Shape(
        vcpus=resources.vcpus, memory_mib=resources.memory_mib, disk_mib=resources.disk_mib
    )
    key = request.snapshot_keys.get(request.snapshot_id, b"")
    if request.snapshot_id and not request.cold:
        manifest = await node.archive.fetch(request.snapshot_id, key)
        # The room that it was given is what bounds the files that it unpacks to.
        if manifest.build.shape != shape:
            message = f"snapshot {manifest.id} does not have the sandbox's resources"
            raise ServiceError(Reason.SNAPSHOT_CORRUPT, message)
        if manifest.build.offline != request.offline:
            raise unrestorable(
                f"it was saved {'without' if manifest.build.offline else 'with'} a network device"
            )
        return await _from_snapshot(node.images, node.archive.snapshots, manifest, disk, output)
    build = Build(
        platform=node.platform,
        template=request.template_digest,
        shape=shape,
        offline=request.offline,
    )
    await node.archive.fetch_template(build.template)
    node.launcher.assets.template(build.template)
    if request.snapshot_id:
        snapshots = node.archive.reader(request.snapshot_id, key)
        await in_thread(snapshots.salvage_disk, request.snapshot_id, disk, shape.disk_mib)
        return Source(build, network=await _salvage_network(snapshots, request.snapshot_id))
    if not request.HasField("restart"):
        pooled = rates_of(request, node.launcher.rates) == node.launcher.rates
        return await _from_template(node, undo, build, disk, pooled=pooled)
    # The controller may not have heard of the latest suspend.
    latest = record.suspended_in.id if record.suspended_in else request.restart.snapshot_id
    if not disk.exists():
        if not latest:
            raise ServiceError(
                Reason.WRONG_STATE, "the sandbox has no disk to restart from; delete it"
            )
        key = request.snapshot_keys.get(latest, record.snapshot_key)
        snapshots = node.archive.reader(latest, key)
        await _salvage(snapshots, latest, shape, disk, output)
        return Source(build, network=await _salvage_network(snapshots, latest))
    return Source(build)


async def _from_template(
    node: Node, undo: AsyncExitStack, build: Build, disk: Path, *, pooled: bool
) -> Source:
    base = await node.images.base(build)
    warm = node.pool.take(base, disk, undo) if pooled else None
    if warm is None:
        await in_thread(sparse.clone, base.disk, disk)
    return Source(build, base.image, base.manifest.id, warm=warm, base=base)


async def _from_snapshot(
    images: Images, snapshots: SnapshotReader, manifest: Manifest, disk: Path, output: Path
) -> Source:
    unpacked = await images.unpack(manifest)
    await in_thread(snapshots.unpack_disk, manifest, disk)
    await restore_output(snapshots, manifest, output)
    network = await in_thread(snapshots.network_state, manifest)
    image = replace(unpacked.image, compatibility=manifest.origin.compatibility)
    return Source(manifest.build, image, manifest.base_id, manifest.id, network)


async def _salvage(
    snapshots: SnapshotReader, snapshot_id: str, shape: Shape, disk: Path, output: Path
) -> None:
    """Takes the disk, and the output logs unless they are damaged."""
    await in_thread(snapshots.salvage_disk, snapshot_id, disk, shape.disk_mib)
    try:
        await restore_output(snapshots, await in_thread(snapshots.manifest, snapshot_id), output)
    except ServiceError as error:
        if error.reason not in _UNREADABLE:
            raise


async def _salvage_network(snapshots: SnapshotReader, snapshot_id: str) -> bytes:
    """The count of names under wildcards goes with the disk, which holds what they could leak."""
    try:
        return await in_thread(lambda: snapshots.network_state(snapshots.manifest(snapshot_id)))
    except ServiceError as error:
        if error.reason not in _UNREADABLE:
            raise
        return lost_state()


async def restore_output(snapshots: SnapshotReader, manifest: Manifest, output: Path) -> None:
    """A sandbox that was suspended here still has its own logs, and keeps those."""
    if not output.exists():
        partial = output.with_suffix(".partial")
        await remove_folder(partial)
        await in_thread(snapshots.unpack_output, manifest, partial)
        partial.rename(output)
