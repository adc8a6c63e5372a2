"""Who may open a preview, and what passes between a visitor and the guest."""

import hashlib
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from urllib.parse import urlencode

import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus

from sandmesh_checks.harness.stack import free_ports
from sandmesh_checks.harness.waiting import wait_until
from sandmesh_common.errors import StartupError
from sandmesh_common.rpc import Service
from sandmesh_common.settings import load_settings
from sandmesh_gateway.ports import browsers, limits
from tests.ports.servers import LARGE, tcp_server, web_site, websocket_echo
from tests.ports.visitor import TIMEOUT_SECONDS, refusal

PRIVATE = (401, "UNAUTHENTICATED")
ENDED = (404, "NOT_FOUND")


def test_a_ticket_becomes_a_host_only_cookie_that_the_guest_never_sees(rig, visit, site):
    visitor = visit(site.port, path="/a b?c=d")
    assert refusal(visitor.get()) == PRIVATE

    opened = visitor.get(visitor.link)

    assert (opened.status, opened.headers["location"]) == (303, f"{visitor.origin}/a%20b?c=d")
    cookie, *attributes = opened.headers["set-cookie"].split("; ")
    assert {a.partition("=")[0] for a in attributes} == {"Path", "Max-Age", "HttpOnly", "SameSite"}
    assert site.seen == []
    passed = visitor.seen(cookie=f"a=1; {cookie}; b=é".encode())["headers"]["cookie"]
    assert passed.encode("latin-1").decode() == "a=1; b=é"
    not_utf8 = visitor.seen(cookie=f"{cookie}; b=é".encode("latin-1"))["headers"]["cookie"]
    assert not_utf8 == "b=é"
    for credential in (rig.token, rig.first.api_key):
        seen = visitor.seen(cookie=cookie, authorization=f"Bearer {credential}")
        assert seen["headers"].keys() == {"host", "accept-encoding"} | {
            "x-forwarded-for",
            "x-forwarded-proto",
        }
    assert visitor.seen(cookie=cookie, authorization="Basic eA==")["headers"]["authorization"]


def test_the_cookie_is_found_and_withheld_among_several_cookie_lines(visit, site):
    visitor = visit(site.port).enter()
    # Two spellings make two lines.
    for first in ("a=1", f"{visitor.cookie}; a=1"):
        seen = visitor.seen(cookie=first, Cookie=f"{visitor.cookie}; b=2")
        assert seen["headers"]["cookie"] == "a=1; b=2"


def test_a_ticket_works_once_across_a_race_and_a_restart(rig, visit, site):
    visitor = visit(site.port)
    assert refusal(visitor.get(visitor.link + "x")) == PRIVATE
    assert visitor.get(visitor.link, sec_fetch_dest="image").status == 403
    with ThreadPoolExecutor(6) as pool:
        tries = list(pool.map(visitor.get, [visitor.link] * 6))
    [cookie] = [t.headers["set-cookie"].partition(";")[0] for t in tries if t.status == 303]

    rig.stop(Service.GATEWAY)
    rig.start(Service.GATEWAY)

    assert refusal(visitor.get(visitor.link)) == PRIVATE
    assert refusal(visitor.get("/.sandmesh/open")) == PRIVATE
    assert visitor.seen(cookie=cookie)
    assert visitor.get(visitor.link, cookie=cookie).status == 303
    assert visitor.get(visitor.link, cookie=cookie, sec_fetch_site="same-site").status == 401


@pytest.mark.parametrize(
    "path", ["//other.test", "@other.test", "/\\other.test", "/\r\nx: y", "/'"]
)
def test_a_link_leads_only_to_its_own_origin(visit, site, path):
    visitor = visit(site.port)

    location = visitor.get(f"{visitor.link}&{urlencode({'path': path})}").headers["location"]

    assert location.startswith(f"{visitor.origin}/")
    assert not set(location) & set("\\\r\n'")


def test_a_siblings_ticket_or_cookie_neither_opens_a_preview_nor_locks_it(visit, site):
    own, sibling = visit(site.port), visit(site.port)
    assert refusal(own.get(sibling.link)) == PRIVATE
    tossed = sibling.enter().cookie

    assert refusal(own.get(cookie=tossed)) == PRIVATE
    assert refusal(own.enter().get(cookie=tossed)) == PRIVATE
    assert "cookie" not in own.seen(cookie=f"{tossed}; {own.cookie}; {tossed}")["headers"]


