"""`E2B_DOMAIN` and the hosts under it, on real stacks, with the system's resolver and real TLS."""

import contextlib
import json
import ssl
import urllib.error
import urllib.request

import pytest
from websockets.sync.client import connect

from sandmesh import Client
from sandmesh_checks.harness.stack import start_stack
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.ids import as_dns_label
from tests.e2b.sdk_process import e2b_variables

# It answers with the request's headers, or on a WebSocket with one message.
SERVER = """
const suffix = "258EAFA5-E914-47DA-95CA-C5AB0DC85B11";
const hash = (key) => require("crypto").hash("sha1", key + suffix, "base64");
require("http").createServer((request, answer) => answer.end(JSON.stringify(request.headers)))
  .on("upgrade", ({headers}, socket) => socket.end(Buffer.from(
    "HTTP/1.1 101 OK\\r\\nupgrade: websocket\\r\\nconnection: upgrade\\r\\nsec-websocket-accept: "
    + hash(headers["sec-websocket-key"]) + "\\r\\n\\r\\n\\x81\\x02hi", "latin1")))
  .listen(8000, "127.0.0.1"); 0
"""
TRAFFIC = "e2b-traffic-access-token"


class Deployment:
    def __init__(self, stack, client):
        variables = e2b_variables(stack)
        self.client, self.domain = client, variables["E2B_DOMAIN"]
        self.key = variables["E2B_API_KEY"]
        self.tls = ssl.create_default_context(cafile=variables["SSL_CERT_FILE"])
        self.tls.verify_flags |= ssl.VERIFY_X509_STRICT

    def send(self, label, path="/", body=None, headers=(), verb=None, scheme="https"):
        data = None if body is None else json.dumps(body).encode()
        url = f"{scheme}://{label}.{self.domain}{path}"
        request = urllib.request.Request(url, data, dict(headers), method=verb)
        try:
            answer = urllib.request.urlopen(request, timeout=60, context=self.tls)
        except urllib.error.HTTPError as error:
            answer = error
        with answer:
            return answer.status, answer.read().decode()

    def api(self, path, body=None, key=None, verb=None):
        status, text = self.send("api", path, body, {"x-api-key": key or self.key}, verb)
        return status, json.loads(text or "null")

    @contextlib.contextmanager
    def serving(self, key=None, **fields):
        status, made = self.api("/sandboxes", {"templateID": "base", **fields}, key)
        assert (status, made.get("domain")) == (201, self.domain), made
        box = self.client.get(made["sandboxID"])
        assert box.run_code(SERVER, language="javascript").error is None
        yield made
        box.delete()

    def visit(self, made, headers=(), port=8000, **options):
        return self.send(f"{port}-{made['sandboxID']}", headers=headers, **options)


@pytest.fixture(scope="module")
def deployment(stack, client):
    return Deployment(stack, client)


@pytest.fixture(scope="module")
def made(deployment):
    with deployment.serving() as sandbox:
        yield sandbox


def test_a_port_opens_to_the_traffic_token_and_its_server_sees_no_token(deployment, made):
    tokens = {TRAFFIC: made["trafficAccessToken"], "x-access-token": made["envdAccessToken"]}

    for scheme in ("https", "http"):
        status, text = deployment.visit(made, tokens, scheme=scheme)
        assert (status, json.loads(text)["x-forwarded-proto"]) == (200, scheme)
        assert not any(token in text for token in tokens.values())

    url = f"wss://8000-{made['sandboxID']}.{deployment.domain}/"
    with connect(url, ssl=deployment.tls, additional_headers=tokens, proxy=None) as socket:
        assert socket.recv(30) == "hi"
    assert deployment.visit(made, tokens, port=8001)[0] == 502
    assert deployment.visit(made, tokens, port=65536)[0] == 400


def test_ports_are_private_until_the_operator_consents_and_the_errors_say_how(deployment, made):
    status, page = deployment.visit(made)
    assert status == 403
    assert "SANDMESH_E2B_PUBLIC_PORTS" in page

    public = {"templateID": "base", "network": {"allowPublicTraffic": True}}
    status, refusal = deployment.api("/sandboxes", public)
    assert status == 403
    assert "SANDMESH_E2B_PUBLIC_PORTS" in refusal["message"]


