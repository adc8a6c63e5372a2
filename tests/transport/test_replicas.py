"""Two each of gateway, tokens and controller, confined as in pods, with TLS on every port."""

import asyncio
import contextlib
import http.client
import json
import signal
import socket
import ssl
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from sandmesh import AsyncClient, Client
from sandmesh.errors import ConfigurationError, UnavailableError
from sandmesh.v1.processes_pb2 import CreateProcessRequest, CreateProcessResponse
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common import pki
from sandmesh_common.settings import load_settings
from tests.support.postgres import shared_settings, start_postgres
from tests.transport.fleet import API_KEY, PASSWORD, environment, new_host, open_fleet
from tests.transport.node import FakeNode
from tests.transport.wires import eventually

# One name with two addresses, and a gateway on each.
URL, DATA_URL = "https://localhost:7170", "https://localhost:7171"
HOSTS = ["localhost", "*.preview.test"]
SERVICES = ("tokens", "controller", "gateway")


@pytest.fixture(scope="module")
def fleet():
    with start_postgres() as postgres, open_fleet() as fleet:
        fleet.ca_file = pki.issue_public(fleet.pki, HOSTS) / "ca.crt"
        hosts = {service: (new_host(), new_host()) for service in SERVICES}
        fleet.common = {
            "tokens_address": ",".join(hosts["tokens"]),
            "controller_address": ",".join(hosts["controller"]),
            "public_data_url": DATA_URL,
            "preview_domain": "preview.test:7171",
        }
        database = shared_settings(postgres.new_database(), fleet.folder)
        for service in ("tokens", "controller"):
            for host in hosts[service]:
                fleet.add(service, host, confined=True, **fleet.common | database)
        for host, address in zip(hosts["gateway"], ("127.0.0.1", "[::1]"), strict=True):
            listeners = {"listen": f"{address}:7170", "data_listen": f"{address}:7171"}
            public = {"public_tls_folder": fleet.pki / "public", "trusted_proxies": 1}
            public["drain_seconds"] = 60
            fleet.add("gateway", host, confined=True, **fleet.common | listeners | public)
        for replica in fleet.replicas:
            replica.start()
        fleet.bootstrap(fleet.replicas[0])
        for replica in fleet.replicas:
            replica.wait_ready()
        yield fleet


@contextlib.asynccontextmanager
async def node_and_client(fleet):
    host = new_host()
    own = {"home": fleet.folder / "node", "run_folder": fleet.folder / "run", "drain_seconds": 0}
    own |= {"tls_folder": fleet.pki / "node", "rpc_listen": f"{host}:7072"}
    settings = load_settings(environment(**fleet.common | own), file=False)
    async with (
        FakeNode(settings).running() as node,
        AsyncClient(URL, API_KEY, ca_file=fleet.ca_file) as client,
    ):
        reporting = asyncio.create_task(node.keep_reporting())
        try:
            await node.report()
            yield node, client
        finally:
            reporting.cancel()


def connect(fleet, name="localhost", port=7170, address="127.0.0.1"):
    context = ssl.create_default_context(cafile=fleet.ca_file)
    connection = http.client.HTTPConnection(name, port)
    stream = socket.create_connection((address, port), 30)
    connection.sock = context.wrap_socket(stream, server_hostname=name)
    return connection


def fetch(connection, path, body=None, **headers):
    connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
    response = connection.getresponse()
    response.text = response.read().decode()
    return response


def test_the_public_ports_speak_only_tls_and_clients_check_it(fleet, tmp_path):
    for port in (7170, 7171):
        with contextlib.closing(connect(fleet, port=port)) as connection:
            assert fetch(connection, "/healthz").status == 200
        plain = http.client.HTTPConnection("127.0.0.1", port)
        with contextlib.closing(plain), pytest.raises((OSError, http.client.HTTPException)):
            fetch(plain, "/healthz")
    for url, ca_file, advice in [
        (URL, None, "set SANDMESH_CA_FILE"),
        ("https://127.0.0.1:7170", fleet.ca_file, "for another name"),
    ]:
        client = Client(url, API_KEY, ca_file=ca_file, retry_timeout=0)
        with client, pytest.raises(UnavailableError, match=advice):
            client.list()
    for path, cause in ((fleet.pki / "public/tls.key", "PEM"), (tmp_path, "cannot read")):
        with pytest.raises(ConfigurationError, match=f"^ca_file: .*{cause}"):
            Client(URL, API_KEY, ca_file=path)

    saved = tmp_path / "ca.pem"
    saved.write_text("Főtanúsítvány\n" + fleet.ca_file.read_text(), "utf-16", newline="\r\n")
    env = environment(url=URL, api_key=API_KEY, ca_file=saved, home=tmp_path)
    command = [sys.executable, "-m", "sandmesh", "whoami"]
    assert "default" in subprocess.check_output(command, env=env, text=True)


