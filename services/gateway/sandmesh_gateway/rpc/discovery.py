"""gRPC health and reflection, which need no token."""

from collections.abc import Sequence

import grpc
from google.protobuf import descriptor_pool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from sandmesh_gateway.methods import Descriptor, descriptor_set

# The two versions are the same on the wire.
_REFLECTION_SERVICES = (
    "grpc.reflection.v1.ServerReflection",
    "grpc.reflection.v1alpha.ServerReflection",
)


class Discovery:
    """The health and reflection services of one plane."""

    def __init__(self, files: Sequence[Descriptor], services: Sequence[str]) -> None:
        # A pool of its own, since the process's default pool also holds the internal services.
        pool = descriptor_pool.DescriptorPool()
        for file in descriptor_set([*files, health_pb2.DESCRIPTOR]).file:
            pool.Add(file)
        self._services = services
        self._reflection = reflection.aio.ReflectionServicer([*services, health.SERVICE_NAME], pool)
        self._health = health.aio.HealthServicer()

    def register(self, server: grpc.aio.Server) -> None:
        health_pb2_grpc.add_HealthServicer_to_server(self._health, server)
        handler = grpc.stream_stream_rpc_method_handler(
            self._reflection.ServerReflectionInfo,
            reflection_pb2.ServerReflectionRequest.FromString,
            reflection_pb2.ServerReflectionResponse.SerializeToString,
        )
        server.add_generic_rpc_handlers(
            [
                grpc.method_handlers_generic_handler(name, {"ServerReflectionInfo": handler})
                for name in _REFLECTION_SERVICES
            ]
        )

    async def set_serving(self, serving: bool) -> None:
        answer = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, answer.SERVING if serving else answer.NOT_SERVING)