def test_each_token_opens_only_what_it_is_for(deployment, made):
    traffic, access = made["trafficAccessToken"], made["envdAccessToken"]
    another = {"sandboxID": made["sandboxID"][:-6] + "000000"}
    assert deployment.visit(made, {TRAFFIC: access})[0] == 401
    assert deployment.visit(another, {TRAFFIC: traffic})[0] == 401

    cell = {"port": 49999, "path": "/execute", "body": {"code": "true", "language": "bash"}}
    file = {"port": 49983, "path": "/files?path=/etc/hostname"}
    for request in (cell, file):
        assert deployment.visit(made, {"x-access-token": access}, **request)[0] == 200
        for wrong in ({}, {TRAFFIC: traffic}, {"x-access-token": traffic}):
            assert deployment.visit(made, wrong, **request)[0] == 401
    assert deployment.visit(made, {TRAFFIC: traffic}, port=49999, path="/contexts")[0] == 200
    assert deployment.visit(made, port=49999, path="/contexts")[0] == 401


def test_the_apis_host_serves_nothing_of_the_native_api(deployment):
    for path in ("/v1/sandboxes", "/../v1/sandboxes", "/healthz"):
        assert deployment.api(path)[0] == 501


def test_revoking_its_key_ends_a_traffic_token(deployment, made, operator):
    key = operator.keys.create("visitors", scopes=["read", "write", "exec"])
    _, joined = deployment.api(f"/sandboxes/{made['sandboxID']}/connect", {}, key.secret)
    token = {TRAFFIC: joined["trafficAccessToken"]}
    assert deployment.visit(made, token)[0] == 200

    operator.keys.revoke(key.id)

    wait_until(lambda: deployment.visit(made, token)[0] == 401, "the token's end")
    assert deployment.visit(made, {TRAFFIC: made["trafficAccessToken"]})[0] == 200


@pytest.mark.slow
def test_with_consent_only_the_ports_of_sandboxes_made_for_e2b_are_public():
    with (
        start_stack({"SANDMESH_E2B_PUBLIC_PORTS": "true"}) as stack,
        Client(url=stack.url, api_key=stack.api_key) as client,
    ):
        deployment = Deployment(stack, client)

        def is_public(made):
            path = f"/sandboxes/{made['sandboxID']}"
            status = deployment.visit(made)[0]
            assert deployment.api(path)[1]["network"]["allowPublicTraffic"] == (status == 200)
            return {200: True, 403: False}[status]

        def fork(made):
            return deployment.api(f"/sandboxes/{made['sandboxID']}/fork", {})[1][0]["sandbox"]

        with deployment.serving(network={"allowPublicTraffic": False}) as private:
            assert (is_public(private), is_public(fork(private))) == (False, False)
        with deployment.serving(autoPause=True, autoResume={"enabled": True}) as public:
            assert (is_public(public), is_public(fork(public))) == (True, True)
            assert deployment.visit(public, port=49999, path="/contexts")[0] == 401
            (native,) = client.get(public["sandboxID"]).fork(1)
            _, joined = deployment.api(f"/sandboxes/{as_dns_label(native.id)}/connect", {})
            assert not is_public(joined)

            token = client.login(stack.admin_name, stack.admin_password).access_token
            with Client(url=stack.url, access_token=token) as operator:
                key = operator.keys.create("first", scopes=["read", "write", "exec"])
                with deployment.serving(key.secret) as orphan:
                    assert is_public(orphan)
                    operator.keys.revoke(key.id)
                    wait_until(lambda: deployment.visit(orphan)[0] == 403, "the port's closing")
                    assert not is_public(fork(orphan))
                    _, joined = deployment.api(f"/sandboxes/{orphan['sandboxID']}/connect", {})
                    assert (
                        deployment.visit(orphan, {TRAFFIC: joined["trafficAccessToken"]})[0] == 200
                    )

            # The next `up` has the same CA, and the operator has thought better of it.
            assert deployment.api(f"/sandboxes/{public['sandboxID']}/pause", {})[0] == 204
            assert is_public(public)
            stack.down()
            del stack.env["SANDMESH_E2B_PUBLIC_PORTS"]
            stack.up()
            assert not is_public(public)
