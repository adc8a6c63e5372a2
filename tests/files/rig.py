"""The real client, gateway, worker's file service and agent, with no VM and a fake controller.

The agent is a plain process, so a sandbox's files are those of a temporary folder.
"""

import asyncio
import contextlib
import tempfile
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

from sandmesh.v1 import files_pb2_grpc, sandboxes_pb2, sessions_pb2
from sandmesh_common import rpc
from sandmesh_common.ids import new_id
from sandmesh_common.internal.v1.controller_pb2 import RouteSandboxRequest, RouteSandboxResponse
from sandmesh_common.rpc import Service
from sandmesh_worker.api.files import FileServicer
from sandmesh_worker.storage.records import State
from tests.files.local_agent import local_agent
from tests.gateway.deployment import deploy
from tests.gateway.fake_service import FakeService


class FakeSandbox:
    """Also the registry that holds only it."""

    def __init__(self, guest):
        self.guest = guest
        self.record = SimpleNamespace(state=State.RUNNING)

    def get(self, sandbox_id):
        return self

    @contextlib.asynccontextmanager
    async def calling(self):
        yield self.guest


class Rig:
    def __init__(self, deployment, home):
        self.api = deployment.api
        self.url = deployment.settings.management_url
        self.api_key = deployment.first.api_key
        self.deployment = deployment
        self.sandbox_id = new_id("sbx")
        # The working directory of the sandbox's users.
        self.home = home
        self.wakes = 0

    def open_session(self) -> sessions_pb2.Session:
        session_id, token = self.deployment.attach(
            self.deployment.operator, kind="SESSION_KIND_SANDBOX", sandbox_id=self.sandbox_id
        )
        url = f"{self.deployment.settings.data_plane_url}/v1/sessions/{session_id}"
        expiry = {"seconds": int(time.time()) + 10**5}
        return sessions_pb2.Session(id=session_id, token=token, url=url, expire_time=expiry)

    def pause(self):
        """As a suspend does. The next call wakes it."""
        self._in_worker(self.sandbox.guest.paused)

    def resume(self):
        self._in_worker(self.sandbox.guest.resumed)

    def children(self) -> list[str]:
        return Path(f"/proc/{self.agent.pid}/task/{self.agent.pid}/children").read_text().split()

    def _in_worker(self, function):
        async def call():
            function()

        asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    def _route(self, call):
        if RouteSandboxRequest.FromString(call.request).wake:
            self.wakes += 1
            self.resume()
        yield RouteSandboxResponse(data_address=f"unix:{self._socket}")

    async def _work(self, started):
        self._loop, self._stop = asyncio.get_running_loop(), asyncio.Event()
        self._socket = self.deployment.settings.run_dir / "rpc" / "files.sock"
        async with local_agent(self.deployment.home, self.home) as self.agent:
            self.sandbox = FakeSandbox(self.agent.guest)
            servicer = FileServicer(self.sandbox)
            async with rpc.serve_socket(
                self._socket,
                lambda server: files_pb2_grpc.add_FileServiceServicer_to_server(servicer, server),
            ):
                started.set_result(None)
                await self._stop.wait()


@contextlib.contextmanager
def open_rig():
    with deploy() as deployment, tempfile.TemporaryDirectory(prefix="sandmesh-files-") as home:
        rig, started = Rig(deployment, Path(home)), Future()
        rig.home.chmod(0o755)
        address = rpc.address(
            deployment.settings, callee=Service.CONTROLLER, caller=Service.GATEWAY
        )
        with contextlib.closing(FakeService(address)) as controller:
            rig.controller = controller
            controller.scripts["RouteSandbox"] = rig._route
            controller.scripts["CreateSession"] = lambda call: [rig.open_session()]
            controller.answer("GetSandbox", sandboxes_pb2.Sandbox(id=rig.sandbox_id))
            thread = threading.Thread(target=lambda: asyncio.run(rig._work(started)), daemon=True)
            thread.start()
            started.result(60)
            try:
                yield rig
            finally:
                rig._loop.call_soon_threadsafe(rig._stop.set)
                thread.join()
