"""The real controller, with fake workers that take builds."""

import asyncio
from collections import defaultdict

import pytest
from google.protobuf.empty_pb2 import Empty

from sandmesh.v1.templates_pb2 import Template
from sandmesh_common import rpc
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.internal.v1 import builds_pb2, builds_pb2_grpc
from sandmesh_controller.templates import limits
from tests.controller.world import World
from tests.support import databases
from tests.templates.images import digest_of


class FakeBuilds(builds_pb2_grpc.BuildServiceServicer):
    """Its templates' digests are those of their sources' text."""

    def __init__(self):
        self.orders = []
        # Changing it moves every tag.
        self.pushed = ""
        self.inputs = defaultdict(bytes)
        self.may_finish = asyncio.Event()
        self.may_finish.set()

    async def RunBuild(self, request, context):
        spec = request.spec
        if (spec.context_upload_id or spec.context_keys) and request.build_id not in self.inputs:
            return builds_pb2.RunBuildResponse(needs_input=Empty())
        self.orders.append(request)
        await self.may_finish.wait()
        if "failing" in spec.image:
            return builds_pb2.RunBuildResponse(
                failure=ServiceError(Reason.BUILD_FAILED, "it failed").to_status()
            )
        source = spec.image or spec.dockerfile or spec.sandbox_id or spec.name
        digest = digest_of((source + self.pushed).encode())
        size = None if spec.image == "released" else spec.resources
        return builds_pb2.RunBuildResponse(template=Template(digest=digest, resources=size))

    async def SendInput(self, request_iterator, context):
        async for piece in request_iterator:
            self.inputs[piece.build_id] += piece.data
        return Empty()

    async def FetchLog(self, request, context):
        return builds_pb2.FetchLogResponse(data=b"the log"[request.offset :])


@pytest.fixture
def backend():
    return databases.DEFAULT


@pytest.fixture
async def world(tmp_path, monkeypatch, backend):
    builds, serve_socket = FakeBuilds(), rpc.serve_socket

    def with_builds(path, register):
        def register_both(server):
            register(server)
            if path.name.startswith("wrk_"):
                builds_pb2_grpc.add_BuildServiceServicer_to_server(builds, server)

        return serve_socket(path, register_both)

    monkeypatch.setattr(rpc, "serve_socket", with_builds)
    monkeypatch.setattr(limits, "POLL_SECONDS", 0.02)
    async with World(tmp_path, backend) as running:
        running.builds = builds
        yield running


@pytest.fixture
def api(world):
    return world.api
