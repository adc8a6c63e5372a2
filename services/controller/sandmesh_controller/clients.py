"""gRPC clients of the workers and the token service, and retries of their calls."""

import asyncio
import time
from collections.abc import Awaitable
from typing import TYPE_CHECKING, TypeVar

import grpc

from sandmesh._backoff import Backoff
from sandmesh_common import rpc
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import (
    authority_pb2_grpc,
    builds_pb2_grpc,
    comparisons_pb2_grpc,
    worker_pb2_grpc,
)
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_controller.db.worker_info import WorkerInfo
from sandmesh_controller.limits import QUERY_SECONDS, RESTART_SECONDS, RETRY_SECONDS

if TYPE_CHECKING:
    from sandmesh_common.internal.v1.builds_pb2_grpc import BuildServiceAsyncStub as Builds
    from sandmesh_common.internal.v1.comparisons_pb2_grpc import ComparisonServiceAsyncStub
    from sandmesh_common.internal.v1.worker_pb2_grpc import DiskServiceAsyncStub as Disk
    from sandmesh_common.internal.v1.worker_pb2_grpc import MachineServiceAsyncStub as Machines

R = TypeVar("R")
T = TypeVar("T")


class Clients:
    """The stubs of the token service and of each worker."""

    def __init__(self, settings: TransportSettings) -> None:
        dialer = rpc.Dialer(settings, rpc.Service.CONTROLLER)
        self._tokens_channel = channel = dialer.service(rpc.Service.TOKENS)
        self._workers = rpc.ChannelPool(dialer.worker)
        self._builders = rpc.ChannelPool(dialer.worker)
        self.tokens = authority_pb2_grpc.AttachmentTokenServiceStub(channel)
        self.directory = authority_pb2_grpc.DirectoryServiceStub(channel)

    def worker(self, worker: WorkerInfo) -> "Machines":
        """The stub for a worker's sandboxes."""
        return worker_pb2_grpc.MachineServiceStub(self._workers.get(worker.control_address))

    def disk(self, worker: WorkerInfo) -> "Disk":
        """The stub for a worker's disk."""
        return worker_pb2_grpc.DiskServiceStub(self._workers.get(worker.control_address))

    def builder(self, worker: WorkerInfo) -> "Builds":
        """The stub for a worker's builds.

        It has a connection of its own, so that an upload holds up no sandbox's order.
        """
        return builds_pb2_grpc.BuildServiceStub(self._builders.get(worker.control_address))

    def comparer(self, worker: WorkerInfo) -> "ComparisonServiceAsyncStub":
        """The stub for a worker's comparisons. Their answers are large, as uploads are."""
        return comparisons_pb2_grpc.ComparisonServiceStub(
            self._builders.get(worker.control_address)
        )

    async def close(self) -> None:
        await asyncio.gather(
            self._tokens_channel.close(), self._workers.close(), self._builders.close()
        )


async def answer_of(call: Awaitable[T]) -> T:
    """Awaits a gRPC call, and raises its failure as a `ServiceError`."""
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise ServiceError.from_rpc(error) from None


async def with_retries(method: "grpc.aio.UnaryUnaryMultiCallable[R, T]", request: R) -> T:
    """Makes a call that is safe to repeat, and retries it while its service restarts."""
    deadline = time.monotonic() + RESTART_SECONDS
    backoff = Backoff(*RETRY_SECONDS)
    while True:
        try:
            return await answer_of(method(request, timeout=QUERY_SECONDS))
        except ServiceError as error:
            if error.reason is not Reason.UNAVAILABLE or time.monotonic() > deadline:
                raise
        await asyncio.sleep(backoff.next_delay())
