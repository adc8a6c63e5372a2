"""Runs one sandbox's orders one at a time."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from typing import TypeVar

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.worker_pb2 import Fence
from sandmesh_worker.failures import explain
from sandmesh_worker.sandbox.worker import Worker
from sandmesh_worker.storage.records import SandboxRecord
from sandmesh_worker.threads import to_completion

Result = TypeVar("Result")


class OrderQueue:
    """A first-in, first-out queue, which refuses an order whose fence is older than the last."""

    def __init__(self, worker: Worker, record: SandboxRecord) -> None:
        self._worker = worker
        self._sandbox_id = record.id
        self._fence = (record.generation, record.sequence)
        # The fence of a start that failed without taking its generation.
        self._refused = (0, 0)
        self._lock = asyncio.Lock()
        self._orders: set[asyncio.Task[object]] = set()
        self._closed = False

    @property
    def sequence(self) -> int:
        """The sequence number of the latest order that has begun."""
        return self._fence[1]

    async def drained(self) -> None:
        """Waits for the orders that are in the queue now."""
        if self._lock.locked():
            async with self._lock:
                pass

    def submit(
        self, action: str, fence: Fence | None, work: Callable[[], Awaitable[Result]]
    ) -> asyncio.Task[Result]:
        """Queues an order. Only a delete, or the worker's end, interrupts it."""

        async def run() -> Result:
            async with self._lock:
                if self._closed:
                    raise self._deleted()
                if fence is not None:
                    self._pass(fence)
                try:
                    return await work()
                except Exception as error:
                    self._worker.report_now.set()
                    raise explain(error, action, self._worker.capacity.disk.use) from error

        task = self._worker.spawn(run())
        self._orders.add(task)
        task.add_done_callback(self._orders.discard)
        return task

    def withdraw(self, generation: int) -> None:
        """Goes back to `generation`, whose VM outlives the start that has just been refused."""
        self._refused, self._fence = self._fence, (generation, self.sequence)

    def _pass(self, fence: Fence) -> None:
        asked = (fence.generation, fence.sequence)
        if asked < self._fence or (asked <= self._refused and fence.sequence < self.sequence):
            raise ServiceError(Reason.STALE_COMMAND, "a later order came first")
        self._fence = asked

    async def beside(self, work: Callable[[], Coroutine[None, None, Result]]) -> Result:
        """Runs work that holds up no order, and that a delete or its caller's leaving ends."""
        if self._closed:
            raise self._deleted()
        self._orders.add(task := self._worker.spawn(work()))
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            await to_completion(asyncio.wait([task]))
            self._orders.discard(task)
        if task.cancelled():
            stopping = ServiceError(Reason.UNAVAILABLE, "the worker is stopping; try again")
            raise self._deleted() if self._closed else stopping
        return task.result()

    @asynccontextmanager
    async def last(self) -> AsyncIterator[ServiceError]:
        """Closes the queue for a delete: cancels every order, and yields what later ones get."""
        self._closed = True
        for task in self._orders:
            task.cancel()
        async with self._lock:
            yield self._deleted()

    def _deleted(self) -> ServiceError:
        return ServiceError(Reason.NOT_FOUND, f"sandbox {self._sandbox_id} was deleted")
