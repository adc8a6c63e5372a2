"""Lets the reader of a kept watch wait for the changes that the guest has yet to report."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from sandmesh_common.errors import ServiceError
from sandmesh_worker.api.files import limits
from sandmesh_worker.api.files.exchange import Exchange, malformed_reply


class CatchUp:
    """A barrier on a watch's stream: the agent answers a message after all earlier changes."""

    def __init__(self) -> None:
        self._exchange: Exchange | None = None
        # One question is open at a time, so a guest that answers none costs nothing.
        self._answered = asyncio.Event()
        self._answered.set()
        self._turn = asyncio.Lock()

    @contextmanager
    def over(self, exchange: Exchange | None) -> Iterator[None]:
        """Uses a stream while it lasts. Give None for an agent that would not answer."""
        self._exchange = exchange
        try:
            yield
        finally:
            self._exchange = None
            self._answered.set()

    def on_answer(self) -> None:
        if self._answered.is_set():
            raise malformed_reply()
        self._answered.set()

    async def wait(self) -> None:
        """Returns at once if the sandbox is parked. The watch itself reports a broken stream."""
        with suppress(TimeoutError, ServiceError):
            async with asyncio.timeout(limits.CATCH_UP_SECONDS), self._turn:
                await self._answered.wait()
                if self._exchange:
                    self._answered.clear()
                    await self._exchange.commit()
                    await self._answered.wait()
