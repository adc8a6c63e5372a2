"""Has every replica do something, and waits until each has, through the database's notices."""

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
class _Question:
    answered: set[int] = field(default_factory=set)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Replicas:
    """This only makes a change prompt. A replica that misses one finds it within a second."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._actions: dict[str, Callable[[], Awaitable[None]]] = {}
        self._questions: dict[str, _Question] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        database.on_notice = self._hear

    def answer(self, topic: str, action: Callable[[], Awaitable[None]]) -> None:
        self._actions[topic] = action

    async def ask_all(self, topic: str) -> None:
        if self._database.shared:
            await asyncio.gather(self._actions[topic](), self._ask_others(topic))
        else:
            await self._actions[topic]()

    async def aclose(self) -> None:
        self._database.on_notice = lambda keys: None
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _ask_others(self, topic: str) -> None:
        name = secrets.token_hex(8)
        question = self._questions[name] = _Question()

        def ask(sql: sa.Connection) -> set[int]:
            if others := self._database.other_replicas(sql):
                self._database.notify(sql, [f"ask {name} {topic}"])
            return others

        try:
            # The change is committed, so its caller must not be told that it failed.
            with contextlib.suppress(TimeoutError, ServiceError):
                async with asyncio.timeout(limits.ACKNOWLEDGE_SECONDS):
                    others = await self._database.write(ask)
                    while not others <= question.answered:
                        await question.changed.wait()
                        question.changed.clear()
        finally:
            del self._questions[name]

    def _hear(self, keys: list[str] | None) -> None:
        for key in keys or ():
            match key.split():
                case ["ask", name, topic]:
                    task = asyncio.create_task(self._act(name, topic))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
                case ["done", name, replica] if name in self._questions:
                    self._questions[name].answered.add(int(replica))
                    self._questions[name].changed.set()

    async def _act(self, name: str, topic: str) -> None:
        done = [f"done {name} {self._database.replica}"]
        with contextlib.suppress(ServiceError):
            # One that is still starting has no gateway yet, and has signed nothing.
            if action := self._actions.get(topic):
                await action()
            await self._database.write(lambda sql: self._database.notify(sql, done))
