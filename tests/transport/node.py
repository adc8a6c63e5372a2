"""A node with real enrolment, transport and egress CA, whose VMs are fake."""

import asyncio
import contextlib
import functools
import time

import grpc

from sandmesh_common import rpc
from sandmesh_common.internal.v1 import controller_pb2_grpc, egress_pb2_grpc, worker_pb2_grpc
from sandmesh_common.rpc.names import Service, worker_address
from sandmesh_egress.api import EgressServicer
from sandmesh_egress.proxy.ca import CertificateAuthority
from sandmesh_egress.proxy.delegation import Issuer
from sandmesh_worker.enrolment import enrolled, node_identity
from tests.controller.fake_worker import FakeWorker
from tests.transport.wires import offer


class FakeNode:
    def __init__(self, settings) -> None:
        self.settings = settings
        self.identity = node_identity(settings)
        self.id = self.identity.worker_id
        self.address = worker_address(settings, self.id, Service.CONTROLLER)
        self.worker = FakeWorker(self.id, self.address, time.time)
        path = settings.make_state_dir("egress") / "intermediate.pem"
        self.issuer = Issuer(CertificateAuthority.create("Its own"), path)
        self.guests_trust = []

    async def report(self, **changes):
        report = self.worker.make_report()
        report.data_address = self.address
        for name, value in changes.items():
            setattr(report, name, value)
        return await controller_pb2_grpc.ReportServiceStub(self.channel).Report(report, timeout=30)

    async def keep_reporting(self) -> None:
        while True:
            with contextlib.suppress(grpc.aio.AioRpcError):
                await self.report()
            await asyncio.sleep(1)

    @contextlib.asynccontextmanager
    async def running(self):
        settings = self.settings
        egress = functools.partial(
            egress_pb2_grpc.add_EgressServiceServicer_to_server,
            EgressServicer(None, None, self.issuer),
        )
        machines = functools.partial(
            worker_pb2_grpc.add_MachineServiceServicer_to_server, self.worker
        )
        callers = {Service.CONTROLLER: machines, Service.GATEWAY: offer("Test", self.id.encode())}
        dialer = rpc.Dialer(settings, Service.WORKER, self.identity)
        async with (
            rpc.serve_callers(settings, Service.EGRESS, {Service.WORKER: egress}),
            enrolled(settings, self.identity, self.guests_trust.append),
            rpc.serve_callers(settings, Service.WORKER, callers, self.identity),
            dialer.service(Service.CONTROLLER) as self.channel,
        ):
            yield self
