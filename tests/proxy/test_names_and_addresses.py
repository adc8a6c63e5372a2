"""A guest reaches an allowed name, at the address that we found for it, and nothing beside it."""

import contextlib
import socket
import ssl

import pytest

from sandmesh_checks.harness.internet.layout import BLOCKED_ORIGIN, CDN, INTERNAL, SECOND_CDN
from sandmesh_checks.harness.waiting import wait_until
from tests.proxy.visitor import Http1, strict_context


def served(internet) -> set[str]:
    return {seen.name for seen in internet.seen(kind="http")}


@pytest.mark.parametrize("port", [80, 443, 8080, 8443])
def test_the_address_that_the_guest_dials_is_ignored(visit, internet, port):
    guest = visit("allowed.test:80,443,8080,8443 http")
    assert guest.http1("allowed.test", port, address=BLOCKED_ORIGIN).ask().status == 200
    assert [(seen.address, seen.port) for seen in internet.seen(kind="http")] == [(CDN, port)]
    assert internet.packets(BLOCKED_ORIGIN) == 0


@pytest.mark.parametrize("port", [80, 443])
def test_a_blocked_site_at_the_same_address_is_never_served(visit, internet, port):
    guest = visit("allowed.test")
    assert guest.http1("blocked.test", port).ask().refusal == (403, "no_rule")
    link = guest.http1("allowed.test", port)
    assert link.ask().body == "site allowed.test\n"
    assert link.ask(host="blocked.test").status == 403
    assert link.ask(f"{'http' if port == 80 else 'https'}://blocked.test/").status == 403
    assert link.ask(host="allowed.test:8080").refusal == (403, "host_mismatch")
    assert link.ask(host=CDN).status == 403
    assert link.ask("/", "X-Forwarded-Host: blocked.test").body == "site allowed.test\n"
    assert guest.http1("allowed.test", port).ask("/", "Host: blocked.test").status in (400, 403)
    assert served(internet) == {"allowed.test"}
    assert not internet.seen(name="blocked.test")


def test_without_the_request_check_the_same_trick_reaches_the_blocked_site(visit, internet):
    guest = visit("allowed.test passthrough")
    link = guest.http1("allowed.test", root=internet.ca_file)
    assert link.ask(host="blocked.test").body == "site blocked.test\n"


def test_the_host_must_be_the_tls_name_even_if_both_are_allowed(visit, internet):
    guest = visit("allowed.test", "api.test")
    assert guest.http1("allowed.test").ask(host="api.test").refusal == (403, "host_mismatch")
    link = guest.http2("allowed.test")
    assert link.ask("allowed.test") == 200
    assert link.ask("blocked.test") == link.ask("api.test") == 403
    assert link.ask("allowed.test", "/", ("host", "blocked.test")) in (200, 400, 403)
    assert served(internet) == {"allowed.test"}


@pytest.mark.parametrize("port", [80, 443])
def test_sandboxes_with_open_connections_are_never_taken_for_each_other(visit, port):
    guests = {"allowed.test": visit("allowed.test"), "api.test": visit("api.test")}
    links = [
        (guest.http1(name, port), 200 if name == own else 403)
        for name in guests
        for own, guest in guests.items()
    ]
    for link, status in links * 2:
        assert link.ask().status == status


def test_routing_headers_are_removed_and_nothing_is_added(visit, internet):
    routing = ["Forwarded", "X_Forwarded-Host", "X-Original-URL", "X-HTTP-Method-Override"]
    headers = [f"{name}: blocked.test" for name in routing]
    headers += [f"X-Envoy-Original-Dst-Host: {BLOCKED_ORIGIN}:443", "X-Mine: caf\xe9"]
    assert visit("allowed.test").http1("allowed.test").ask("/", *headers).status == 200
    assert internet.seen(kind="http")[0].headers == {"host": "allowed.test", "x-mine": "caf\xe9"}
    assert internet.packets(BLOCKED_ORIGIN) == 0


def test_spellings_of_a_name_are_one_name(visit, internet):
    guest = visit("Bücher.test", "*.wild.test", "allowed.test")
    assert guest.http1("xn--bcher-kva.test").ask().status == 200
    assert guest.http1("A.Wild.TEST").ask(host="a.WILD.test.:443").status == 200
    assert guest.http1("a.b.wild.test", 80).ask().status == 200
    for name in ("wild.test", "evil-allowed.test"):
        assert guest.http1(name).ask().refusal == (403, "no_rule")
    for host in ("3405803786", "allowed.test%00.blocked.test", "allowed..test"):
        assert guest.http1("allowed.test", 80).ask(host=host).status in (400, 403)
    assert served(internet) == {"xn--bcher-kva.test", "a.wild.test", "a.b.wild.test"}


def test_each_name_has_its_certificate_verified_even_at_a_shared_address(visit, internet):
    guest = visit("allowed.test", "uncertified.test", "api.test")
    assert guest.http1("allowed.test").ask().status == 200
    assert guest.http1("uncertified.test").ask().status == 503
    assert guest.http1("api.test").ask().status == 200
    assert [(seen.name, seen.sni) for seen in internet.seen(kind="http")] == [
        ("allowed.test", "allowed.test"),
        ("api.test", "api.test"),
    ]


def test_an_allowed_name_cannot_lead_to_a_private_or_denied_address(visit, internet):
    guest = visit("*.test", deny=[SECOND_CDN])
    for name in ("internal.test", "internal-alias.test", "loopback.test"):
        assert guest.http1(name).ask().refusal == (403, "non_public_address")
    assert guest.http1("second.test").ask().refusal == (403, "denied_by_rule")
    assert guest.http1("missing.test").ask().refusal == (502, "unresolved")
    internet.set_record("moving.test", [SECOND_CDN, INTERNAL, CDN])
    assert guest.http1("moving.test").ask().status == 200
    assert internet.packets(INTERNAL) == internet.packets(SECOND_CDN) == 0


