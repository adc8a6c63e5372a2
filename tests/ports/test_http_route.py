"""HTTP to a port with a session's attachment token."""

import json
import subprocess
from urllib.parse import urlencode

import pytest

from sandmesh_checks.harness.stack import free_ports
from tests.ports.servers import websocket_echo
from tests.ports.visitor import TIMEOUT_SECONDS, Visitor, refusal


@pytest.fixture
def attach(rig, box):
    def make(**target):
        session = rig.api.post(f"/v1/sandboxes/{box.id}/sessions", rig.token, target)
        caller = Visitor(session["url"])
        return caller, f"{caller.link}/http", f"Bearer {session['token']}"

    return make


def test_a_request_reaches_the_port_without_the_token(attach, site):
    caller, prefix, token = attach(port=site.port)

    for suffix, path in [("", "/"), ("?a=1", "/?a=1"), ("/", "/"), ("/a%2Fb/?c=d", "/a%2Fb/?c=d")]:
        seen = caller.seen(prefix + suffix, b"body", authorization=token)
        assert (seen["method"], seen["path"], seen["headers"]["host"]) == (
            "POST",
            path,
            "localhost",
        )
    seen = caller.seen(prefix, sandmesh_authorization=token, authorization="Bearer own")

    assert seen["headers"]["authorization"] == "Bearer own"
    assert token.split()[1] not in json.dumps(site.seen)


def test_only_the_sessions_own_token_opens_the_route(rig, attach, site):
    caller, prefix, token = attach(port=site.port)
    _, files_prefix, files_token = attach(files=True)

    assert refusal(caller.get(prefix)) == (401, "UNAUTHENTICATED")
    assert refusal(caller.get(prefix, authorization=f"Bearer {rig.token}"))[1] == "WRONG_TOKEN_KIND"
    assert caller.get(prefix, authorization=attach(port=site.port)[2]).status == 403
    assert caller.get(files_prefix, authorization=files_token).status == 403
    assert site.seen == []
    assert caller.seen(prefix, authorization=token)
    rig.api.http("DELETE", caller.link, rig.token)
    assert refusal(caller.get(prefix, authorization=token)) == (401, "TOKEN_REVOKED")


def test_an_answer_is_inert_on_the_apis_origin(attach, site):
    caller, prefix, token = attach(port=site.port)
    sent = {"set-cookie": "a=1", "x-content-type-options": "x", "service-worker-allowed": "/"}

    headers = caller.get(f"{prefix}/headers?{urlencode(sent)}", authorization=token).headers

    assert "sandbox; default-src 'none'" in headers.get_all("content-security-policy")
    assert [headers[name] for name in sent] == [None, "nosniff", None]
    assert headers["sandmesh-set-cookie"] == "a=1"


def test_a_websocket_passes(attach):
    with websocket_echo() as (port, handshakes):
        caller, prefix, token = attach(port=port)
        with caller.websocket(f"{prefix}/", authorization=token) as socket:
            socket.send("hello")
            assert socket.recv(TIMEOUT_SECONDS) == "hello"
    assert "authorization" not in handshakes[0]


def test_a_closed_port_is_a_502_in_the_one_error_shape(rig, attach):
    _, prefix, token = attach(port=free_ports(1)[0])

    reply = rig.api.get(prefix, token.split()[1], plane="data")

    assert (reply.status, reply.reason) == (502, "CONNECTION_REFUSED")


@pytest.mark.parametrize("method", ["PATCH", "FROBNICATE"])
def test_any_method_reaches_the_port(attach, site, method):
    caller, prefix, token = attach(port=site.port)
    options = ["-sS", "--http2-prior-knowledge", "-m", str(TIMEOUT_SECONDS), "-X", method]
    command = ["curl", *options, "-H", f"Authorization: {token}", caller.origin + prefix]

    assert json.loads(subprocess.check_output(command))["method"] == method
