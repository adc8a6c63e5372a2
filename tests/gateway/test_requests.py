"""What the gateway makes of good, odd and bad requests, and how answers look as JSON."""

import base64
import codecs
import json
import socket

import pytest
from google.longrunning.operations_pb2 import Operation
from google.protobuf import json_format
from hypothesis import given, settings
from hypothesis import strategies as st

from sandmesh.v1 import processes_pb2, sandboxes_pb2
from sandmesh.v1.operations_pb2 import OperationMetadata
from sandmesh.v1.sandboxes_pb2 import CreateSandboxRequest, Sandbox
from sandmesh_common.errors import Reason, ServiceError
from sandmesh_common.settings.gateway import split_listen
from sandmesh_gateway import limits
from sandmesh_gateway.http import errors, strict_json
from sandmesh_gateway.http.routes import routes_of
from sandmesh_gateway.rpc import strict_binary
from tests.gateway.api import METHODS, failure

CREATE = METHODS["CreateSandbox"]


def received(fake, name):
    return METHODS[name].request_type.FromString(fake.received(name)[-1].request)


@pytest.mark.parametrize(
    ("body", "reason", "field"),
    [
        ({"netwrkPolicy": {}}, "UNKNOWN_FIELD", "sandbox.netwrkPolicy"),
        ({"networkPolicy": {"alow": []}}, "UNKNOWN_FIELD", "sandbox.network_policy.alow"),
        ({"secrets": [{}, {"x": 1}]}, "UNKNOWN_FIELD", "sandbox.secrets[1].x"),
        ({"Alias": "a"}, "UNKNOWN_FIELD", "sandbox.Alias"),
        ({"sandbox": {}}, "UNKNOWN_FIELD", "sandbox.sandbox"),
        ({"typo": None}, "UNKNOWN_FIELD", "sandbox.typo"),
        ({"networkPolicy": {}, "network_policy": {}}, "INVALID_FIELD", "sandbox.network_policy"),
        (b'{"alias": "a", "alias": "b"}', "INVALID_FIELD", "alias"),
        ({"alias": 7}, "INVALID_FIELD", "sandbox.alias"),
        ({"alias": "\ud800"}, "INVALID_FIELD", "sandbox.alias"),
        ({"labels": {"job": 42}}, "INVALID_FIELD", "sandbox.labels[job]"),
        ({"labels": ["job"]}, "INVALID_FIELD", "sandbox.labels"),
        ({"secrets": {}}, "INVALID_FIELD", "sandbox.secrets"),
        ({"resources": 2}, "INVALID_FIELD", "sandbox.resources"),
        ({"resources": {"vcpus": 2**40}}, "INVALID_FIELD", "sandbox.resources.vcpus"),
        ({"resources": {"vcpus": 1.5}}, "INVALID_FIELD", "sandbox.resources.vcpus"),
        ({"resources": {"vcpus": float("inf")}}, "INVALID_FIELD", "sandbox.resources.vcpus"),
        ({"isolation": "kvm"}, "INVALID_FIELD", "sandbox.isolation"),
        ({"isolation": 99}, "INVALID_FIELD", "sandbox.isolation"),
        ({"lifecycle": {"ttl": 60}}, "INVALID_FIELD", "sandbox.lifecycle.ttl"),
        ({"lifecycle": {"ttl": "5m"}}, "INVALID_FIELD", "sandbox.lifecycle.ttl"),
        (
            {"lifecycle": {"expireTime": "2100-01-01T00:00:00Z", "ttl": "1s"}},
            "INVALID_FIELD",
            "sandbox.lifecycle.ttl",
        ),
        ({"env": {str(n): "" for n in range(60_000)}}, "LIMIT_EXCEEDED", "sandbox.env"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_field_is_refused_by_name(api, controller, token, body, reason, field):
    reply = api.post("/v1/sandboxes", token, body)

    assert (reply.status, reply.reason, reply.field) == (400, reason, field)
    assert controller.calls == []


def test_a_misspelt_field_gets_a_suggestion_and_no_value_is_echoed(api, token):
    assert "networkPolicy?" in api.post("/v1/sandboxes", token, {"netPolicy": {}}).body["message"]
    reply = api.post("/v1/tokens:login", body={"password": 123456789})
    assert reply.field == "password"
    assert "123456789" not in json.dumps(reply.body)


@pytest.mark.parametrize(
    "body",
    [b"{", b"[]", b"null", b"alias=a", b"{} {}", b'{"alias": "\xff"}', b"[" * 9999, b"1" * 9999]
    + ["{}".encode(encoding) for encoding in ("utf-16", "utf-16-le")],
    ids=lambda body: repr(body[:12]),
)
def test_a_body_that_is_not_a_json_object_is_refused(api, controller, token, body):
    reply = api.post("/v1/sandboxes", token, body)

    assert (reply.status, reply.reason) == (400, "MALFORMED_REQUEST")
    assert controller.calls == []


@pytest.mark.parametrize("content_type", [None, "application/x-www-form-urlencoded", "text/plain"])
@pytest.mark.parametrize(
    ("body", "alias"),
    [
        (None, ""),
        (b"\r\n", ""),
        (codecs.BOM_UTF8, ""),
        (b'{"alias": "a", "lifecycle": null}', "a"),
        (codecs.BOM_UTF8 + b'{\r\n\t"alias": "\xc3\xa9"\r\n}\r\n', "é"),
    ],
)
def test_a_body_as_people_send_it_is_understood(api, controller, token, content_type, body, alias):
    headers = {"Content-Type": content_type} if content_type else {}

    assert api.post("/v1/sandboxes", token, body, headers=headers).reason == "OK"
    assert received(controller, "CreateSandbox").sandbox.alias == alias


def test_a_chunked_body_is_checked_whole(api, controller, token):
    assert api.post("/v1/sandboxes", token, iter([b'{"ali', b'as": "a"}'])).reason == "OK"
    assert api.post("/v1/sandboxes", token, iter([b'{"alias": "a"', b', "x": 1}'])).status == 400
    assert len(controller.calls) == 1


@pytest.mark.parametrize(
    ("target", "reason", "field"),
    [
        ("/v1/sandboxes?pagesize=1", "UNKNOWN_FIELD", "pagesize"),
        ("/v1/sandboxes?verbose", "UNKNOWN_FIELD", "verbose"),
        ("/v1/sandboxes?pageSize=ten", "INVALID_FIELD", "page_size"),
        ("/v1/sandboxes?pageSize=", "INVALID_FIELD", "page_size"),
        ("/v1/sandboxes?pageSize=1&page_size=2", "INVALID_FIELD", "page_size"),
        ("/v1/sandboxes?pageSize.x=1", "INVALID_FIELD", "page_size"),
        ("/v1/sandboxes?state=running", "INVALID_FIELD", "state"),
        ("/v1/operations?openOnly=yes", "INVALID_FIELD", "open_only"),
        ("/v1/sandboxes/a?sandboxId=b", "INVALID_FIELD", "sandbox_id"),
    ],
)
def test_a_bad_query_parameter_is_refused_by_name(api, controller, token, target, reason, field):
    reply = api.get(target, token)

    assert (reply.status, reply.reason, reply.field) == (400, reason, field)
    assert controller.calls == []


def test_query_parameters_and_path_segments_arrive_decoded(api, controller, token):
    query = "label=a%3Db+c&label=d=%2B&state=STATE_PAUSED&state=STATE_FAILED&page_size=3&pageToken="
    assert api.get(f"/v1/sandboxes?{query}", token).reason == "OK"
    assert received(controller, "ListSandboxes") == sandboxes_pb2.ListSandboxesRequest(
        label=["a=b c", "d=+"], state=["STATE_PAUSED", "STATE_FAILED"], page_size=3
    )

    assert api.post("/v1/sandboxes/a%2Fb%20c:wake?requestId=r&capacityTimeout=2s", token).body
    assert received(controller, "WakeSandbox") == sandboxes_pb2.WakeSandboxRequest(
        sandbox_id="a/b c", request_id="r", capacity_timeout={"seconds": 2}
    )

    assert api.http("PATCH", "/v1/sandboxes/a?updateMask=alias,lifecycle.idleTimeout", token).body
    paths = received(controller, "UpdateSandbox").update_mask.paths
    assert paths == ["alias", "lifecycle.idle_timeout"]

    assert api.get("/v1/sandboxes/sha256:abc", token).reason == "OK"
    assert received(controller, "GetSandbox").sandbox_id == "sha256:abc"


def test_a_body_on_a_route_without_one_is_not_ignored(api, controller, token):
    assert api.http("DELETE", "/v1/sandboxes/a", token, {"etag": "1"}).status == 400
    assert controller.calls == []
    assert api.http("DELETE", "/v1/sandboxes/a", token, {}).reason == "OK"


@pytest.mark.parametrize(
    ("verb", "path", "plane", "hint"),
    [
        ("GET", "/", "management", "/openapi.json"),
        ("POST", "/v1/sandboxes/a:explode", "management", "DELETE or GET or PATCH"),
        ("PUT", "/v1/sandboxes", "management", "GET or POST"),
        ("GET", "/v1/sessions/a/output", "management", "on the data plane"),
        ("GET", "/v1/sandboxes", "data", "on the management plane"),
        ("POST", "/sandmesh.v1.SandboxService/ListSandboxes", "management", "/openapi.json"),
        ("POST", "/healthz", "data", "/openapi.json"),
    ],
)
def test_an_unknown_route_says_where_to_look(api, token, verb, path, plane, hint):
    reply = api.http(verb, path, token, plane=plane)

    assert (reply.status, reply.reason) == (404, "UNKNOWN_METHOD")
    assert hint in reply.body["message"]


def test_a_method_is_offered_only_on_its_own_plane(api, controller, token):
    reply = api.grpc(METHODS["ListSandboxes"], token, {}, plane="data")

    assert reply.reason == "UNSUPPORTED"
    assert "on the management plane" in reply.body["message"]
    assert controller.calls == []


def test_a_binary_request_is_held_to_the_same_rules(api, controller, token):
    unknown = CreateSandboxRequest()
    unknown.sandbox.network_policy.MergeFromString(b"\xf8\x06\x01")
    strange_enum = CreateSandboxRequest(sandbox=Sandbox(isolation=99))

    reply = api.grpc(CREATE, token, unknown.SerializeToString())
    assert (reply.reason, reply.field) == ("UNKNOWN_FIELD", "sandbox.network_policy.111")
    reply = api.grpc(CREATE, token, strange_enum.SerializeToString())
    assert (reply.reason, reply.field) == ("INVALID_FIELD", "sandbox.isolation")
    assert api.grpc(CREATE, token, b"\xff\xff").reason == "MALFORMED_REQUEST"
    assert controller.calls == []


def test_a_request_is_limited_in_size_on_both_protocols(api, controller, token):
    def sandbox(size):
        return {"env": {"A": "x" * size}}

    fits, too_large = limits.MAX_REQUEST_BYTES - 100, limits.MAX_REQUEST_BYTES

    reply = api.post("/v1/sandboxes", token, sandbox(too_large))
    assert (reply.status, reply.reason) == (413, "LIMIT_EXCEEDED")
    assert api.grpc(CREATE, token, {"sandbox": sandbox(too_large)}).reason == "LIMIT_EXCEEDED"
    assert api.exchange("x" * limits.MAX_ANONYMOUS_REQUEST_BYTES).reason == "LIMIT_EXCEEDED"
    assert controller.calls == []
    assert api.post("/v1/sandboxes", token, sandbox(fits)).reason == "OK"
    assert api.grpc(CREATE, token, {"sandbox": sandbox(fits)}).reason == "OK"


def test_bytes_travel_as_base64(deployment, api, worker, token):
    session_id, attachment = deployment.attach(token)
    path, data = f"/v1/sessions/{session_id}/input", bytes(range(256)) * 4096

    reply = api.post(path, attachment, {"data": "hello world\n"}, plane="data")
    assert (reply.reason, reply.field) == ("INVALID_FIELD", "data")
    assert api.post(path, attachment, {"data": base64.b64encode(data).decode()}, plane="data").body
    assert received(worker, "WriteInput").data == data


@pytest.mark.parametrize(
    ("request_bytes", "status", "reason"),
    [
        (b"NOT HTTP AT ALL\r\n\r\n", 400, "MALFORMED_REQUEST"),
        (b"GET /v1/identity HTTP/1.1\r\n\r\n", 400, "MALFORMED_REQUEST"),
        (b"GET / HTTP/1.1\r\nhost: a\r\nx: " + b"x" * 70_000 + b"\r\n\r\n", 431, "LIMIT_EXCEEDED"),
        (b"GET /v1/sandboxes/\xc3\xa9 HTTP/1.1\r\nhost: a\r\n\r\n", 400, "MALFORMED_REQUEST"),
    ],
    ids=["garbage", "no host", "huge header", "raw UTF-8"],
)
def test_envoys_own_refusals_have_the_one_shape(deployment, request_bytes, status, reason):
    address = split_listen(deployment.settings.listen)
    with socket.create_connection(address, timeout=60) as connection:
        connection.sendall(request_bytes)
        with connection.makefile("rb") as answer:
            assert int(answer.readline().split()[1]) == status
            while answer.readline() != b"\r\n":
                pass
            assert failure(json.loads(answer.readline())).reason == reason


def test_what_only_the_transcoder_refuses_has_the_one_shape(api, controller, token):
    # Python reads "1_0" as ten.
    reply = api.post("/v1/sandboxes", token, {"resources": {"vcpus": "1_0"}})

    assert (reply.status, reply.reason) == (400, "MALFORMED_REQUEST")
    assert controller.calls == []


def test_every_reason_reaches_both_kinds_of_client_whole(api, controller, token):
    for reason in Reason:
        error = ServiceError(reason, 'naïve "100%"\n', field="a.b", retry_after=2.5)
        controller.answer("GetSandbox", error)
        over_http = api.get("/v1/sandboxes/a", token)

        assert over_http.status == errors.HTTP_STATUSES[error.code]
        for reply in (over_http, api.grpc(METHODS["GetSandbox"], token, {})):
            assert (reply.reason, reply.field) == (reason.name, "a.b")
            assert reply.body["message"] == error.message
            assert reply.detail("RetryInfo")["retryDelay"] == "2.500s"


def test_json_shows_defaults_and_unpacks_any(api, controller, token):
    failed = ServiceError(Reason.GUEST_FAILED, "panic").to_status()
    operation = Operation(name="operations/op_1")
    operation.metadata.Pack(OperationMetadata(sandbox_id="sbx_1"))
    operation.response.Pack(Sandbox(failure=failed))
    controller.answer("WaitOperation", operation)
    controller.answer("GetProcess", processes_pb2.Process(outcome={"exit_code": 0}))

    reply = api.post("/v1/operations/op_1:wait", token)

    assert received(controller, "WaitOperation").name == "operations/op_1"
    assert reply["done"] is False
    assert reply["metadata"]["sandboxId"] == "sbx_1"
    assert reply["response"]["ready"] is False
    assert failure(reply["response"]["failure"]).reason == "GUEST_FAILED"
    assert api.get("/v1/sandboxes/a/processes/b", token)["outcome"]["exitCode"] == 0


NAMES = st.sampled_from(
    [
        field.json_name
        for message in (Sandbox, sandboxes_pb2.Lifecycle, sandboxes_pb2.Resources)
        for field in message.DESCRIPTOR.fields
    ]
)
TEXT = st.text(st.characters(), max_size=5)
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES | TEXT, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(document=st.dictionaries(NAMES, DOCUMENTS, max_size=2))
def test_any_json_is_refused_cleanly_or_is_a_valid_request(document):
    [route] = routes_of([CREATE])
    try:
        strict_json.check_request(route, {}, "", json.dumps(document).encode())
    except ServiceError:
        return
    request = json_format.ParseDict({"sandbox": document}, CreateSandboxRequest())
    assert strict_binary.parse(CreateSandboxRequest, request.SerializeToString()) == request
