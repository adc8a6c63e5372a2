"""Clients that offer an upgrade to TLS, and clients that do not trust the proxy."""

import ssl

import pytest
from google.protobuf.timestamp_pb2 import Timestamp

from sandmesh.policy import handshake_hint, suggest
from sandmesh_checks.harness.internet.layout import CDN
from sandmesh_checks.harness.waiting import wait_until
from tests.proxy.visitor import strict_context


def test_an_offer_to_upgrade_to_tls_is_ignored(visit, internet):
    offer = ("Upgrade: TLS/1.2", "Connection: Upgrade")
    link = visit("allowed.test").http1("allowed.test", 80)
    assert link.ask("/", *offer).status == 200
    assert "upgrade" not in str(internet.seen(kind="http")).lower()
    assert link.ask("/", *offer, host="blocked.test").refusal == (403, "no_rule")


def distrust(visitor, name, port=443, version=ssl.TLSVersion.TLSv1_3):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.maximum_version = version
    with pytest.raises(ssl.SSLCertVerificationError):
        context.wrap_socket(visitor.guest.connect(CDN, port), server_hostname=name)


def hang_up_at_the_certificate(visitor, name):
    """As a client does that checks the certificate itself, and sends no alert."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    client = strict_context(visitor.root).wrap_bio(incoming, outgoing, server_hostname=name)
    with pytest.raises(ssl.SSLWantReadError):
        client.do_handshake()
    with visitor.guest.connect(CDN, 443) as stream:
        stream.sendall(outgoing.read())
        assert stream.recv(65536)


def test_a_failed_handshake_is_logged_and_no_other_connection_is_taken_for_one(visit):
    visitor = visit("*.test", "other.test:8443 http", deny=["blocked.test"])
    visitor.tls("unused.test").unwrap().close()
    visitor.tls("dropped.test").close()
    assert visitor.http1("allowed.test").ask().status == 200
    distrust(visitor, "blocked.test")
    distrust(visitor, "new.test")
    distrust(visitor, "old.test", version=ssl.TLSVersion.TLSv1_2)
    distrust(visitor, "other.test", 8443)
    hang_up_at_the_certificate(visitor, "silent.test")

    wait_until(lambda: len(visitor.denials()) >= 5, "the handshakes to be logged")
    assert sorted(visitor.denials()) == [
        ("blocked.test", 443, "denied_by_rule"),
        ("new.test", 443, "handshake_failed"),
        ("old.test", 443, "handshake_failed"),
        ("other.test", 8443, "handshake_failed"),
        ("silent.test", 443, "handshake_failed"),
    ]


def test_a_read_for_a_command_has_the_handshake_that_has_only_just_failed(visit):
    visitor = visit("*.test")
    for name in ("a.test", "b.test", "c.test"):
        since = Timestamp()
        since.GetCurrentTime()
        distrust(visitor, name)
        found = visitor.node.log(visitor.guest, denied_since=since)
        assert [(entry.host, entry.reason) for entry in found] == [(name, "handshake_failed")]


@pytest.mark.parametrize("rule", ["allowed.test", "*.test"])
def test_the_hint_for_a_failed_handshake_gives_a_policy_that_works(visit, internet, rule):
    visitor = visit(rule)
    distrust(visitor, "allowed.test")
    wait_until(visitor.denials, "the handshake to be logged")
    log = visitor.node.log(visitor.guest)
    hint, suggested = handshake_hint(log), suggest(log)
    assert "allow 'allowed.test:443 passthrough'" in hint

    kept = [] if f"in place of '{rule}'" in hint else [rule]
    visitor.set_policy(*kept, *suggested, revision=2)
    assert visitor.http1("allowed.test", root=internet.folder / "ca.pem").ask().status == 200
