"""What a web page needs of the gateway: gRPC-Web, CORS, and the console's files."""

import base64
import struct
from types import SimpleNamespace

import pytest
from google.rpc import status_pb2

from sandmesh.v1.processes_pb2 import OutputEvent
from sandmesh.v1.tokens_pb2 import Identity
from sandmesh_common.errors import ServiceError, StartupError
from sandmesh_common.settings import load_settings
from sandmesh_gateway.console.pages import ConsolePages
from sandmesh_gateway.methods import Plane
from tests.gateway.api import METHODS
from tests.gateway.conftest import ALLOWED_ORIGIN
from tests.gateway.fake_service import chunk, stay_open

STRANGER = "https://stranger.example"
ALLOW = "access-control-allow-origin"


def grpc_web(api, name, token, request=b"", origin=STRANGER):
    method = METHODS[name]
    headers = {"content-type": "application/grpc-web+proto", "origin": origin}
    body = struct.pack(">BI", 0, len(request)) + request
    return api.open("POST", method.path, token, body, plane=method.plane, headers=headers)


def read_frame(response):
    return response.read(struct.unpack(">xI", response.read(5))[0])


def preflight(api, plane, path, origin):
    asking = {
        "origin": origin,
        "access-control-request-method": "PUT",
        "access-control-request-headers": "authorization",
    }
    with api.open("OPTIONS", path, plane=plane, headers=asking) as response:
        return response.headers


def test_grpc_web_answers_and_refuses_as_grpc_does(api, tenant, token):
    with grpc_web(api, "GetIdentity", token) as response:
        assert Identity.FromString(read_frame(response)).project.id == tenant.id
        assert b"grpc-status:0" in read_frame(response)
    with grpc_web(api, "GetIdentity", "nonsense", origin=ALLOWED_ORIGIN) as response:
        details = base64.b64decode(response.headers["grpc-status-details-bin"] + "==")
        assert "grpc-status-details-bin" in response.headers["access-control-expose-headers"]
    error = ServiceError.from_status(status_pb2.Status.FromString(details))
    assert error.reason.name == "UNAUTHENTICATED"


def test_a_grpc_web_stream_is_not_held_back_and_ends_with_its_reader(
    deployment, api, token, worker
):
    output = "ReadOutput"
    worker.scripts[output] = stay_open
    session_id, attachment = deployment.attach(token)
    request = METHODS[output].request_type(session_id=session_id).SerializeToString()

    with grpc_web(api, output, attachment, request) as response:
        assert response.headers[ALLOW] == STRANGER
        assert OutputEvent.FromString(read_frame(response)) == chunk(b"first")

    assert worker.received(output)[0].ended.wait(60)


@pytest.mark.parametrize(
    ("plane", "path", "origin", "allowed"),
    [
        (Plane.MANAGEMENT, "/v1/tokens:login", STRANGER, False),
        (Plane.MANAGEMENT, "/v1/tokens:login", f"{ALLOWED_ORIGIN}.stranger.example", False),
        (Plane.MANAGEMENT, "/v1/tokens:login", "null", False),
        (Plane.MANAGEMENT, "/v1/tokens:login", ALLOWED_ORIGIN, True),
        (Plane.MANAGEMENT, METHODS["Login"].path, STRANGER, False),
        (Plane.MANAGEMENT, METHODS["Login"].path, ALLOWED_ORIGIN, True),
        (Plane.DATA, METHODS["RunProcess"].path, STRANGER, True),
        (Plane.DATA, "/v1/sessions/s/files/content", STRANGER, True),
        (Plane.DATA, "/v1/sessions/s/http/", STRANGER, False),
    ],
)
def test_which_pages_may_call_which_routes(api, plane, path, origin, allowed):
    headers = preflight(api, plane, path, origin)

    assert headers.get(ALLOW) == (origin if allowed else None)
    assert not allowed or headers["access-control-allow-headers"] == "authorization"
    assert "access-control-allow-credentials" not in headers


def test_a_strangers_page_cannot_read_a_management_answer(api, token):
    assert ALLOW not in api.get("/v1/identity", token, headers={"origin": STRANGER}).headers
    with grpc_web(api, "GetIdentity", token) as response:
        assert ALLOW not in response.headers


def test_origins_are_read_as_people_write_them():
    written = " HTTPS://App.Example.com:443/, http://localhost:5173 http://[::1]:80,"
    settings = load_settings({"SANDMESH_BROWSER_ORIGINS": written})
    assert settings.browser_origins == "https://app.example.com,http://localhost:5173,http://[::1]"
    for wrong in ("*", "null", "app.example.com", "https://*.example.com", "https://a.example/b"):
        with pytest.raises(StartupError, match="SANDMESH_BROWSER_ORIGINS"):
            load_settings({"SANDMESH_BROWSER_ORIGINS": wrong})


def test_the_console_is_on_the_management_listener_alone(deployment, api):
    for path in ("/console", "/console/", "/console/sandboxes/a?tab=b"):
        with api.open("GET", path) as response:
            assert (response.status, response.headers.get_content_type()) == (200, "text/html")
            policy = response.headers["content-security-policy"].split("; ")
        assert f"connect-src 'self' {deployment.settings.data_plane_url}" in policy
        assert {"default-src 'none'", "frame-ancestors 'none'"} <= set(policy)
        assert "unsafe" not in "".join(policy)
    with api.open("GET", "/", headers={"accept": "text/html,*/*"}) as response:
        assert (response.status, response.headers["location"]) == (302, "/console/")
    for path, plane in (("/console/", "data"), ("/consoles", "management"), ("/", "management")):
        assert api.get(path, plane=plane).reason == "UNKNOWN_METHOD"


@pytest.mark.parametrize(
    "name",
    ["missing.js", "../../openapi.json", "..%2Fpages.py", "index.html", "", "x" * 300 + ".js"],
)
def test_only_built_assets_are_served(api, name):
    assert api.get(f"/console/assets/{name}").reason == "NOT_FOUND"


async def page_of(folder, **settings):
    pages = ConsolePages(load_settings({f"SANDMESH_{k}": v for k, v in settings.items()}), folder)
    arrival = {"x-sandmesh-host": "evil; script-src *", "x-sandmesh-local-address": "127.0.0.1"}
    return await pages.handle(SimpleNamespace(path="/console/", headers=arrival))


async def test_a_console_that_is_not_built_says_how_to_add_it_and_needs_no_restart(tmp_path):
    missing = await page_of(tmp_path)
    (tmp_path / "index.html").write_text("built")

    assert (missing.status, b"scripts/build-console" in missing.body) == (503, True)
    assert (await page_of(tmp_path)).body == b"built"


@pytest.mark.parametrize(
    ("url", "source"),
    [
        ("https://Data.example.com/under", "https://data.example.com"),
        ("http://[fd00::1]:7071", "http://*:7071"),
    ],
)
async def test_the_policy_names_the_data_plane_in_its_own_syntax(tmp_path, url, source):
    policy = dict((await page_of(tmp_path, PUBLIC_DATA_URL=url)).headers)["content-security-policy"]

    assert f"connect-src 'self' {source}" in policy.split("; ")
    assert "evil" not in policy
