"""The resolver, as a guest meets it."""

import socket
import time

import dns.edns
import dns.message
import dns.rrset
import pytest

from sandmesh_checks.harness.waiting import wait_until
from sandmesh_egress import limits
from sandmesh_worker.network.slots import GUEST_GATEWAY
from tests.egress.far_end import ALLOWED, BLOCKED, LISTED, NODE, RESOLVER, SECOND, UNLISTED

UDP = socket.SOCK_DGRAM


def test_port_53_of_any_address_is_our_resolver(node, far):
    guest = node.sandbox("db.test", f"{RESOLVER}:53 udp")
    for server in (GUEST_GATEWAY, RESOLVER, "10.1.2.3"):
        for tcp in (False, True):
            assert guest.resolve("db.test", server=server, tcp=tcp) == [ALLOWED]
            assert guest.resolve("blocked.test", server=server, tcp=tcp) == "NXDOMAIN"
    assert far.reached() == set()
    assert set(far.asked()) == {"db.test"}


def test_a_denied_name_is_never_asked_upstream_and_is_logged_once(node, far):
    guest = node.sandbox("*.test", deny=["blocked.test"])
    for name in ("blocked.test", "db.test.evil.example", "test"):
        assert guest.resolve(name) == guest.resolve(name, kind="AAAA") == "NXDOMAIN"
    assert guest.resolve("db.test") == [ALLOWED]
    assert far.asked() == ["db.test"]
    assert node.denials(guest) == [
        ("blocked.test", 0, "denied_by_rule"),
        ("db.test.evil.example", 0, "no_rule"),
        ("test", 0, "no_rule"),
    ]


def test_nothing_of_the_guests_packet_goes_upstream(node, far):
    guest = node.sandbox("db.test")
    for kind in ("HTTPS", "AAAA", "ANY", "NULL"):
        assert guest.resolve("db.test", kind=kind) == []
    query = dns.message.make_query("dB.TeSt", "A", options=[dns.edns.GenericOption(999, b"loot")])
    response = dns.message.from_wire(guest.exchange(query.to_wire()))

    assert response.answer[0].name.to_text() == "dB.TeSt."
    assert far.asked() == ["db.test"]
    assert far.queries[0].options == ()


def test_a_forged_reply_pins_nothing(node, far):
    guest = node.sandbox("db.test:5432")
    query = dns.message.make_query("db.test", "A")
    forged = dns.message.make_response(query)
    for message in (forged, query):
        message.answer.append(dns.rrset.from_text("db.test.", 300, "IN", "A", BLOCKED))
    forger = guest.open(UDP)
    forger.bind(("0.0.0.0", 53))
    for target in ((GUEST_GATEWAY, 53), (RESOLVER, 53), (RESOLVER, 40000), (NODE, 40000)):
        forger.sendto(forged.to_wire(), target)
    guest.exchange(query.to_wire())
    assert not guest.reaches(BLOCKED, 5432)
    assert far.reached() == set()

    assert guest.reaches(ALLOWED, 5432)


def test_a_name_that_leads_inside_is_refused_unless_the_operator_listed_it(node, far):
    guest = node.sandbox("*.test:22")
    inside = [UNLISTED, "127.0.0.1", NODE, str(guest.slot.node_address), str(guest.slot.address)]
    far.zone |= {f"n{number}.test": [address] for number, address in enumerate(inside)}
    far.zone |= {"alias.test": "n0.test", "mixed.test": [UNLISTED, ALLOWED], "ok.test": [LISTED]}
    names = [*(f"n{number}.test" for number in range(len(inside))), "alias.test"]
    for name in names:
        assert guest.resolve(name) == "NXDOMAIN"
    assert node.denials(guest) == [(name, 0, "non_public_address") for name in names]
    assert guest.resolve("mixed.test") == [ALLOWED]
    assert not guest.reaches(UNLISTED, 22)
    assert far.reached() == set()

    assert guest.resolve("ok.test") == [LISTED]
    assert guest.reaches(LISTED, 22)


def test_a_name_that_rebinds_inside_is_refused_from_then_on(node, far):
    guest = node.sandbox("db.test:22")
    assert guest.resolve("db.test") == [ALLOWED]
    far.zone["db.test"] = [UNLISTED]
    wait_until(lambda: guest.resolve("db.test") == "NXDOMAIN", "the answer to be renewed")
    assert not guest.reaches(UNLISTED, 22)
    assert far.reached() == set()


