"""Garbage-collects workers: has them remove the sandboxes and snapshots that no row refers to."""

import asyncio

import structlog

from sandmesh_common.errors import ServiceError
from sandmesh_common.internal.v1 import worker_pb2
from sandmesh_controller.clients import Clients, answer_of
from sandmesh_controller.db.runner import TransactionRunner
from sandmesh_controller.db.worker_info import WorkerInfo
from sandmesh_controller.gc.store_gc import StoreCollector
from sandmesh_controller.gc.unknown_ids import UnknownIds
from sandmesh_controller.limits import MAX_COLLECTIONS, ORDER_SECONDS
from sandmesh_controller.sandbox_reports import fetching, storing
from sandmesh_controller.workers.reports import Findings

log = structlog.get_logger()


class WorkerCollector:
    """Removes the garbage in each report, trying once. What is left is in the next report."""

    def __init__(self, db: TransactionRunner, clients: Clients, tasks: asyncio.TaskGroup) -> None:
        self._store_gc = StoreCollector(db, clients, tasks)
        self._unknown_ids = UnknownIds()
        self._db = db
        self._clients = clients
        self._tasks = tasks
        self._running: dict[str, asyncio.Task[None]] = {}
        self._closed = False

    def collect(self, worker: WorkerInfo, findings: Findings) -> None:
        self._unknown_ids.note(worker.id, findings.unknown)
        if not self._closed:
            self._store_gc.offer(worker)
        garbage = findings.orphans or findings.moved or findings.unreferenced_snapshots
        if garbage and worker.id not in self._running and not self._closed:
            self._running[worker.id] = self._tasks.create_task(self._sweep(worker, findings))

    def close(self) -> None:
        self._closed = True
        self._store_gc.close()
        for task in self._running.values():
            task.cancel()

    async def _delete_sandbox(self, worker: WorkerInfo, sandbox_id: str) -> None:
        """Deletes it on the worker, and completes a report that was left waiting for that."""
        order = worker_pb2.DeleteSandboxRequest(sandbox_id=sandbox_id)
        client = self._clients.worker(worker)
        answer = await answer_of(client.DeleteSandbox(order, timeout=ORDER_SECONDS))
        if answer.HasField("stay"):
            await fetching.store(
                self._db,
                lambda tx: storing.store_deleted(tx, sandbox_id, worker.id, answer.stay),
                lock_key=worker.id,
                durable=True,
            )

    async def _sweep(self, worker: WorkerInfo, findings: Findings) -> None:
        client = self._clients.worker(worker)
        semaphore = asyncio.Semaphore(MAX_COLLECTIONS)

        async def remove(garbage_id: str, *, is_sandbox: bool) -> None:
            async with semaphore:
                try:
                    if is_sandbox:
                        await self._delete_sandbox(worker, garbage_id)
                    else:
                        snapshot = worker_pb2.DeleteSnapshotRequest(snapshot_id=garbage_id)
                        await answer_of(client.DeleteSnapshot(snapshot, timeout=ORDER_SECONDS))
                except ServiceError as error:
                    log.warning("could not collect", id=garbage_id, why=error.message)

        async def forget(sandbox_id: str, generation: int) -> None:
            fence = worker_pb2.Fence(sandbox_id=sandbox_id, generation=generation)
            request = worker_pb2.ForgetSandboxRequest(fence=fence)
            async with semaphore:
                try:
                    await answer_of(client.ForgetSandbox(request, timeout=ORDER_SECONDS))
                except ServiceError as error:
                    log.warning("could not collect", id=sandbox_id, why=error.message)

        try:
            await asyncio.gather(*(forget(*each) for each in findings.moved.items()))
            await asyncio.gather(*(remove(id, is_sandbox=True) for id in findings.orphans))
            await asyncio.gather(
                *(remove(id, is_sandbox=False) for id in findings.unreferenced_snapshots)
            )
        finally:
            del self._running[worker.id]
