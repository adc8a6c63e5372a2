"""Probes: harmless API calls, made with a credential of the caller's choice."""

import json
import os
import ssl
import urllib.request
from collections.abc import Callable
from dataclasses import dataclass

from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from sandmesh import Client, SandmeshError
from sandmesh._config import Endpoint
from sandmesh.v1 import (
    api_keys_pb2,
    processes_pb2,
    reports_pb2,
    sandboxes_pb2,
    sessions_pb2,
    tokens_pb2,
)
from sandmesh_checks.harness.failure import control

ACCEPTED = "OK"
CALL_SECONDS = 60
MAX_ANSWER_BYTES = 64 << 10


@dataclass(frozen=True)
class Probe:
    """One API call, made over both gRPC and HTTP to see whether a credential is accepted."""

    client: Client
    request: Callable[[str], Message]
    method: str
    path: str
    # On the data plane, the session whose address it has.
    session: sessions_pb2.Session | None = None
    # Whether the credential goes in the request, and not in a header.
    in_body: bool = False
    # Whether the HTTP body must carry the request even so.
    needs_body: bool = False

    def send(self, credential: str) -> dict[str, str]:
        """Makes the call. Returns `ACCEPTED` or the reason for the refusal, by protocol."""
        request, token = self.request(credential), "" if self.in_body else credential
        return {"gRPC": self._grpc(request, token), "HTTP": self._http(request, token)}

    def _grpc(self, request: Message, token: str) -> str:
        connection = self.client._connection
        plane = connection.data_plane(self.session.url) if self.session else connection.management
        try:
            plane.attempt(request, Empty, token, CALL_SECONDS)
        except SandmeshError as error:
            return error.reason
        return ACCEPTED

    def _http(self, request: Message, token: str) -> str:
        body = MessageToDict(request) if self.in_body or self.needs_body else {}
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        endpoint = _endpoint(self.client, self.session)
        status, answer = _send(
            endpoint, self.path, headers, body if self.method == "POST" else None
        )
        return ACCEPTED if status == 200 else _reason(status, answer)


@dataclass(frozen=True)
class E2bFileProbe:
    """A probe that reads a file through the E2B API, which is only served over HTTP."""

    client: Client
    sandbox_id: str
    # Any session, for the data plane's address.
    session: sessions_pb2.Session
    method = "GET"
    path = "/files?path=/etc/hostname"

    def send(self, credential: str) -> dict[str, str]:
        headers = {"E2b-Sandbox-Id": self.sandbox_id, "X-Access-Token": credential}
        status, _ = _send(_endpoint(self.client, self.session), self.path, headers, None)
        return {"HTTP": {200: ACCEPTED, 401: "UNAUTHENTICATED"}.get(status, f"status {status}")}


def e2b_sandbox_token(client: Client, api_key: str, sandbox_id: str) -> str:
    path = f"/e2b/v2/sandboxes/{sandbox_id}/connect"
    status, answer = _send(_endpoint(client, None), path, {"X-API-Key": api_key}, {})
    control(status == 200, f"POST {path} got status {status}")
    return str(json.loads(answer)["envdAccessToken"])


def _endpoint(client: Client, session: sessions_pb2.Session | None) -> Endpoint:
    config = client._connection.config
    if session is None:
        return config.endpoint
    return config.data_endpoint or Endpoint.parse(session.url, "the session's url")


def _send(
    endpoint: Endpoint, path: str, headers: dict[str, str], body: object
) -> tuple[int, bytes]:
    """A POST, or without a body a GET."""
    data = None if body is None else json.dumps(body).encode()
    call = urllib.request.Request(
        endpoint.url + path, data, {"Content-Type": "application/json"} | headers
    )
    with _opener(endpoint).open(call, timeout=CALL_SECONDS) as reply:
        return reply.status, reply.read(MAX_ANSWER_BYTES)


def _opener(endpoint: Endpoint) -> urllib.request.OpenerDirector:
    """An HTTP client that follows no redirect, which would carry the credential along."""
    opener = urllib.request.OpenerDirector()
    if endpoint.scheme == "https":
        names = ("SANDMESH_CA_FILE", "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH")
        roots = next(filter(None, (os.environ.get(name, "").strip() for name in names)), None)
        context = ssl.create_default_context(cafile=roots)
        opener.add_handler(urllib.request.HTTPSHandler(context=context))
    opener.add_handler(urllib.request.HTTPHandler())
    if not endpoint.is_local:
        opener.add_handler(urllib.request.ProxyHandler())
    return opener


def _reason(status: int, body: bytes) -> str:
    try:
        return str(next(each["reason"] for each in json.loads(body)["details"] if "reason" in each))
    except (ValueError, KeyError, TypeError, StopIteration):
        return f"status {status}"


def read_sandbox(client: Client, sandbox_id: str) -> Probe:
    request = sandboxes_pb2.GetSandboxRequest(sandbox_id=sandbox_id)
    return Probe(client, lambda _: request, "GET", f"/v1/sandboxes/{sandbox_id}")


def read_report(client: Client, sandbox_id: str) -> Probe:
    request = reports_pb2.GetSandboxReportRequest(sandbox_id=sandbox_id)
    return Probe(client, lambda _: request, "GET", f"/v1/reports/{sandbox_id}")


def renew_session(client: Client, session: sessions_pb2.Session) -> Probe:
    request = sessions_pb2.RenewSessionRequest(session_id=session.id)
    return Probe(client, lambda _: request, "POST", f"/v1/sessions/{session.id}:renew")


def list_keys(client: Client) -> Probe:
    return Probe(client, lambda _: api_keys_pb2.ListApiKeysRequest(), "GET", "/v1/apiKeys")


def write_input(client: Client, session: sessions_pb2.Session) -> Probe:
    request = processes_pb2.WriteInputRequest(session_id=session.id)
    return Probe(client, lambda _: request, "POST", f"/v1/sessions/{session.id}/input", session)


def run_command(client: Client, session: sessions_pb2.Session) -> Probe:
    process = processes_pb2.Process(argv=["true"])
    # With `detach` its stream has one event, which a unary call can read.
    request = processes_pb2.RunProcessRequest(session_id=session.id, process=process, detach=True)
    path = f"/v1/sessions/{session.id}:run"
    return Probe(client, lambda _: request, "POST", path, session, needs_body=True)


def exchange(client: Client) -> Probe:
    def request(key: str) -> Message:
        return tokens_pb2.ExchangeApiKeyRequest(api_key=key)

    return Probe(client, request, "POST", "/v1/tokens:exchange", in_body=True)
