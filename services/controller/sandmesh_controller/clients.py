"""Connections to the workers and the token service."""

import asyncio
import time
from collections.abc import Awaitable, Iterator
from typing import TYPE_CHECKING, TypeVar

import grpc
import sqlalchemy as sa

from sandmesh_common import rpc
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import authority_pb2_grpc, builds_pb2_grpc, worker_pb2_grpc
from sandmesh_common.internal.v1.controller_pb2 import ReportRequest
from sandmesh_common.settings import Settings
from sandmesh_controller.db.models import Worker
from sandmesh_controller.db.transaction import Transaction
from sandmesh_controller.limits import QUERY_SECONDS, RESTART_SECONDS, RETRY_SECONDS

if TYPE_CHECKING:
    from sandmesh_common.internal.v1.builds_pb2_grpc import BuildServiceAsyncStub as Builds
    from sandmesh_common.internal.v1.worker_pb2_grpc import MachineServiceAsyncStub as Machines

R = TypeVar("R")
T = TypeVar("T")

_WORKER = sa.select(Worker.report, Worker.lease_expire_time).where(Worker.id == sa.bindparam("id"))


class Peers:
    def __init__(self, settings: Settings) -> None:
        self._dialer = rpc.Dialer(settings, rpc.Service.CONTROLLER)
        self._workers: dict[str, Machines] = {}
        self._builders: dict[str, Builds] = {}
        channel = self._dialer.service(rpc.Service.TOKENS)
        self._channels = [channel]
        self.tokens = authority_pb2_grpc.AttachmentTokenServiceStub(channel)
        self.directory = authority_pb2_grpc.DirectoryServiceStub(channel)

    def worker(self, report: ReportRequest) -> "Machines":
        address = report.control_address
        if address not in self._workers:
            stub = worker_pb2_grpc.MachineServiceStub(self._connect(address))
            self._workers[address] = stub
        return self._workers[address]

    def builder(self, report: ReportRequest) -> "Builds":
        """On a connection of its own, so that an upload holds up no sandbox's command."""
        address = report.control_address
        if address not in self._builders:
            self._builders[address] = builds_pb2_grpc.BuildServiceStub(self._connect(address))
        return self._builders[address]

    def _connect(self, address: str) -> grpc.aio.Channel:
        self._channels.append(self._dialer.worker(address))
        return self._channels[-1]

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))


def load_worker(tx: Transaction, worker_id: str | None) -> tuple[ReportRequest, float]:
    """A worker's last report, which has its addresses, and the end of its lease."""
    report, lease_expire_time = tx.sql.execute(_WORKER, {"id": worker_id}).one()
    return ReportRequest.FromString(report), lease_expire_time


async def answer_of(call: Awaitable[T]) -> T:
    try:
        return await call
    except grpc.aio.AioRpcError as error:
        raise ServiceError.from_rpc(error) from None


async def patiently(method: "grpc.aio.UnaryUnaryMultiCallable[R, T]", request: R) -> T:
    """Makes a call that is safe to repeat, and waits out a restart of its service."""
    deadline = time.monotonic() + RESTART_SECONDS
    delays = backoff()
    while True:
        try:
            return await answer_of(method(request, timeout=QUERY_SECONDS))
        except ServiceError as error:
            if error.reason is not Reason.UNAVAILABLE or time.monotonic() > deadline:
                raise
        await asyncio.sleep(next(delays))


def backoff() -> Iterator[float]:
    delay, longest = RETRY_SECONDS
    while True:
        yield delay
        delay = min(delay * 2, longest)
