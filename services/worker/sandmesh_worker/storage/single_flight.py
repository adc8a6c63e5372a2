"""Merges concurrent requests for the same transfer into one."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any


class SingleFlight:
    """Runs at most one task for each key, and gives its outcome to every caller.

    Callers also share a failure, so that none waits out a dead store after another has.
    """

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def run(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Starts `work`, or waits for the key's running task. Cancelling leaves that running."""
        if key not in self._tasks:
            self._tasks[key] = asyncio.create_task(work())
            self._tasks[key].add_done_callback(lambda task: self._finish(key, task))
        task = self._tasks[key]
        await asyncio.wait([task])
        task.result()

    def _finish(self, key: Hashable, task: asyncio.Task[None]) -> None:
        del self._tasks[key]
        if not task.cancelled():
            # Its callers may all have gone.
            task.exception()
