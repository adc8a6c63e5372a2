"""Transfers that any number of callers wait for, and that each happen once."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable
from typing import Any


class Flights:
    """Callers also share a failure, so that none waits out a dead store after another has."""

    def __init__(self) -> None:
        self._tasks: dict[Hashable, asyncio.Task[None]] = {}

    def __bool__(self) -> bool:
        return bool(self._tasks)

    def __contains__(self, goal: Hashable) -> bool:
        return goal in self._tasks

    async def join(self, goal: Hashable, work: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """A caller that is cancelled leaves the work to the others."""
        if goal not in self._tasks:
            self._tasks[goal] = asyncio.create_task(work())
            self._tasks[goal].add_done_callback(lambda task: self._land(goal, task))
        task = self._tasks[goal]
        await asyncio.wait([task])
        task.result()

    def _land(self, goal: Hashable, task: asyncio.Task[None]) -> None:
        del self._tasks[goal]
        if not task.cancelled():
            # Its callers may all have gone.
            task.exception()
