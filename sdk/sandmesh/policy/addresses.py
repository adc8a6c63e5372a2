"""Classifies IPv4 addresses as public, private or otherwise special."""

from collections.abc import Iterable
from enum import StrEnum
from ipaddress import IPv4Address, IPv4Network


class AddressClass(StrEnum):
    """The kind of range that an address is in."""

    PUBLIC = "public"
    PRIVATE = "private"
    LOOPBACK = "loopback"
    LINK_LOCAL = "link_local"
    DOCUMENTATION = "documentation"
    MULTICAST = "multicast"
    RESERVED = "reserved"


# Our own table, because `ipaddress.is_global` differs between Python releases.
_CLASSES = {
    IPv4Network(network): kind
    for kind, networks in {
        AddressClass.PRIVATE: ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16"),
        AddressClass.LOOPBACK: ("127.0.0.0/8",),
        # The second is Azure's host endpoint, which only looks public.
        AddressClass.LINK_LOCAL: ("169.254.0.0/16", "168.63.129.16/32"),
        AddressClass.DOCUMENTATION: ("192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24"),
        AddressClass.MULTICAST: ("224.0.0.0/4",),
        AddressClass.RESERVED: (
            "0.0.0.0/8",
            "192.0.0.0/24",
            "192.88.99.0/24",
            "198.18.0.0/15",
            "240.0.0.0/4",
        ),
    }.items()
    for network in networks
}
NON_PUBLIC_NETWORKS = tuple(sorted(_CLASSES))


def classify_address(address: IPv4Address) -> AddressClass:
    return next((kind for net, kind in _CLASSES.items() if address in net), AddressClass.PUBLIC)


def is_reachable(address: IPv4Address, private_ranges: Iterable[IPv4Network] = ()) -> bool:
    """Whether any rule may reach it: it is public, or the operator listed its range."""
    return classify_address(address) is AddressClass.PUBLIC or any(
        address in network for network in private_ranges
    )
