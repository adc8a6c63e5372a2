"""The gRPC service behind `sandmesh df` and `sandmesh prune`."""

from collections import Counter

from sandmesh.v1 import workers_pb2 as pb
from sandmesh_common.internal.v1.worker_pb2_grpc import DiskServiceServicer
from sandmesh_common.rpc import Context
from sandmesh_worker import limits
from sandmesh_worker.housekeeping import Housekeeping
from sandmesh_worker.sandbox.registry import Registry
from sandmesh_worker.vm.disk_space import DiskSpace


class DiskServicer(DiskServiceServicer):
    """Measures and prunes this worker's disk."""

    def __init__(self, disk: DiskSpace, registry: Registry, housekeeping: Housekeeping) -> None:
        self._disk = disk
        self._registry = registry
        self._housekeeping = housekeeping

    async def GetWorkerDisk(
        self, request: pb.GetWorkerDiskRequest, context: Context
    ) -> pb.WorkerDisk:
        usage, room = await self._housekeeping.measure(), self._disk.room()
        return pb.WorkerDisk(
            volume=self._disk.volume.kind,
            free_bytes=room.free,
            reserve_bytes=room.reserve,
            uses=_uses(usage.by_kind),
            largest_sandboxes=[
                pb.SandboxDiskUse(
                    sandbox_id=name, size_bytes=size, exclusive_bytes=usage.exclusive[name]
                )
                for name, size in usage.by_sandbox.most_common(limits.LARGEST_SANDBOXES)
            ],
            held_sandboxes=sum(sandbox.status.held for sandbox in self._registry),
        )

    async def PruneWorker(
        self, request: pb.PruneWorkerRequest, context: Context
    ) -> pb.PruneWorkerResponse:
        return pb.PruneWorkerResponse(freed=_uses(await self._housekeeping.prune()))


def _uses(by_kind: Counter[str]) -> list[pb.DiskUse]:
    return [pb.DiskUse(kind=kind, size_bytes=size) for kind, size in by_kind.most_common() if size]
