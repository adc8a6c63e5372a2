"""Caches which worker has each sandbox, so that the data plane seldom needs the controller."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.internal.v1.controller_pb2 import RouteSandboxRequest
from sandmesh_gateway import limits
from sandmesh_gateway.lru import LruCache

# The controller has looked, and the sandbox is not to be used. Any other error says nothing.
_FINAL = (Reason.NOT_FOUND, Reason.WRONG_STATE, Reason.WORKER_LOST)


class _Route(NamedTuple):
    # Empty once the controller has refused, so that no token's older route is used again.
    address: str
    checked_time: float


class Routes:
    """Gives the address of a sandbox's worker: from the cache, the token or the controller."""

    def __init__(self, ask: Callable[[RouteSandboxRequest], Awaitable[str]]) -> None:
        self._ask = ask
        self._cache: LruCache[str, _Route] = LruCache(limits.MAX_CACHED_ROUTES)

    async def get(self, attachment: Attachment, max_age: float) -> str:
        """Confirms a route that is older than `max_age`, and keeps it if nobody answers."""
        route = self._cache.get(attachment.sandbox_id)
        if route is None:
            age = max(0.0, time.time() - attachment.route_time)
            route = _Route(attachment.worker_address, time.monotonic() - age)
        if not route.address:
            return await self.fetch(attachment)
        if time.monotonic() - route.checked_time < max_age:
            return route.address
        # So that only one call in a while waits for a controller that is down.
        self._cache.put(attachment.sandbox_id, _Route(route.address, time.monotonic()))
        try:
            async with asyncio.timeout(limits.CONFIRM_ROUTE_SECONDS):
                return await self.fetch(attachment)
        except ServiceError as error:
            if error.reason in _FINAL:
                raise
        except TimeoutError:
            pass
        return route.address

    async def fetch(self, attachment: Attachment, *, wake: bool = False) -> str:
        """Asks the controller. With `wake`, it answers once the sandbox runs."""
        request = RouteSandboxRequest(
            project_id=attachment.project_id, sandbox_id=attachment.sandbox_id, wake=wake
        )
        try:
            address = await self._ask(request)
        except ServiceError as error:
            # A sandbox that may not be woken still has its worker, which has its output.
            if error.reason is Reason.NOT_FOUND or (error.reason in _FINAL and not wake):
                self._cache.put(attachment.sandbox_id, _Route("", 0.0))
            raise
        self._cache.put(attachment.sandbox_id, _Route(address, time.monotonic()))
        return address
