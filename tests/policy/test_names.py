import re
import socket
from ipaddress import IPv4Address, IPv4Network

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandmesh.policy import (
    AddressClass,
    InvalidNameError,
    NamePattern,
    classify_address,
    is_reachable,
    parse_authority,
    parse_labels,
    parse_name,
)
from tests.policy.strategies import names, patterns


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("Example.COM", "example.com"),
        ("example.com.", "example.com"),
        ("Bücher.example", "xn--bcher-kva.example"),
        ("bu\u0308cher.example", "xn--bcher-kva.example"),
        ("XN--BCHER-KVA.example", "xn--bcher-kva.example"),
        ("faß.example", "xn--fa-hia.example"),
        ("example\u3002com", "example.com"),
        ("_acme.1password.com", "_acme.1password.com"),
    ],
)
def test_spellings_of_a_name_parse_alike(text, name):
    assert parse_name(text) == name


@pytest.mark.parametrize(
    "text",
    [
        *("", ".", "a..b", ".a", "a.com..", "-a.com", "a b.com", "a.com\n", "a.com/"),
        *("a.com\0.b.com", "a.com@b.com", "a.com,b.com", "a%2ecom", "*.a.com", "\ud800.com"),
        *("127.0.0.1", "127.1", "2130706433", "0x7f000001", "0177.0.0.1", "a.0x", "[::1]"),
        *("\uff11\uff12\uff17.\uff11", "a" * 64 + ".com", "a." * 127 + "a", "bücher.de".encode()),
    ],
)
def test_what_is_no_name_is_refused(text):
    with pytest.raises(InvalidNameError):
        parse_name(text)


@given(st.text() | st.binary() | st.text("aA0x1.-_ß\0\u3002", max_size=8))
def test_a_parsed_name_is_plain_stable_and_never_an_address(text):
    try:
        name = parse_name(text)
    except InvalidNameError:
        return
    assert re.fullmatch(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*", name)
    assert parse_name(name) == name
    with pytest.raises(OSError, match="illegal"):
        socket.inet_aton(name)


@given(names, st.randoms(use_true_random=False), st.sampled_from(["", "."]))
def test_rules_questions_sni_and_host_headers_read_a_name_alike(name, random, dot):
    spelt = "".join(random.choice([c, c.upper()]) for c in name) + dot
    assert NamePattern.parse(spelt).name == name
    assert parse_labels(spelt.encode().split(b".")) == name
    assert parse_name(spelt.encode()) == name
    assert parse_authority(spelt.encode() + b":443") == (name, 443)


def test_a_dot_inside_a_dns_label_is_not_a_separator():
    with pytest.raises(InvalidNameError):
        parse_labels([b"secret.example", b"com"])


@pytest.mark.parametrize("header", [b"a.com:", b"a.com:0", b"a.com:65536", b"a.com:1:2", b"1.2.3"])
def test_a_malformed_host_header_is_refused(header):
    with pytest.raises(InvalidNameError):
        parse_authority(header)


@given(names, names)
def test_a_wildcard_matches_whole_labels_at_any_depth_and_not_the_apex(domain, name):
    wanted, labels = domain.split("."), name.split(".")
    below = len(labels) > len(wanted) and labels[-len(wanted) :] == wanted
    assert NamePattern.parse(f"*.{domain}").matches(name) == below


@given(patterns.map(NamePattern.parse), patterns.map(NamePattern.parse))
def test_patterns_overlap_exactly_when_some_name_matches_both(one, other):
    witnesses = [prefix + pattern.name for pattern in (one, other) for prefix in ("", "x.")]
    assert one.overlaps(other) == any(one.matches(w) and other.matches(w) for w in witnesses)


@pytest.mark.parametrize(
    ("address", "kind"),
    [
        ("8.8.8.8", AddressClass.PUBLIC),
        ("172.32.0.1", AddressClass.PUBLIC),
        ("172.31.255.255", AddressClass.PRIVATE),
        ("100.100.100.200", AddressClass.PRIVATE),
        ("127.9.9.9", AddressClass.LOOPBACK),
        ("169.254.169.254", AddressClass.LINK_LOCAL),
        ("168.63.129.16", AddressClass.LINK_LOCAL),
        ("203.0.113.9", AddressClass.DOCUMENTATION),
        ("224.0.0.251", AddressClass.MULTICAST),
        ("0.0.0.0", AddressClass.RESERVED),
        ("192.0.0.192", AddressClass.RESERVED),
        ("255.255.255.255", AddressClass.RESERVED),
    ],
)
def test_only_public_or_listed_addresses_are_reachable(address, kind):
    assert classify_address(IPv4Address(address)) is kind
    assert is_reachable(IPv4Address(address)) == (kind is AddressClass.PUBLIC)
    assert is_reachable(IPv4Address(address), [IPv4Network(address)])
