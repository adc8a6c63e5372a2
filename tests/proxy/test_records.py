"""SRV, TXT and the other records that are not addresses, from the test internet's DNS server."""

import dns.flags
import pytest

from sandmesh_checks.harness.internet.layout import BLOCKED_ORIGIN, CDN
from sandmesh_egress import limits

SERVICE, TARGET = "_mongodb._tcp.cluster.test", "0 0 5432 shard.test."


def asked(internet):
    return [(seen.name, seen.method) for seen in internet.seen(kind="dns")]


@pytest.mark.parametrize(
    ("kind", "name", "record"),
    [
        ("SRV", SERVICE, TARGET),
        ("TXT", "cluster.test", '"authSource=admin" "\\255"'),
        ("TXT", "_dmarc.cluster.test", '"v=DMARC1"'),
        ("MX", "cluster.test", "10 shard.test."),
        ("NS", "cluster.test", "shard.test."),
        ("CNAME", "cluster.test", "shard.test."),
    ],
)
def test_an_allowed_name_has_its_records_and_a_target_gains_nothing(
    visit, internet, kind, name, record
):
    internet.set_records(name, kind, record)
    internet.set_record("shard.test", [BLOCKED_ORIGIN])
    visitor = visit("cluster.test:5432")
    for tcp in (False, True):
        assert visitor.guest.resolve(name.capitalize(), kind=kind, tcp=tcp) == [record]
    assert asked(internet).count((name, kind)) == 1
    (entry,) = visitor.node.log(visitor.guest)
    assert (entry.allowed, entry.host, entry.method) == (True, name, kind)

    assert visitor.guest.resolve("shard.test") == "NXDOMAIN"
    assert not visitor.guest.reaches(BLOCKED_ORIGIN, 5432)
    assert internet.packets(BLOCKED_ORIGIN) == 0
    visitor.set_policy("other.test", revision=2)
    assert visitor.guest.resolve(name, kind=kind) == "NXDOMAIN"


def test_a_missing_record_is_told_from_a_missing_name_and_an_alias_is_followed(visit, internet):
    internet.set_records("shard.test", "TXT", '"far"')
    internet.set_record("alias.test", "shard.test")
    visitor = visit("allowed.test", "alias.test")
    assert visitor.guest.resolve("allowed.test", kind="TXT") == []
    assert visitor.guest.resolve("_grpclb._tcp.allowed.test", kind="SRV") == "NXDOMAIN"
    assert visitor.guest.resolve("alias.test", kind="TXT") == ['"far"']
    assert visitor.denials() == []


def test_labels_that_a_guest_makes_up_never_go_upstream(visit, internet):
    guest = visit(
        "cluster.test", "*.wild.test", deny=["no.wild.test", "_ssh._tcp.cluster.test"]
    ).guest
    for name, kind in (
        ("_loot._tcp.cluster.test", "SRV"),
        ("_mongodb._loot.cluster.test", "SRV"),
        ("_mongodb._tcp.loot.cluster.test", "SRV"),
        (f"_ldap._tcp.{SERVICE}", "SRV"),
        (SERVICE, "TXT"),
        (SERVICE, "A"),
        ("_ssh._tcp.cluster.test", "SRV"),
        ("_mongodb._tcp.no.wild.test", "SRV"),
        ("blocked.test", "TXT"),
    ):
        assert guest.resolve(name, kind=kind) == "NXDOMAIN"
    assert asked(internet) == []

    internet.set_records(own := "_own._tcp.cluster.test", "SRV", TARGET)
    assert visit(own).guest.resolve(own, kind="SRV") == [TARGET]


def test_every_type_of_record_counts_against_one_cap_on_names(visit, internet):
    internet.set_records(SERVICE, "SRV", TARGET)
    visitor = visit("*.wild.test", "cluster.test")
    for number in range(limits.MAX_WILDCARD_NAMES + 3):
        prefix, kind = [("", "TXT"), ("_mongodb._tcp.", "SRV"), ("", "A")][number % 3]
        visitor.guest.ask(f"{prefix}n{number}.wild.test", kind)
    assert len(asked(internet)) == limits.MAX_WILDCARD_NAMES
    assert [reason for *_, reason in visitor.denials()].count("too_many_names") == 3
    assert visitor.guest.resolve(SERVICE, kind="SRV") == [TARGET]


def test_a_large_answer_comes_over_tcp_and_a_huge_one_fails(visit, internet):
    sizes = {"large.test": (40, 250), "long.test": (80, 250), "many.test": (200, 3)}
    texts = {
        name: [f'"{number:0{width}}"' for number in range(count)]
        for name, (count, width) in sizes.items()
    }
    for name, records in texts.items():
        internet.set_records(name, "TXT", *records)
    guest = visit(*texts).guest
    assert guest.ask("large.test", "TXT").flags & dns.flags.TC
    assert guest.resolve("large.test", kind="TXT", tcp=True) == texts["large.test"]
    for name in ("long.test", "many.test"):
        assert guest.resolve(name, kind="TXT", tcp=True) == "SERVFAIL"


def test_the_records_of_a_host_that_is_not_public_are_refused(visit, internet):
    internet.set_records(SERVICE, "SRV", TARGET)
    for address, expected in ((CDN, [TARGET]), ("10.77.0.1", "NXDOMAIN")):
        internet.set_record("cluster.test", [address])
        assert visit(allow_public=True).guest.resolve(SERVICE, kind="SRV") == expected


def test_allow_public_shows_nothing_of_a_private_zone(visit, internet):
    internet.set_records(name := "_mongodb._tcp.db.zone.test", "SRV", TARGET)
    assert visit(allow_public=True).guest.resolve(name, kind="SRV") == "NXDOMAIN"
    for server, expected in (("internal.test.", "NXDOMAIN"), ("allowed.test.", [TARGET])):
        internet.set_records("zone.test", "NS", server)
        assert visit(allow_public=True).guest.resolve(name, kind="SRV") == expected
    assert visit(allow_public=True).guest.resolve("internal.test", kind="TXT") == "NXDOMAIN"
