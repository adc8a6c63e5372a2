"""Each client is told where it can reach the data plane, and nobody is told for another."""

import contextlib

import pytest

from sandmesh_common.settings.gateway import GatewaySettings
from sandmesh_gateway.rpc.admission import ADDRESS_HEADER
from sandmesh_gateway.rpc.client_urls import HOST_HEADER, LOCAL_ADDRESS_HEADER, Arrival, data_url
from tests.gateway.api import Api

OPEN = {"listen": "0.0.0.0:7070", "data_listen": "0.0.0.0:7071"}
HALF_OPEN = {"listen": "0.0.0.0:7070"}
SERVER, LAPTOP = "192.0.2.1", "192.0.2.2"


@pytest.mark.parametrize(
    ("settings", "host", "hops", "expected"),
    [
        (OPEN, "192.0.2.1:7070", LAPTOP, "http://192.0.2.1:7071"),
        (OPEN | {"public_tls_folder": "/tls"}, "Box.lan:7070", LAPTOP, "https://box.lan:7071"),
        (OPEN | {"public_data_url": "https://d.test"}, "box.lan:7070", LAPTOP, "https://d.test"),
        (OPEN | {"data_listen": "192.0.2.1:9"}, "box.lan:7070", LAPTOP, "http://box.lan:9"),
        (OPEN | {"data_listen": "192.0.2.7:9"}, "box.lan:7070", LAPTOP, "http://192.0.2.7:9"),
        (OPEN | {"listen": "0.0.0.0:443"}, "box.lan", LAPTOP, "http://box.lan:7071"),
        # Through a container's published ports.
        (OPEN, "localhost:7070", LAPTOP, "http://localhost:7071"),
        (OPEN, "0.0.0.0:7070", SERVER, "http://127.0.0.1:7071"),
        (HALF_OPEN, "box.lan:7070", SERVER, "http://127.0.0.1:7071"),
        (HALF_OPEN, "box.lan:7070", LAPTOP, ""),
        # Through a proxy.
        (OPEN, "box.lan", LAPTOP, ""),
        (OPEN, "box.lan:7070", f"{LAPTOP},127.0.0.1", ""),
        (OPEN, "127.0.0.1:7070", f"{LAPTOP}, 127.0.0.1", ""),
        *((OPEN, host, LAPTOP, "") for host in ("", "a@b:7070", "a/b:7070", "[1]:7070", "a:99999")),
    ],
)
def test_the_url_is_one_that_the_client_can_reach_or_none(settings, host, hops, expected):
    headers = {HOST_HEADER: host, LOCAL_ADDRESS_HEADER: SERVER, "x-forwarded-for": hops}
    headers[ADDRESS_HEADER] = hops.rpartition(",")[2]
    assert data_url(GatewaySettings(**settings), Arrival.of(headers)) == expected


def test_a_forged_host_changes_only_its_senders_answer(stack, client):
    forged = {"Host": f"forged.test:{stack.url.rpartition(':')[2]}"}
    proxied = {"X-Forwarded-For": LAPTOP}
    elsewhere = stack.data_url.replace("127.0.0.1", "forged.test")
    with contextlib.closing(Api(stack.url, stack.data_url)) as api, client.create() as box:
        token = api.exchange(stack.api_key).body["accessToken"]
        for headers, expected in (
            (forged, elsewhere),
            ({HOST_HEADER: forged["Host"]}, stack.data_url),
            (proxied, ""),
            ({}, stack.data_url),
        ):
            key, shared = {"apiKey": stack.api_key}, {"sandbox": True, "shared": True}
            exchanged = api.post("/v1/tokens:exchange", None, key, headers=headers)
            session = api.post(f"/v1/sandboxes/{box.id}/sessions", token, shared, headers=headers)
            assert exchanged.body["dataUrl"] == expected
            assert session.body["url"].partition("/v1/")[0] == expected
