"""Stands in for any of the five services, so that a test can choose how it fails.

A test copies it into a folder as `fake_service.py`. It reads its faults from the files beside it,
and notes what happens to it in its log, since it may be able to write nowhere else.
"""

import asyncio
import os
import sys
import time
from pathlib import Path

import grpc

from sandmesh.v1 import sandboxes_pb2, tokens_pb2, tokens_pb2_grpc, workers_pb2, workers_pb2_grpc
from sandmesh_common import rpc
from sandmesh_common.errors import StartupError
from sandmesh_common.internal.v1 import (
    authority_pb2,
    authority_pb2_grpc,
    controller_pb2,
    controller_pb2_grpc,
)
from sandmesh_common.service_main import run_service
from sandmesh_common.settings import Settings

FOLDER = Path(__file__).parent


def note(event: str) -> None:
    os.write(1, f"event {time.monotonic_ns()} {event}\n".encode())


def fault(name: str) -> str:
    return (FOLDER / name).read_text() if (FOLDER / name).exists() else ""


class FakeApi(
    authority_pb2_grpc.BootstrapServiceServicer,
    controller_pb2_grpc.StackServiceServicer,
    tokens_pb2_grpc.TokenServiceServicer,
    workers_pb2_grpc.WorkerServiceServicer,
):
    async def Bootstrap(self, request, context):
        if request.stored_project_id:
            return authority_pb2.BootstrapResponse(project_id="first")
        return authority_pb2.BootstrapResponse(project_id="first", api_key=os.urandom(8).hex())

    async def Park(self, request, context):
        note("park")
        return controller_pb2.ParkResponse(failures=fault("park").splitlines())

    async def Unpark(self, request, context):
        note("unpark")
        return controller_pb2.UnparkResponse()

    async def ExchangeApiKey(self, request, context):
        if fault("revoked"):
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "revoked")
        return tokens_pb2.AccessToken(access_token="token")

    async def ListWorkers(self, request, context):
        worker = workers_pb2.Worker(
            healthy=True,
            driver="fake",
            driver_reason="a test chose it",
            isolation=sandboxes_pb2.ISOLATION_EMULATED,
        )
        return workers_pb2.ListWorkersResponse(workers=[worker])

    def register(self, server):
        authority_pb2_grpc.add_BootstrapServiceServicer_to_server(self, server)
        controller_pb2_grpc.add_StackServiceServicer_to_server(self, server)
        tokens_pb2_grpc.add_TokenServiceServicer_to_server(self, server)
        workers_pb2_grpc.add_WorkerServiceServicer_to_server(self, server)


def run(name: str) -> None:
    async def main(settings):
        if "--teardown" in sys.argv:
            note("teardown")
            if message := fault("teardown"):
                raise StartupError(message)
            return
        note(f"start {name}")
        if message := fault(f"{name}.misconfigured"):
            raise StartupError(message)
        if message := fault(f"{name}.crash"):
            raise RuntimeError(message)

        def register(server):
            FakeApi().register(server)
            if name == "gateway":
                server.add_insecure_port(settings.listen)

        try:
            if fault(f"{name}.hang"):
                await asyncio.Event().wait()
            async with rpc.serve(settings, rpc.Service(name), {rpc.Service.LOCAL: register}):
                await asyncio.Event().wait()
        finally:
            note(f"stop {name}")

    run_service(name, Settings, main)
