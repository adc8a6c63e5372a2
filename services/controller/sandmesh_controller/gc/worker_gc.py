"""Has workers remove the sandboxes and snapshots that nothing refers to."""

import asyncio

import structlog

from sandmesh_common.errors import ServiceError
from sandmesh_common.internal.v1 import worker_pb2
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_controller.clients import Peers, answer_of
from sandmesh_controller.db.runner import Store
from sandmesh_controller.gc.store_gc import Sweeper
from sandmesh_controller.gc.unknown_ids import Unknowns
from sandmesh_controller.limits import COMMAND_SECONDS, MAX_COLLECTIONS
from sandmesh_controller.workers.reports import Findings

log = structlog.get_logger()


class Collector:
    """Tries each removal once. What is left shows up again in the next report."""

    def __init__(self, store: Store, peers: Peers, tasks: asyncio.TaskGroup) -> None:
        self._sweeper = Sweeper(store, peers, tasks)
        self._unknowns = Unknowns()
        self._peers = peers
        self._tasks = tasks
        self._running: dict[str, asyncio.Task[None]] = {}
        self._closed = False

    def collect(self, worker: ReportRequest, findings: Findings) -> None:
        self._unknowns.note(worker.worker_id, findings.unknown)
        if not self._closed:
            self._sweeper.offer(worker)
        garbage = findings.orphans or findings.moved or findings.unreferenced_snapshots
        if garbage and worker.worker_id not in self._running and not self._closed:
            self._running[worker.worker_id] = self._tasks.create_task(self._sweep(worker, findings))

    def close(self) -> None:
        self._closed = True
        self._sweeper.close()
        for task in self._running.values():
            task.cancel()

    async def _sweep(self, report: ReportRequest, findings: Findings) -> None:
        worker = self._peers.worker(report)
        turns = asyncio.Semaphore(MAX_COLLECTIONS)

        async def remove(garbage_id: str, *, is_sandbox: bool) -> None:
            async with turns:
                if is_sandbox:
                    sandbox = worker_pb2.DeleteSandboxRequest(sandbox_id=garbage_id)
                    call = answer_of(worker.DeleteSandbox(sandbox, timeout=COMMAND_SECONDS))
                else:
                    snapshot = worker_pb2.DeleteSnapshotRequest(snapshot_id=garbage_id)
                    call = answer_of(worker.DeleteSnapshot(snapshot, timeout=COMMAND_SECONDS))
                try:
                    await call
                except ServiceError as error:
                    log.warning("could not collect", id=garbage_id, why=error.message)

        async def forget(sandbox_id: str, generation: int) -> None:
            fence = worker_pb2.Fence(sandbox_id=sandbox_id, generation=generation)
            request = worker_pb2.ForgetSandboxRequest(fence=fence)
            async with turns:
                try:
                    await answer_of(worker.ForgetSandbox(request, timeout=COMMAND_SECONDS))
                except ServiceError as error:
                    log.warning("could not collect", id=sandbox_id, why=error.message)

        try:
            await asyncio.gather(*(forget(*each) for each in findings.moved.items()))
            await asyncio.gather(*(remove(id, is_sandbox=True) for id in findings.orphans))
            await asyncio.gather(
                *(remove(id, is_sandbox=False) for id in findings.unreferenced_snapshots)
            )
        finally:
            del self._running[report.worker_id]
