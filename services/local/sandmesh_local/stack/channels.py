"""Channels to the services of a stack on this machine."""

import socket

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

from sandmesh_common.rpc import Service, address, socket_path
from sandmesh_common.settings.transport import TransportSettings
from sandmesh_local.limits import HEALTH_TIMEOUT_SECONDS

_OPTIONS = [
    ("grpc.enable_http_proxy", 0),
    # A new channel must really try, and not inherit an earlier one's failure.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 250),
]


def open_channel(target: str) -> grpc.Channel:
    return grpc.insecure_channel(target, options=_OPTIONS)


def channel_to(settings: TransportSettings, service: Service) -> grpc.Channel:
    return open_channel(address(settings, callee=service, caller=Service.LOCAL))


def is_healthy(settings: TransportSettings, service: Service) -> bool:
    # A starting service is asked often, and this costs it far less of the processor than a channel.
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(HEALTH_TIMEOUT_SECONDS)
        if probe.connect_ex(str(socket_path(settings, callee=service, caller=Service.LOCAL))):
            return False
    with channel_to(settings, service) as channel:
        try:
            answer = health_pb2_grpc.HealthStub(channel).Check(  # type: ignore[attr-defined]
                health_pb2.HealthCheckRequest(), timeout=HEALTH_TIMEOUT_SECONDS
            )
        except grpc.RpcError:
            return False
    return bool(answer.status == health_pb2.HealthCheckResponse.SERVING)


def describe_error(error: grpc.RpcError) -> str:
    return error.details() or error.code().name
