"""Broadcasts to the service's replicas through the database's notifications."""

import asyncio
import contextlib
import secrets
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

import sqlalchemy as sa

from sandmesh_common.database import Database
from sandmesh_common.errors import ServiceError
from sandmesh_tokens import limits


@dataclass
class _Broadcast:
    """The acknowledgements that one broadcast has had so far."""

    acknowledged: set[int] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Replicas:
    """Runs a topic's handler on every replica.

    This only makes a change prompt. A replica that misses one finds it within a second.
    """

    def __init__(self, database: Database) -> None:
        self._database = database
        self._handlers: dict[str, Callable[[], Awaitable[None]]] = {}
        self._pending: dict[str, _Broadcast] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        database.on_notice = self._on_notice

    def subscribe(self, topic: str, handler: Callable[[], Awaitable[None]]) -> None:
        self._handlers[topic] = handler

    async def broadcast(self, topic: str) -> None:
        """Runs the handler here and on the others, and waits a bounded time for those."""
        if self._database.shared:
            await asyncio.gather(self._handlers[topic](), self._broadcast_to_others(topic))
        else:
            await self._handlers[topic]()

    async def aclose(self) -> None:
        self._database.on_notice = lambda keys: None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _broadcast_to_others(self, topic: str) -> None:
        name = secrets.token_hex(8)
        pending = self._pending[name] = _Broadcast()

        def publish(sql: sa.Connection) -> set[int]:
            if others := self._database.other_replicas(sql):
                self._database.notify(sql, [f"ask {name} {topic}"])
            return others

        try:
            # The change is committed, so its caller must not be told that it failed.
            with contextlib.suppress(TimeoutError, ServiceError):
                async with asyncio.timeout(limits.ACKNOWLEDGE_SECONDS):
                    others = await self._database.write(publish)
                    while not others <= pending.acknowledged:
                        await pending.changed.wait()
                        pending.changed.clear()
        finally:
            del self._pending[name]

    def _on_notice(self, keys: list[str] | None) -> None:
        for key in keys or ():
            match key.split():
                case ["ask", name, topic]:
                    task = asyncio.create_task(self._handle(name, topic))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
                case ["done", name, replica] if name in self._pending:
                    self._pending[name].acknowledged.add(int(replica))
                    self._pending[name].changed.set()

    async def _handle(self, name: str, topic: str) -> None:
        done = [f"done {name} {self._database.replica}"]
        with contextlib.suppress(ServiceError):
            # One that is still starting has no gateway yet, and has signed nothing.
            if handler := self._handlers.get(topic):
                await handler()
            await self._database.write(lambda sql: self._database.notify(sql, done))