def test_any_public_destination_still_honours_denies(visit, internet):
    guest = visit(allow_public=True)
    assert guest.http1("second.test").ask().status == 200
    assert guest.http1(CDN, 80).ask().status == 200
    assert guest.http1(INTERNAL, 80).ask().refusal == (403, "non_public_address")
    guest.set_policy(allow_public=True, deny=["blocked.test", "api.test:443,8443/admin"])
    assert guest.http1("blocked.test").ask().refusal == (403, "denied_by_rule")
    assert guest.http1(CDN, 80).ask().status == 403
    assert guest.http1("api.test", 8443).ask("/admin").refusal == (403, "denied_by_rule")
    assert guest.http1("api.test", 8443).ask("/other").status == 200
    assert served(internet) == {"second.test", CDN, "api.test"}
    assert not internet.seen(path="/admin")


@pytest.mark.parametrize("port", [443, 8443])
def test_passthrough_shows_the_servers_own_certificate_at_our_address(visit, internet, port):
    guest = visit(f"allowed.test:{port} passthrough", f"api.test:{port} http")
    pinned = guest.http1("allowed.test", port, address=BLOCKED_ORIGIN, root=internet.ca_file)
    assert pinned.ask().status == 200
    assert guest.http1("api.test", port).ask().status == 200
    assert guest.http1("blocked.test", port).ask().status == 403
    assert Http1(guest.guest.connect(CDN, port), "allowed.test").ask().status == 403
    assert len(internet.seen(kind="tcp")) == 2
    assert internet.packets(BLOCKED_ORIGIN) == 0


def test_what_is_not_http_for_a_name_is_refused_and_logged(visit, internet):
    guest = visit("allowed.test")
    with pytest.raises((ssl.SSLError, ConnectionError)):
        guest.tls(None)
    for port in (80, 443):
        tunnel = guest.http1("allowed.test", port)
        assert tunnel.ask(f"allowed.test:{port}", method="CONNECT").status == 403
        stream = guest.guest.connect(CDN, port)
        stream.sendall(b"SSH-2.0-OpenSSH_9.2\r\n")
        assert stream.recv(12) == b"HTTP/1.1 400"
        stream.close()
    assert guest.http1("allowed.test").ask("/", "Connection: upgrade", "Upgrade: ssh").status == 403
    unfinished = guest.guest.connect(CDN, 80)
    unfinished.sendall(b"\xff" * 100)
    assert unfinished.recv(10) == b"HTTP/1.1 4"
    assert not internet.seen(kind="tcp")
    expected = {("", 443, "no_sni"), ("", 80, "wrong_protocol"), ("", 443, "wrong_protocol")}
    wait_until(lambda: expected <= set(guest.denials()), "the refusals to be logged")


def test_a_refused_upgrade_is_no_tunnel(visit, internet):
    link = visit("allowed.test").http1("allowed.test")
    upgrade = (
        "GET / HTTP/1.1\r\nHost: allowed.test\r\nConnection: upgrade\r\nUpgrade: websocket\r\n"
    )
    link.stream.sendall(f"{upgrade}\r\nGET / HTTP/1.1\r\nHost: blocked.test\r\n\r\n".encode())
    assert link.stream.recv(4096).startswith(b"HTTP/1.1 ")
    with contextlib.suppress(OSError):
        link.stream.sendall(b"GET / HTTP/1.1\r\nHost: blocked.test\r\n\r\n")
        while link.stream.recv(4096):
            pass
    assert served(internet) == {"allowed.test"}


@pytest.mark.parametrize("rule", ["allowed.test", "allowed.test passthrough"])
def test_a_large_client_hello_may_arrive_in_pieces(visit, internet, rule):
    guest = visit(rule)
    padding = [f"{n:0200}" for n in range(30)]
    root = internet.ca_file if "passthrough" in rule else guest.root
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    context = strict_context(root, *padding, "http/1.1")
    session = context.wrap_bio(incoming, outgoing, server_hostname="allowed.test")
    stream = guest.guest.connect(CDN, 443)
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(ssl.SSLWantReadError):
        session.do_handshake()
    hello = outgoing.read()[5:]
    for start in range(0, len(hello), 100):
        piece = hello[start : start + 100]
        stream.sendall(b"\x16\x03\x01" + len(piece).to_bytes(2) + piece)
    while True:
        received = stream.recv(65536)
        assert received, "the proxy closed the connection"
        incoming.write(received)
        with contextlib.suppress(ssl.SSLWantReadError):
            session.do_handshake()
            break
        stream.sendall(outgoing.read())
    assert ("DNS", "allowed.test") in session.getpeercert()["subjectAltName"]


@pytest.mark.parametrize("port", [80, 443])
def test_a_denial_is_one_log_entry_and_a_403_that_says_why(visit, port):
    guest = visit("*.test", deny=["blocked.test"])
    reply = guest.http1("blocked.test", port).ask("/a?token=1")
    assert reply.body == (
        f"Sandmesh denied blocked.test:{port}: the rule 'blocked.test' denies it"
        " (denied_by_rule).\n"
    )
    (entry,) = guest.node.log(guest.guest)
    assert (entry.host, entry.port, entry.count) == ("blocked.test", port, 1)
    assert (entry.rule, entry.reason) == ("blocked.test", "denied_by_rule")
    assert "token" not in str(entry)
