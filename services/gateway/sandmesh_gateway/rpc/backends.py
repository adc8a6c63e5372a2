"""Finds the service that answers a call: tokens, the controller, or a sandbox's worker."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import TypeVar

import grpc

from sandmesh_common import rpc
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import controller_pb2_grpc
from sandmesh_common.internal.v1.authority_pb2 import Attachment
from sandmesh_common.internal.v1.controller_pb2 import RouteSandboxRequest
from sandmesh_common.rpc import Service
from sandmesh_common.settings import Settings
from sandmesh_gateway import limits
from sandmesh_gateway.lru import LruCache

T = TypeVar("T")
Attempt = Callable[[grpc.aio.Channel], Awaitable[T]]

_MAY_HAVE_MOVED = (Reason.NOT_FOUND, Reason.UNAVAILABLE)


class Backends:
    """The channels to the services behind the gateway, and a cache of each sandbox's worker."""

    def __init__(self, settings: Settings) -> None:
        self._dialer = rpc.Dialer(settings, Service.GATEWAY)
        self._services = {
            service: self._dialer.service(service)
            for service in (Service.TOKENS, Service.CONTROLLER)
        }
        self._workers: dict[str, grpc.aio.Channel] = {}
        self._routes: LruCache[str, tuple[str, float]] = LruCache(limits.MAX_CACHED_ROUTES)

    def channel(self, service: Service) -> grpc.aio.Channel:
        return self._services[service]

    async def call_service(self, service: Service, attempt: Attempt[T]) -> T:
        return await self._call(self._services[service], service, attempt)

    async def call_worker(
        self, attachment: Attachment, attempt: Attempt[T], *, confirm_route: bool = False
    ) -> T:
        """Runs `attempt` on the sandbox's worker.

        It retries once if the sandbox has moved, and once after waking it if it is parked.

        `confirm_route` is for a call that a worker answers even for a parked sandbox. A worker that
        the sandbox has just left would answer it from what it has kept.
        """
        address = await self._cached_route(attachment, 0 if confirm_route else limits.ROUTE_SECONDS)
        may_move = may_wake = True
        while True:
            try:
                return await self._call(self._worker(address), Service.WORKER, attempt)
            except ServiceError as error:
                if error.reason is Reason.WRONG_STATE and may_wake:
                    may_wake = False
                    address = await self._fetch_route(attachment, wake=True)
                elif error.reason in _MAY_HAVE_MOVED and may_move:
                    may_move = False
                    tried, address = address, await self._fetch_route(attachment)
                    # The same worker may already have acted on the request.
                    if address == tried:
                        raise
                else:
                    raise

    async def close(self) -> None:
        channels = (*self._services.values(), *self._workers.values())
        await asyncio.gather(*(channel.close() for channel in channels))

    async def _cached_route(self, attachment: Attachment, max_age: float) -> str:
        if (cached := self._routes.get(attachment.sandbox_id)) is None:
            return await self._fetch_route(attachment)
        address, checked_time = cached
        if time.monotonic() - checked_time < max_age:
            return address
        # The data plane goes on without the controller, so only one call in a while waits for it.
        self._routes.put(attachment.sandbox_id, (address, time.monotonic()))
        try:
            async with asyncio.timeout(limits.CONFIRM_ROUTE_SECONDS):
                return await self._fetch_route(attachment)
        except (ServiceError, TimeoutError):
            return address

    async def _fetch_route(self, attachment: Attachment, *, wake: bool = False) -> str:
        request = RouteSandboxRequest(
            project_id=attachment.project_id, sandbox_id=attachment.sandbox_id, wake=wake
        )

        async def ask(channel: grpc.aio.Channel) -> str:
            answer = await controller_pb2_grpc.RouteServiceStub(channel).RouteSandbox(request)
            return str(answer.data_address)

        # If the controller cannot answer, the old route stays: its worker may come back first.
        address = await self.call_service(Service.CONTROLLER, ask)
        self._routes.put(attachment.sandbox_id, (address, time.monotonic()))
        return address

    def _worker(self, address: str) -> grpc.aio.Channel:
        if address not in self._workers:
            self._workers[address] = self._dialer.worker(address)
        return self._workers[address]

    async def _call(self, channel: grpc.aio.Channel, service: Service, attempt: Attempt[T]) -> T:
        """Waits a bounded time for the channel to connect, and then runs `attempt`."""
        # Not gRPC's wait_for_ready, which would wait as long as the call itself may last.
        waited, delay = 0.0, 0.001
        while channel.get_state(try_to_connect=True) is not grpc.ChannelConnectivity.READY:
            if waited >= limits.CONNECT_SECONDS:
                raise ServiceError(Reason.UNAVAILABLE, f"the {service} service is down; try again")
            await asyncio.sleep(delay)
            waited, delay = waited + delay, min(2 * delay, 0.05)
        try:
            return await attempt(channel)
        except grpc.aio.AioRpcError as error:
            raise ServiceError.from_rpc(error) from None
