"""Does a piece of work once for all who ask, such as the build that concurrent samples need."""

import asyncio
from collections import Counter
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar

from sandmesh._async import runtime

T = TypeVar("T")


class Shared(Generic[T]):
    """Remembers results by key. Work that fails is tried again by the next to ask."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[T]] = {}
        self._running: set[asyncio.Task[T]] = set()
        self._waiting: Counter[asyncio.Task[T]] = Counter()

    async def get(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Waits for the key's result. The last caller to be cancelled also cancels the work."""
        task = self._tasks.get(key)
        if task is None or (task.done() and (task.cancelled() or task.exception())):
            task = self._tasks[key] = asyncio.create_task(work())
            self._running.add(task)
            task.add_done_callback(self._running.discard)
        self._waiting[task] += 1
        try:
            await asyncio.wait([task])
            return task.result()
        finally:
            self._waiting[task] -= 1
            if not self._waiting[task]:
                del self._waiting[task]
                if not task.done():
                    del self._tasks[key]
                    await stop(task)

    def forget(self, key: Hashable, result: T) -> None:
        """Has the work done again, unless another caller has already replaced this `result`."""
        task = self._tasks.get(key)
        ended = task and task.done() and not task.cancelled() and not task.exception()
        if task and ended and task.result() == result:
            del self._tasks[key]

    async def close(self) -> None:
        """Cancels the work that is under way, and waits until it has cleaned up."""
        await asyncio.gather(*map(stop, [*self._running]))


async def stop(task: asyncio.Task[Any]) -> None:
    """Cancels a task and waits until it has cleaned up, even if the caller is cancelled too."""

    async def wait() -> None:
        await asyncio.gather(task, return_exceptions=True)

    # A second cancellation would cut its cleaning up short.
    if not task.cancelling():
        task.cancel()
    await runtime.run_shielded(wait)