def test_an_alias_target_gains_nothing(node, far):
    far.zone["www.test"] = "db.test"
    guest = node.sandbox("www.test")
    response = guest.ask("www.test")
    assert [(str(records.name), str(records[0])) for records in response.answer] == [
        ("www.test.", ALLOWED)
    ]
    assert guest.resolve("db.test") == "NXDOMAIN"


def test_a_cached_address_works_after_its_name_has_moved(node, far):
    guest = node.sandbox("db.test:22")
    assert guest.resolve("db.test") == [ALLOWED]
    far.zone["db.test"] = [SECOND]
    wait_until(lambda: guest.resolve("db.test") == [SECOND], "the TTL to pass")
    assert guest.reaches(ALLOWED, 22)
    assert guest.reaches(SECOND, 22)


def test_a_name_keeps_its_addresses_while_upstream_fails(node, far):
    guest = node.sandbox("*.test")
    assert guest.resolve("db.test") == [ALLOWED]
    far.failing = True
    wait_until(lambda: guest.resolve("db.test") and len(far.asked()) > 1, "the TTL to pass")
    assert guest.resolve("db.test") == [ALLOWED]
    assert guest.resolve("git.test") == "SERVFAIL"


def test_made_up_names_under_a_wildcard_are_capped(node, far):
    guest = node.sandbox("*.wild.test", "db.test")
    far.zone["*.wild.test"] = [ALLOWED]
    # Names that do not exist carry data just as well.
    assert guest.resolve("real.wild.test", tcp=True) == [ALLOWED]
    del far.zone["*.wild.test"]
    for number in range(limits.MAX_WILDCARD_NAMES + 2):
        assert guest.resolve(f"n{number}.wild.test") == "NXDOMAIN"

    assert len(far.asked()) == limits.MAX_WILDCARD_NAMES
    assert [reason for _, _, reason in node.denials(guest)].count("too_many_names") == 3
    far.zone["*.wild.test"] = [ALLOWED]
    assert guest.resolve("real.wild.test") == guest.resolve("db.test") == [ALLOWED]


def test_a_name_revoked_during_its_lookup_is_not_pinned(node, far):
    guest = node.sandbox("db.test:22")
    far.silent = True
    asking = guest.connect(GUEST_GATEWAY, 53, UDP)
    asking.send(dns.message.make_query("db.test", "A").to_wire())
    wait_until(far.asked, "the upstream query")
    node.enforce(guest, "git.test:22", revision=2)
    far.silent = False

    assert dns.message.from_wire(asking.recv(512)).answer == []
    assert not guest.reaches(ALLOWED, 22)
    assert far.reached() == set()


def test_a_hostile_name_is_safe_to_print_in_the_log(node):
    guest = node.sandbox("db.test")
    for name in (r"\027[2J\010db.test", r"db\.test", r"db.test\000"):
        assert guest.resolve(name) == "NXDOMAIN"
    entries = node.log(guest)
    assert [entry.reason for entry in entries] == ["invalid_name"] * 3
    assert all(entry.host.isascii() and entry.host.isprintable() for entry in entries)


def test_a_flood_of_queries_is_limited_and_spares_the_neighbour(node):
    guest, neighbour = node.sandbox("db.test"), node.sandbox("db.test")
    query = dns.message.make_query("blocked.test", "A").to_wire()
    flood = guest.connect(GUEST_GATEWAY, 53, UDP)
    started = time.monotonic()
    for _ in range(3000):
        flood.send(query)
    assert neighbour.resolve("db.test") == [ALLOWED]
    wait_until(lambda: "rate_limited" in {e.reason for e in node.log(guest)}, "the limit")

    served = sum(entry.count for entry in node.log(guest) if entry.host == "blocked.test")
    allowance = node.settings.egress_dns_rate * (limits.BURST_SECONDS + time.monotonic() - started)
    assert 0 < served <= allowance + 1
    assert node.denials(neighbour) == []


def test_idle_tcp_connections_to_the_resolver_are_bounded(node):
    guest, neighbour = node.sandbox("db.test"), node.sandbox("db.test")
    for _ in range(limits.MAX_DNS_CONNECTIONS_PER_SANDBOX):
        guest.connect(GUEST_GATEWAY, 53)
    with pytest.raises((ConnectionError, dns.message.ShortHeader)):
        guest.resolve("db.test", tcp=True)
    assert guest.resolve("db.test") == neighbour.resolve("db.test", tcp=True) == [ALLOWED]
