"""The gRPC service through which the controller gives its orders."""

import asyncio
import math
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

from google.protobuf.duration_pb2 import Duration
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1 import processes_pb2, sandboxes_pb2
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.ids import is_id
from sandmesh_common.internal.v1 import egress_pb2, worker_pb2, worker_pb2_grpc
from sandmesh_common.internal.v1.stays_pb2 import Stay
from sandmesh_common.internal.v1.worker_pb2 import Fence, Observation
from sandmesh_common.rpc import Context
from sandmesh_worker.blocking import in_thread
from sandmesh_worker.guest.record import key_of_id
from sandmesh_worker.history import usage_samples
from sandmesh_worker.sandbox import commands, rollback, saving, starting
from sandmesh_worker.sandbox.lifecycle import Sandbox
from sandmesh_worker.sandbox.registry import Registry
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.snapshots.shared_archive import SharedArchive
from sandmesh_worker.storage import sparse
from sandmesh_worker.storage.records import State

Result = TypeVar("Result")


class MachineServicer(worker_pb2_grpc.MachineServiceServicer):
    """Checks each order, and puts it in its sandbox's queue."""

    def __init__(self, worker: Worker, registry: Registry) -> None:
        self._worker = worker
        self._registry = registry

    async def StartSandbox(
        self, request: worker_pb2.StartSandboxRequest, context: Context
    ) -> Observation:
        for snapshot_id in filter(None, (request.snapshot_id, request.restart.snapshot_id)):
            _check_snapshot_id(snapshot_id)

        async def start(sandbox: Sandbox) -> None:
            if request.fence.generation > sandbox.record.generation:
                # A restart would give it a new VM, which nothing holds.
                await sandbox.hold.wait_out()
            await starting.start(sandbox, request)

        return await self._new_generation("start the sandbox", request, start)

    async def RollbackSandbox(
        self, request: worker_pb2.RollbackSandboxRequest, context: Context
    ) -> Observation:
        for snapshot_id in (request.start.snapshot_id, *filter(None, [request.last_snapshot_id])):
            _check_snapshot_id(snapshot_id)
        return await self._new_generation(
            "roll the sandbox back", request.start, lambda box: rollback.roll_back(box, request)
        )

    async def PauseSandbox(
        self, request: worker_pb2.PauseSandboxRequest, context: Context
    ) -> Observation:
        async def pause(sandbox: Sandbox) -> None:
            if sandbox.record.state is State.RUNNING:
                sandbox.require_idle(_seconds(request.if_idle_for))
            await sandbox.pause()

        return await self._change("pause", request.fence, pause)

    async def ResumeSandbox(
        self, request: worker_pb2.ResumeSandboxRequest, context: Context
    ) -> Observation:
        return await self._change("resume", request.fence, Sandbox.resume)

    async def SuspendSandbox(
        self, request: worker_pb2.SuspendSandboxRequest, context: Context
    ) -> Observation:
        snapshot_id = _check_snapshot_id(request.snapshot_id)

        async def suspend(sandbox: Sandbox) -> None:
            if sandbox.record.state is not State.SUSPENDED:
                sandbox.require_idle(_seconds(request.if_idle_for))
            await saving.suspend(sandbox, snapshot_id, request.snapshot_key, request.saving)

        seen = await self._change("suspend", request.fence, suspend)
        seen.stay.CopyFrom(await self._read_stay(request.fence.sandbox_id))
        return seen

    async def SnapshotSandbox(
        self, request: worker_pb2.SnapshotSandboxRequest, context: Context
    ) -> worker_pb2.StoredSnapshot:
        snapshot_id = _check_snapshot_id(request.snapshot_id)
        stored = await self._run_order(
            "snapshot",
            request.fence,
            lambda box: saving.snapshot(box, snapshot_id, request.snapshot_key, request.saving),
        )
        return worker_pb2.StoredSnapshot(**stored.model_dump())

    async def StopSandbox(
        self, request: worker_pb2.StopSandboxRequest, context: Context
    ) -> Observation:
        failure = ServiceError.from_status(request.failure)
        sandbox = self._registry.get(request.fence.sandbox_id)
        await _outcome(
            sandbox.orders.submit("stop the sandbox", request.fence, lambda: sandbox.stop(failure))
        )
        return sandbox.status.observe()

    async def DeleteSandbox(
        self, request: worker_pb2.DeleteSandboxRequest, context: Context
    ) -> worker_pb2.DeleteSandboxResponse:
        if sandbox := self._registry.find(request.sandbox_id):
            sandbox.require_idle(_seconds(request.if_idle_for))
        stay = await self._registry.delete(request.sandbox_id)
        return worker_pb2.DeleteSandboxResponse(stay=stay)

    async def ForgetSandbox(
        self, request: worker_pb2.ForgetSandboxRequest, context: Context
    ) -> Empty:
        await self._registry.forget(request.fence.sandbox_id, request.fence.generation)
        return Empty()

    async def HostSandbox(
        self, request: worker_pb2.HostSandboxRequest, context: Context
    ) -> Observation:
        _check_snapshot_id(request.snapshot_id)
        fence = request.fence
        self._registry.revive(fence.sandbox_id, request.grant)
        sandbox = await self._registry.admit(fence.sandbox_id, fence.generation, fence.generation)
        await _outcome(
            sandbox.orders.submit(
                "take in the sandbox", None, lambda: starting.host(sandbox, request)
            )
        )
        return sandbox.status.observe()

    async def ApplyEgress(
        self, request: worker_pb2.ApplyEgressRequest, context: Context
    ) -> Observation:
        sandbox = self._registry.get(request.sandbox_id)
        await _outcome(self._worker.spawn(sandbox.apply_egress(request.egress)))
        return sandbox.status.observe()

    async def DeleteSnapshot(
        self, request: worker_pb2.DeleteSnapshotRequest, context: Context
    ) -> Empty:
        snapshot_id = _check_snapshot_id(request.snapshot_id)
        await _outcome(self._worker.spawn(self._worker.archive.delete(snapshot_id)))
        return Empty()

    async def ListStore(
        self, request: worker_pb2.ListStoreRequest, context: Context
    ) -> worker_pb2.ListStoreResponse:
        return await self._shared_archive().list_store(request.page_token)

    async def ReleaseTemplate(
        self, request: worker_pb2.ReleaseTemplateRequest, context: Context
    ) -> Empty:
        template = request.template
        if not is_id(template.build_id, "bld"):
            raise ServiceError(Reason.INVALID_FIELD, "not a build id", field="build_id")
        await self._shared_archive().release_template(template.build_id, template.name)
        return Empty()

    async def SweepStore(self, request: worker_pb2.SweepStoreRequest, context: Context) -> Empty:
        await self._shared_archive().sweep()
        return Empty()

    async def GetObservation(
        self, request: worker_pb2.GetObservationRequest, context: Context
    ) -> Observation:
        return self._registry.get(request.sandbox_id).status.observe()

    async def GetUsage(
        self, request: worker_pb2.GetUsageRequest, context: Context
    ) -> sandboxes_pb2.Usage:
        sandbox = self._registry.get(request.sandbox_id)
        usage = sandboxes_pb2.Usage()
        usage.measure_time.GetCurrentTime()
        if sandbox.machine:
            measured = sandbox.machine.vm.usage()
            usage.cpu_time.FromNanoseconds(int(measured.cpu_seconds * 1e9))
            usage.memory_bytes = measured.memory_bytes
        stored = sandbox.record.suspended_in
        usage.disk_bytes = await in_thread(sparse.allocated_bytes, sandbox.folder)
        usage.disk_bytes += stored.size_bytes if stored else 0
        return usage

    async def ListUsageSamples(
        self, request: sandboxes_pb2.ListUsageSamplesRequest, context: Context
    ) -> sandboxes_pb2.ListUsageSamplesResponse:
        path = self._registry.get(request.sandbox_id).folder / usage_samples.FILE
        end = request.end_time.seconds if request.HasField("end_time") else math.inf
        samples = await in_thread(usage_samples.read, path, request.start_time.seconds, end)
        return sandboxes_pb2.ListUsageSamplesResponse(samples=samples)

    async def GetStay(self, request: worker_pb2.GetStayRequest, context: Context) -> Stay:
        return await self._read_stay(request.sandbox_id)

    async def ListStays(
        self, request: worker_pb2.ListStaysRequest, context: Context
    ) -> worker_pb2.ListStaysResponse:
        found = filter(None, map(self._registry.find, request.sandbox_ids))
        return worker_pb2.ListStaysResponse(stays=(box.recorder.usage(exact=True) for box in found))

    async def ReadEgressLog(
        self, request: egress_pb2.ReadEgressLogRequest, context: Context
    ) -> egress_pb2.ReadEgressLogResponse:
        return await self._worker.launcher.network.read_log(request)

    async def StartProcess(
        self, request: worker_pb2.StartProcessRequest, context: Context
    ) -> processes_pb2.Process:
        process = request.process
        sandbox = self._registry.get(process.sandbox_id)
        return await commands.start(sandbox, process, key_of_id(process.id))

    async def GetProcess(
        self, request: processes_pb2.GetProcessRequest, context: Context
    ) -> processes_pb2.Process:
        return self._registry.get(request.sandbox_id).processes.get(request.process_id)

    async def ListProcesses(
        self, request: processes_pb2.ListProcessesRequest, context: Context
    ) -> processes_pb2.ListProcessesResponse:
        sandbox = self._registry.get(request.sandbox_id)
        if not sandbox.has_processes:
            return processes_pb2.ListProcessesResponse()
        return sandbox.processes.list(
            request.page_size,
            request.page_token,
            running_only=request.running_only,
            newest_first=request.newest_first,
        )

    async def _read_stay(self, sandbox_id: str) -> Stay:
        sandbox = self._registry.get(sandbox_id)
        return await sandbox.recorder.read(sandbox.record.env)

    def _shared_archive(self) -> SharedArchive:
        if not isinstance(self._worker.archive, SharedArchive):
            raise ServiceError(Reason.UNSUPPORTED, "this worker's store is not shared")
        return self._worker.archive

    async def _new_generation(
        self,
        action: str,
        request: worker_pb2.StartSandboxRequest,
        order: Callable[[Sandbox], Awaitable[None]],
    ) -> Observation:
        self._registry.revive(request.fence.sandbox_id, request.grant)
        sandbox = await self._registry.admit(
            request.fence.sandbox_id, request.fence.generation, request.arrival_generation
        )

        async def within_its_lease() -> None:
            fresh = request.fence.generation > sandbox.record.generation
            try:
                if fresh and request.lease_expire_time.ToNanoseconds() < time.time_ns():
                    raise ServiceError(Reason.UNAVAILABLE, "the placement's lease has lapsed")
                await order(sandbox)
            except Exception:
                if sandbox.record.generation < request.fence.generation:
                    sandbox.orders.withdraw(sandbox.record.generation)
                raise

        await _outcome(sandbox.orders.submit(action, request.fence, within_its_lease))
        return sandbox.status.observe()

    async def _run_order(
        self, verb: str, fence: Fence, order: Callable[[Sandbox], Awaitable[Result]]
    ) -> Result:
        sandbox = self._registry.get(fence.sandbox_id)

        async def in_its_generation() -> Result:
            if fence.generation != sandbox.record.generation:
                raise ServiceError(Reason.WRONG_STATE, "that generation never started here")
            return await order(sandbox)

        return await _outcome(
            sandbox.orders.submit(f"{verb} the sandbox", fence, in_its_generation)
        )

    async def _change(
        self, verb: str, fence: Fence, order: Callable[[Sandbox], Awaitable[None]]
    ) -> Observation:
        await self._run_order(verb, fence, order)
        return self._registry.get(fence.sandbox_id).status.observe()


async def _outcome(task: asyncio.Task[Result]) -> Result:
    """Waits for an order without being able to cancel it."""
    await asyncio.wait([task])
    if task.cancelled():
        raise ServiceError(Reason.UNAVAILABLE, "the order was interrupted")
    return task.result()


def _seconds(duration: Duration) -> float:
    return duration.ToNanoseconds() / 1e9


def _check_snapshot_id(snapshot_id: str) -> str:
    if not is_id(snapshot_id, "snp"):
        raise ServiceError(Reason.INVALID_FIELD, "not a snapshot id", field="snapshot_id")
    return snapshot_id