@pytest.mark.parametrize(
    "headers",
    [
        {"sec_fetch_site": "same-site"},
        {"sec_fetch_site": "cross-site", "sec_fetch_mode": "navigate"},
        {"origin": "http://sibling.localhost"},
        {"origin": "null"},
    ],
)
def test_another_origin_reaches_only_a_public_preview(visit, site, headers):
    private = visit(site.port).enter()

    refused = private.get('/"><script>', **headers)

    assert (refusal(refused), site.seen) == ((403, "PERMISSION_DENIED"), [])
    assert refused.headers["content-type"].startswith("text/html")
    assert b"<script>" not in refused.body
    assert private.seen(origin=private.origin, sec_fetch_site="same-origin")
    assert visit(site.port, public=True).seen(**headers)


def test_a_guest_sets_only_its_own_cookies_and_only_for_its_own_host(visit, site):
    visitor = visit(site.port).enter()
    ours = ["sandmesh-preview=x", "__Host-Sandmesh-Preview=x", "=sandmesh-preview=x; Path=/a"]
    headers = [("set-cookie", c) for c in (*ours, "a=1; DOMAIN = localhost; Path=/", "domain=2")]
    headers += [("clear-site-data", '"cookies"'), ("access-control-allow-origin", "*")]

    answer = visitor.get(f"/headers?{urlencode(headers)}").headers

    assert answer.get_all("set-cookie") == ["a=1; Path=/", "domain=2"]
    assert answer["clear-site-data"] is answer["access-control-allow-origin"] is None
    assert answer["cross-origin-resource-policy"] == "same-origin"


def test_nothing_of_the_api_is_on_a_previews_origin(visit, site):
    visitor = visit(site.port, public=True)
    for path in ("/healthz", "/openapi.json", "/v1/sessions/x/http/", "/port/open", "//a/../%2f"):
        assert visitor.seen(path)["path"].lstrip("/") == path.lstrip("/")


def test_connections_are_used_again_but_never_for_another_port_or_sandbox(rig, box, visit, site):
    with web_site() as second, rig.client.create() as other:
        targets = [(site.port, box), (second.port, box), (site.port, other)]
        visitors = [visit(port, sandbox).enter() for port, sandbox in targets]
        rig.registry.dialled.clear()

        ports = [visitor.seen()["port"] for _ in range(10) for visitor in visitors]

    assert ports == [port for port, _ in targets] * 10
    assert rig.registry.dialled[:3] == [box.id, box.id, other.id]
    assert len(rig.registry.dialled) < len(ports)


def test_large_bodies_pass_whole_both_ways(visit, site):
    visitor = visit(site.port).enter()

    assert visitor.seen("/", LARGE)["sha256"] == hashlib.sha256(LARGE).hexdigest()
    with visitor.open("/until-close") as response:
        received = b""
        while piece := response.read(1 << 18):
            received += piece
            time.sleep(0.01)
    assert received == LARGE


def test_a_stalled_visitor_stalls_the_server_and_one_that_leaves_frees_it(visit, site):
    with visit(site.port).enter().open("/endless") as response:
        response.read(len(LARGE) + 1)
        counts = []
        wait_until(lambda: counts.append(site.poured) or counts[-11:-1].count(counts[-1]) == 10)
        assert site.poured < 48 << 20
    wait_until(lambda: site.ended)


def test_a_websocket_needs_the_cookie_and_its_own_origin(visit):
    with websocket_echo() as (port, handshakes):
        visitor = visit(port).enter()
        for status, options in [(401, {"cookie": "a=1"}), (403, {"origin": "http://x.localhost"})]:
            with pytest.raises(InvalidStatus, match=str(status)), visitor.websocket(**options):
                pass
        assert handshakes == []

        with visitor.websocket() as socket:
            for message in ("text", LARGE[:500_000]):
                socket.send(message)
                assert socket.recv(TIMEOUT_SECONDS) == message
        assert "cookie" not in handshakes[0]


@pytest.mark.parametrize("ending", ["session", "key", "expiry"])
def test_an_ended_preview_closes_its_connections(rig, box, visit, ending):
    admin = rig.operator
    key = rig.api.post("/v1/apiKeys", admin, {"scopes": ["SCOPE_EXEC"]})
    token = rig.api.exchange(key["secret"])["accessToken"]
    with websocket_echo() as (port, _):
        visitor = visit(port, token=token, ttl="6s" if ending == "expiry" else "600s").enter()
        with visitor.websocket() as socket:
            if ending == "session":
                assert rig.api.http("DELETE", f"/v1/sessions/{visitor.session_id}", token).status
            elif ending == "key":
                assert rig.api.post(f"/v1/apiKeys/{key['id']}:revoke", admin)["revokeTime"]
            with pytest.raises(ConnectionClosed):
                socket.recv(TIMEOUT_SECONDS)
    assert refusal(visitor.get()) == ENDED


