"""Health, reflection and OpenAPI, and that none of them shows or reaches an internal service."""

import importlib
import json
import pkgutil
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest, ServerReflectionResponse
from openapi_spec_validator import validate

import sandmesh_common.internal.v1
from sandmesh_gateway.methods import Plane
from tests.gateway.api import METHODS

INTERNAL_FILES = [
    importlib.import_module(f"sandmesh_common.internal.v1.{module.name}").DESCRIPTOR
    for module in pkgutil.iter_modules(sandmesh_common.internal.v1.__path__)
    if module.name.endswith("_pb2")
]
INTERNAL_SERVICES = [s for file in INTERNAL_FILES for s in file.services_by_name.values()]


def reflect(api, plane, version, **question):
    call = api.channels[plane].stream_stream(
        f"/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo",
        ServerReflectionRequest.SerializeToString,
        ServerReflectionResponse.FromString,
    )
    [answer] = call(iter([ServerReflectionRequest(**question)]))
    return answer


@pytest.mark.parametrize("plane", Plane)
def test_health_needs_no_token(api, plane):
    answer = health_pb2_grpc.HealthStub(api.channels[plane]).Check(health_pb2.HealthCheckRequest())

    assert answer.status == answer.SERVING
    assert api.get("/healthz", plane=plane)["status"] == "SERVING"


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
@pytest.mark.parametrize("plane", Plane)
def test_reflection_shows_the_planes_public_services_and_nothing_internal(api, plane, version):
    listed = reflect(api, plane, version, list_services="").list_services_response.service

    public = {m.path.split("/")[1] for m in METHODS.values() if m.plane is plane}
    assert {service.name for service in listed} == public | {"grpc.health.v1.Health"}
    for symbol in (*public, "google.rpc.ErrorInfo"):
        answer = reflect(api, plane, version, file_containing_symbol=symbol)
        assert answer.file_descriptor_response.file_descriptor_proto
    for service in INTERNAL_SERVICES:
        by_name = reflect(api, plane, version, file_containing_symbol=service.full_name)
        by_file = reflect(api, plane, version, file_by_filename=service.file.name)
        assert by_name.HasField("error_response")
        assert by_file.HasField("error_response")


@pytest.mark.parametrize("plane", Plane)
def test_no_internal_method_can_be_called(deployment, api, controller, worker, plane):
    paths = [f"/{s.full_name}/{method.name}" for s in INTERNAL_SERVICES for method in s.methods]
    assert "/sandmesh.internal.v1.BootstrapService/Bootstrap" in paths

    for path in paths:
        metadata = [("authorization", f"Bearer {deployment.operator}")]
        with pytest.raises(grpc.RpcError) as refusal:
            api.channels[plane].unary_unary(path)(b"", metadata=metadata)
        assert refusal.value.code() is grpc.StatusCode.UNIMPLEMENTED
        assert api.post(path, deployment.operator, plane=plane).status == 404
    assert controller.calls == worker.calls == []


def test_the_served_openapi_is_valid_and_has_every_method(api):
    document = api.get("/openapi.json").body

    validate(document)
    assert document == json.loads((Path(__file__).parents[2] / "docs/openapi.json").read_text())
    operations = [operation for path in document["paths"].values() for operation in path.values()]
    routed = [name for name, method in METHODS.items() if method.http_rules]
    assert sorted(operation["operationId"] for operation in operations) == sorted(routed)
    assert "internal" not in " ".join(document["components"]["schemas"])
