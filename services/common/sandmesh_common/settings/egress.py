"""Settings of the egress service and the network slots."""

import re
from ipaddress import IPv4Network, ip_address
from pathlib import Path

from pydantic import Field, field_validator

from sandmesh_common.settings.base import StackSettings

# Starts the name of every slot's interface, of any stack; the stack's id and the index follow.
SLOT_INTERFACE_PREFIX = "sm-"
DNS_PORT = 53

_MORE_PORTS = re.compile(r"[0-9]+(-[0-9]+)?($|[\s/])")
_ONLY_METHODS = re.compile(r"(,?(GET|HEAD|POST|PUT|PATCH|DELETE|OPTIONS|TRACE))+", re.IGNORECASE)


def parse_resolver(text: str) -> tuple[str, int]:
    """Reads `192.0.2.1`, `192.0.2.1:5353`, `2001:db8::1` or `[2001:db8::1]:5353`."""
    match = re.fullmatch(r"\[(.+)\](?::([0-9]+))?|([^:]+):([0-9]+)", text)
    host, port = (match[1] or match[3], match[2] or match[4]) if match else (text, None)
    try:
        resolver = str(ip_address(host)), int(port or DNS_PORT)
    except ValueError:
        raise ValueError(f"{text!r} is not an address or address:port") from None
    if not 0 < resolver[1] < 65536:
        raise ValueError(f"the port of {text!r} is not between 1 and 65535")
    return resolver


def split_rules(text: str) -> list[str]:
    """Splits at line ends and commas, but not inside `host:22,25` or `GET,POST host`."""
    rules: list[str] = []
    for line in text.splitlines():
        pieces: list[str] = []
        for piece in filter(None, map(str.strip, line.split(","))):
            if pieces and (_MORE_PORTS.match(piece) or _ONLY_METHODS.fullmatch(pieces[-1])):
                pieces[-1] += "," + piece
            else:
                pieces.append(piece)
        rules += pieces
    return rules


class EgressSettings(StackSettings):
    egress_dns: tuple[str, ...] = Field(
        (),
        description="Upstream resolvers, as comma-separated `address:port`. "
        "By default, those in `/etc/resolv.conf`.",
    )
    egress_extra_ca: Path | None = Field(
        None, description="A PEM file of more roots for verifying upstream servers."
    )
    egress_private_ranges: tuple[IPv4Network, ...] = Field(
        (), description="Comma-separated non-public CIDRs that rules may reach."
    )
    egress_deny: tuple[str, ...] = Field(
        (), description="Comma-separated short rules that are denied to every project."
    )
    egress_dns_rate: int = Field(
        200, ge=1, le=100_000, description="DNS queries a second that one sandbox may send."
    )
    egress_connection_rate: int = Field(
        200, ge=1, le=100_000, description="Connections a second that one sandbox may open."
    )
    egress_max_connections: int = Field(
        1024, ge=1, le=60_000, description="Connections that one sandbox may hold open."
    )
    egress_sysctl_folder: Path = Field(
        Path("/proc/sys/net/ipv4/conf"),
        description="Where interfaces' settings are written. In a container whose `/proc/sys` is "
        "read-only, a mount of the host's folder.",
    )
    slot_range: IPv4Network | None = Field(
        None,
        description="The CIDR from which each VM gets its address on the node. "
        "By default, a private /20 that none of the node's routes covers.",
    )
    slot_spares: int = Field(
        4, ge=0, le=256, description="Network slots that are kept ready for new VMs."
    )

    @field_validator("egress_dns", mode="before")
    @classmethod
    def _split_list(cls, value: object) -> object:
        return value.replace(",", " ").split() if isinstance(value, str) else value

    @field_validator("egress_deny", mode="before")
    @classmethod
    def _split_rules(cls, value: object) -> object:
        return split_rules(value) if isinstance(value, str) else value

    @field_validator("egress_private_ranges", mode="before")
    @classmethod
    def _name_the_bad_range(cls, value: object) -> object:
        ranges = value.replace(",", " ").split() if isinstance(value, str) else value
        if not isinstance(ranges, list | tuple):
            return value
        try:
            return [IPv4Network(str(text).strip()) for text in ranges]
        except ValueError as error:
            raise ValueError(f"expected IPv4 CIDRs such as 10.0.0.0/8: {error}") from None

    @field_validator("egress_dns")
    @classmethod
    def _resolvers_parse(cls, resolvers: tuple[str, ...]) -> tuple[str, ...]:
        for resolver in resolvers:
            parse_resolver(resolver)
        return resolvers

    @field_validator("egress_extra_ca")
    @classmethod
    def _absolute_ca(cls, path: Path | None) -> Path | None:
        return path and path.expanduser().resolve()

    @field_validator("slot_range")
    @classmethod
    def _usable_range(cls, network: IPv4Network | None) -> IPv4Network | None:
        if network is None:
            return None
        if network.prefixlen > 29:
            raise ValueError("the range is too small; give at least a /29")
        special = network.is_loopback or network.is_link_local or network.is_multicast
        if special or network.is_global or network.overlaps(IPv4Network("192.0.0.0/24")):
            raise ValueError("give a private range, such as 10.200.0.0/20")
        return network
