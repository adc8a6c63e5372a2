"""Follows a process's stream to its end, and attaches again after a cut. E2B clients would not."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from sandmesh._backoff import Backoff
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_gateway.e2b import limits
from sandmesh_gateway.e2b.credentials import SandboxAccess
from sandmesh_gateway.e2b.native import OnEvent

# The method and the fields of the next attempt.
NextCall = Callable[[], tuple[str, Mapping[str, object]]]


@dataclass
class Reattacher:
    """One stream's position, which the reader of its events keeps up to date."""

    access: SandboxAccess
    offset: int = 0
    ended: bool = False

    async def follow(self, next_call: NextCall, on_event: OnEvent) -> None:
        backoff = Backoff(*limits.BACKOFF_SECONDS)

        async def forward(event: Any) -> None:
            backoff.reset()
            await on_event(event)

        while not self.ended:
            method, request = next_call()
            try:
                session = await self.access.session()
                await session.stream(method, forward, offset=self.offset, **request)
                if not self.ended:
                    raise ServiceError(Reason.UNAVAILABLE, "the output was cut; connect again")
            except ServiceError as error:
                delay = backoff.next_delay_within(limits.RETRY_SECONDS, at_least=error.retry_after)
                if error.reason is not Reason.UNAVAILABLE or self.ended or delay is None:
                    raise
                await asyncio.sleep(delay)
