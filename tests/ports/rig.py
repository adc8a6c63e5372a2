"""The real gateway, tokens, controller, relay and agent, with no VM.

The agent is a plain process, so a sandbox's ports are those of the test's own loopback.
"""

import asyncio
import contextlib
import threading
import time
from concurrent.futures import Future

from sandmesh import Client
from sandmesh.v1 import ports_pb2_grpc
from sandmesh.v1.sandboxes_pb2 import STATE_RUNNING
from sandmesh_checks.harness.stack import free_ports
from sandmesh_common import rpc
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import controller_pb2_grpc, worker_pb2_grpc
from sandmesh_common.rpc import Service
from sandmesh_worker.api.ports import PortSessionServicer
from tests.controller.fake_worker import FakeWorker
from tests.files.local_agent import local_agent
from tests.gateway.deployment import deploy


class FakeRegistry:
    def __init__(self, worker, guest):
        self._worker, self._guest = worker, guest
        # The sandbox of each connection that was made.
        self.dialled = []

    def get(self, sandbox_id):
        registry = self

        class FakeSandbox:
            @contextlib.asynccontextmanager
            async def calling(self):
                if registry._worker._machine(sandbox_id).seen.state != STATE_RUNNING:
                    raise ServiceError(Reason.WRONG_STATE, "it is parked")
                registry.dialled.append(sandbox_id)
                yield registry._guest

        return FakeSandbox()


async def _work(deployment, started):
    settings = deployment.settings
    path = settings.run_dir / "rpc" / "fake-worker.sock"
    worker = FakeWorker("wrk_fake", f"unix:{path}", time.time)
    controller = rpc.address(settings, callee=Service.CONTROLLER, caller=Service.WORKER)
    async with local_agent(deployment.home, deployment.home) as agent:
        registry, stop = FakeRegistry(worker, agent.guest), threading.Event()

        def register(server):
            worker_pb2_grpc.add_MachineServiceServicer_to_server(worker, server)
            servicer = PortSessionServicer(registry)
            ports_pb2_grpc.add_PortSessionServiceServicer_to_server(servicer, server)

        async with rpc.serve_socket(path, register), rpc.connect(controller) as channel:
            while not stop.is_set():
                report = worker.make_report()
                report.data_address = worker.address
                stub = controller_pb2_grpc.ReportServiceStub(channel)
                await stub.Report(report, wait_for_ready=True)
                if not started.done():
                    started.set_result((registry, stop))
                await asyncio.to_thread(stop.wait, 2)


@contextlib.contextmanager
def open_rig():
    listen, data_listen = free_ports(2)
    settings = {
        "listen": f"127.0.0.1:{listen}",
        "data_listen": f"127.0.0.1:{data_listen}",
        # Under this, as under a real domain, previews are one site and can share cookies.
        "preview_domain": f"previews.localhost:{data_listen}",
    }
    with deploy(start=False, **settings) as rig:
        rig.start(Service.TOKENS, Service.GATEWAY, Service.CONTROLLER)
        rig.bootstrap()
        started = Future()
        thread = threading.Thread(target=lambda: asyncio.run(_work(rig, started)), daemon=True)
        thread.start()
        rig.registry, stop = started.result(60)
        rig.token = rig.api.exchange(rig.first.api_key)["accessToken"]
        try:
            with Client(url=rig.settings.management_url, api_key=rig.first.api_key) as rig.client:
                yield rig
        finally:
            stop.set()
            thread.join()