async def test_sessions_and_previews_have_https_urls_that_work(fleet):
    async with node_and_client(fleet) as (_, client), client.create() as box:
        url = urlsplit((await box.preview(8000)).url)
        assert url.scheme == "https"
        with contextlib.closing(connect(fleet, url.hostname, url.port)) as connection:
            opened = fetch(connection, f"{url.path}?{url.query}")
        assert opened.getheader("set-cookie").startswith("__Host-"), opened.text
        with contextlib.closing(connect(fleet)) as connection:
            token = fetch(connection, "/v1/tokens:exchange", {"apiKey": API_KEY}).text
            bearer = f"Bearer {json.loads(token)['accessToken']}"
            path, body = f"/v1/sandboxes/{box.id}/processes", {"argv": ["true"]}
            started = await asyncio.to_thread(fetch, connection, path, body, authorization=bearer)
        assert json.loads(started.text)["session"]["url"].startswith(f"{DATA_URL}/")


def test_clients_behind_the_trusted_proxy_are_told_apart(fleet):
    def log_in(forwarded_for: str, password: str) -> int:
        body = {"project": "default", "username": "admin", "password": password}
        headers = {"x-forwarded-for": forwarded_for}
        return fetch(connection, "/v1/tokens:login", body, **headers).status

    with contextlib.closing(connect(fleet)) as connection:
        # What the client wrote before the proxy's own entry counts for nothing.
        tries = (log_in(f"198.51.100.{number}, 192.0.2.1", "wrong") for number in range(30))
        assert 429 in tries
        assert log_in("192.0.2.2", PASSWORD) == 200
    assert any('"address": "192.0.2.1"' in tokens.log() for tokens in fleet.replicas[:2])


def test_the_public_certificate_is_replaced_under_open_connections(fleet):
    def serial() -> str:
        with contextlib.closing(connect(fleet, "8000-a.preview.test", 7171)) as connection:
            return connection.sock.getpeercert()["serialNumber"]

    gateway, first = fleet.replicas[-2], serial()
    with contextlib.closing(connect(fleet)) as connection:
        (fleet.pki / "public/tls.crt").write_text("-----BEGIN CERTIFICATE-----\nMII")
        wait_until(lambda: "keeping the old certificates" in gateway.log(), "a complaint")
        assert serial() == first
        pki.issue_public(fleet.pki, HOSTS)
        wait_until(lambda: serial() != first, "the new certificate")
        assert fetch(connection, "/healthz").status == 200


def test_a_stopping_gateway_answers_the_request_that_it_has_begun(fleet):
    gateway = fleet.replicas[-1]
    body = json.dumps({"apiKey": API_KEY}).encode()

    def refuses() -> bool:
        with socket.socket(socket.AF_INET6) as probe:
            return probe.connect_ex(("::1", 7170)) != 0

    with contextlib.closing(connect(fleet, address="::1")) as connection:
        assert fetch(connection, "/healthz").status == 200
        connection.request("POST", "/v1/tokens:exchange", body[:5], {"content-length": len(body)})
        gateway.process.send_signal(signal.SIGTERM)
        wait_until(refuses, "its port to close")
        assert not gateway.is_ready()
        connection.send(body[5:])
        response = connection.getresponse()
        assert "accessToken" in json.loads(response.read())
        assert response.getheader("connection") == "close"
    assert gateway.process.wait(60) == 0
    gateway.start()
    gateway.wait_ready()


async def test_killing_a_replica_of_each_service_fails_no_call_and_repeats_none(fleet):
    async def work():
        while not stop.is_set():
            box = await client.create(labels={"job": "load"})
            made.append(box.id)
            # On the management plane, since the fake node has no data plane.
            start = CreateProcessRequest(sandbox_id=box.id, process={"argv": ["true"]})
            await client._connection.call(start, CreateProcessResponse)
            await box.pause()

    async def progress():
        goal = len(made) + len(load)

        async def reached():
            return len(made) >= goal or any(task.done() for task in load)

        await eventually(reached)

    made, stop = [], asyncio.Event()
    async with node_and_client(fleet) as (node, client):
        load = [asyncio.create_task(work()) for _ in range(4)]
        for service in SERVICES:
            await progress()
            # Of the gateways, the one to which the client is connected.
            pair = [replica for replica in fleet.replicas if replica.service == service]
            max(pair, key=lambda replica: replica.log().count("/CreateSandbox")).stop()
        await progress()
        stop.set()
        await asyncio.gather(*load)
        assert sorted(box.id for box in await client.list(labels={"job": "load"})) == sorted(made)
        assert sorted(each.sandbox_id for each in node.worker.started_processes) == sorted(made)
        assert not node.worker.violations
    assert all("/CreateSandbox" in gateway.log() for gateway in fleet.replicas[-2:])
