"""Wakes callers that wait for an operation, a sandbox or a project's events."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator

from sandmesh_controller.db.operation_models import Operation
from sandmesh_controller.limits import BACKSTOP_SECONDS


class Listener:
    """One caller's subscription to a key."""

    def __init__(self) -> None:
        self.event = asyncio.Event()
        # For an operation's id: its final row, if this replica has ended it.
        self.ended: Operation | None = None

    async def wait(self, timeout: float) -> None:
        """Returns when it is worth looking again, and after `timeout` at the latest."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(min(timeout, BACKSTOP_SECONDS)):
                await self.event.wait()
        self.event.clear()


class Signals:
    """Publishes and subscribes within this process, by key."""

    def __init__(self) -> None:
        self._listeners: dict[str, set[Listener]] = {}
        # Rises with every `send`, so that a late listener can tell that it has missed nothing.
        self.sends = 0

    @contextlib.contextmanager
    def listen(self, key: str) -> Iterator[Listener]:
        """Subscribes to a key. Enter it before the first read, so that no change is missed."""
        listener = Listener()
        listeners = self._listeners.setdefault(key, set())
        listeners.add(listener)
        try:
            yield listener
        finally:
            listeners.remove(listener)
            if not listeners:
                del self._listeners[key]

    def count(self, key: str) -> int:
        """How many listeners the key has."""
        return len(self._listeners.get(key, ()))

    def send(self, keys: Iterable[str] | None, ended: Iterable[Operation] = ()) -> None:
        """Wakes the keys' listeners. `None` wakes all, for when signals may have been lost."""
        self.sends += 1
        for operation in ended:
            for listener in self._listeners.get(operation.id, ()):
                listener.ended = operation
        for key in self._listeners if keys is None else keys:
            for listener in self._listeners.get(key, ()):
                listener.event.set()