def test_a_preview_ends_with_its_sandbox(box, visit, site):
    known, unopened = visit(site.port).enter(), visit(site.port)
    assert known.get("/until-close").status == 200

    box.delete()

    assert refusal(known.get()) == refusal(unopened.get(unopened.link)) == ENDED


def test_only_an_admitted_visit_wakes_a_sandbox_and_only_if_it_may(box, visit, site):
    box.suspend()
    visitor = visit(site.port)
    assert refusal(visitor.get()) == PRIVATE
    box.update(wake_on_use=False)
    assert refusal(visitor.enter().get()) == (400, "WRONG_STATE")
    assert box.state == "suspended"

    box.update(wake_on_use=True)

    assert visitor.seen("/", b"body")["sha256"] == hashlib.sha256(b"body").hexdigest()
    assert box.state == "running"


def test_a_closed_port_or_a_bad_answer_is_a_clear_502(visit, site):
    [closed] = free_ports(1)
    for body in (None, b"x" * 1000):
        answer = visit(closed).enter().get("/", body)
        assert refusal(answer) == (502, "CONNECTION_REFUSED")
        assert f"nothing listens on port {closed}".encode() in answer.body

    for reply in (b"", b"SSH-2.0-server\r\n\r\n"):
        with tcp_server(lambda s, reply=reply: (s.recv(9999), s.sendall(reply))) as server:
            assert refusal(visit(server.port).enter().get()) == (502, "GUEST_FAILED")
    visitor = visit(site.port).enter()
    assert refusal(visitor.get("/headers?huge=x")) == (502, "GUEST_FAILED")
    assert visitor.get(huge="x" * 70_000).status == 431


def test_connections_to_one_sandbox_are_bounded(visit):
    def hold(connection):
        connection.recv(9999)
        connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
        with suppress(OSError):
            connection.recv(1)

    with tcp_server(hold) as server:
        visitor = visit(server.port, public=True)
        with ExitStack() as held:
            statuses = []
            while 429 not in statuses and len(statuses) <= limits.MAX_TUNNELS_PER_SANDBOX:
                statuses.append(held.enter_context(visitor.open()).status)
            assert statuses[-1] == 429
            assert statuses.count(200) > limits.MAX_TUNNELS_PER_SANDBOX - 10

        def admitted():
            with visitor.open() as response:
                return response.status == 200

        wait_until(admitted)


def test_previews_are_listed_without_their_tickets(rig, box, visit):
    path = f"/v1/sandboxes/{box.id}/previews"
    body = {"port": 80, "requestId": "again"}
    first = rig.api.post(path, rig.token, body)
    assert rig.api.post(path, rig.token, body).body == first.body
    public, revoked = visit(81, public=True), visit(82)
    rig.api.http("DELETE", f"/v1/sessions/{revoked.session_id}", rig.token)

    listed = rig.api.get(path, rig.token)["previews"]

    assert [(p["port"], p["public"], p["url"]) for p in listed] == [
        (80, False, f"{first['origin']}/"),
        (81, True, f"{public.origin}/"),
    ]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("port", 0),
        ("port", 65536),
        ("path", "x"),
        ("path", "/\n"),
        ("ttl", "0s"),
        ("ttl", "86401s"),
    ],
)
def test_a_bad_preview_is_refused_by_its_field(rig, box, field, value):
    body = {"port": 80, field: value}
    assert rig.api.post(f"/v1/sandboxes/{box.id}/previews", rig.token, body).field == field


def test_a_domain_other_than_localhost_is_served_over_https_with_a_prefixed_cookie():
    def site_of(domain):
        return load_settings({"SANDMESH_PREVIEW_DOMAIN": domain}).preview_site

    site = site_of(" *.Preview.Example.com:443")
    label = "80-" + "a" * 32

    assert site.origin(label) == f"https://{label}.preview.example.com"
    assert site.label_of(f"{label.upper()}.preview.example.com") == label
    assert site.label_of(f"{label}.preview-example.com") is None
    assert browsers.set_cookie(site, "v", 1).startswith("__Host-")
    assert browsers.set_cookie(site, "v", 1).endswith("; Secure")
    assert site_of("dev.localhost:9").origin(label) == f"http://{label}.dev.localhost:9"
    for bad in ("127.0.0.1", "http://example.com", "a..b", "a.com:0", "a.com/x", "a|b.com"):
        with pytest.raises(StartupError, match="must be a domain"):
            site_of(bad)


def test_an_offer_to_upgrade_to_tls_is_ignored(visit, site):
    seen = visit(site.port).enter().seen(upgrade="TLS/1.2", connection="Upgrade")
    assert "upgrade" not in seen["headers"]
