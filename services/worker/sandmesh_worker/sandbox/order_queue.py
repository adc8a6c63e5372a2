"""The line in which one sandbox's commands wait."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.worker_pb2 import Fence
from sandmesh_worker.failures import explain
from sandmesh_worker.sandbox.node import Node
from sandmesh_worker.storage.records import SandboxRecord

Result = TypeVar("Result")


class Turns:
    def __init__(self, node: Node, record: SandboxRecord) -> None:
        self._node = node
        self._sandbox_id = record.id
        self._fence = (record.generation, record.sequence)
        self._lock = asyncio.Lock()
        self._commands: set[asyncio.Task[object]] = set()
        self._closed = False

    @property
    def sequence(self) -> int:
        """Of the latest command that has had its turn."""
        return self._fence[1]

    def submit(
        self, action: str, fence: Fence | None, work: Callable[[], Awaitable[Result]]
    ) -> asyncio.Task[Result]:
        """Queues a command. Only a delete, or the worker's end, interrupts it."""

        async def run() -> Result:
            async with self._lock:
                if self._closed:
                    raise self._deleted()
                if fence is not None:
                    if (fence.generation, fence.sequence) < self._fence:
                        raise ServiceError(Reason.STALE_COMMAND, "a later command came first")
                    self._fence = (fence.generation, fence.sequence)
                try:
                    return await work()
                except Exception as error:
                    self._node.news.set()
                    raise explain(error, action) from error

        task = self._node.spawn(run())
        self._commands.add(task)
        task.add_done_callback(self._commands.discard)
        return task

    @asynccontextmanager
    async def last(self) -> AsyncIterator[ServiceError]:
        """A delete's turn. It interrupts every command, and gives the error that later ones get."""
        self._closed = True
        for task in self._commands:
            task.cancel()
        async with self._lock:
            yield self._deleted()

    def _deleted(self) -> ServiceError:
        return ServiceError(Reason.NOT_FOUND, f"sandbox {self._sandbox_id} was deleted")
