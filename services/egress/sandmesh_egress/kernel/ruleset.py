"""The nftables rules, as text. Only numbers, addresses and our own names ever enter it.

Two tables. In the `netdev` one, each enforced slot has an ingress chain, which checks the source
ahead of connection tracking. The `ip` one has fixed chains, and sets keyed by the slot's address.

A slot sends its frames to a MAC address that no interface has, and it takes both tables to accept
one: the ingress chain makes it a multicast frame, which the node would still discard, and `decide`
makes it the node's own. So a slot is closed if someone removes either table.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from ipaddress import IPv4Address, IPv4Network
from typing import NamedTuple

from sandmesh_common.settings.egress import DNS_PORT, SLOT_INTERFACE_PREFIX, EgressSettings
from sandmesh_egress import limits


class Transport(IntEnum):
    """An IP protocol number."""

    TCP = 6
    UDP = 17


class Verdict(StrEnum):
    """What the firewall did with a packet that it logs."""

    ALLOWED = "allowed"
    REFUSED = "refused"
    RATE_LIMITED = "rate_limited"
    TOO_MANY_CONNECTIONS = "too_many_connections"


class Endpoint(NamedTuple):
    """An address, a protocol and a port."""

    address: IPv4Address
    transport: Transport
    port: int


@dataclass(frozen=True)
class Link:
    """A slot, as the node sees it. A new slot of the same name has another `interface_index`."""

    index: int
    interface: str
    interface_index: int
    address: IPv4Address
    node_address: IPv4Address


@dataclass(frozen=True)
class RangeRule:
    """Passes packets straight through, or keeps later rules from doing so."""

    passes: bool
    networks: tuple[IPv4Network, ...]
    # None for both.
    transport: Transport | None = None
    # Empty for all.
    ports: frozenset[int] = frozenset()
    # Matches only the addresses in `Grants.hosts`.
    only_hosts: bool = False

    def matches(self, endpoint: Endpoint, hosts: frozenset[IPv4Address]) -> bool:
        return (
            (not self.only_hosts or endpoint.address in hosts)
            and self.transport in (None, endpoint.transport)
            and (not self.ports or endpoint.port in self.ports)
            and any(endpoint.address in network for network in self.networks)
        )


@dataclass(frozen=True)
class Grants:
    """All that one slot may reach, besides the resolver."""

    # The proxy's listener for each TCP port that leads to it.
    proxied: dict[int, int] = field(default_factory=dict)
    pinned: frozenset[Endpoint] = frozenset()
    # Pinned on every port that `ranges` leave to them.
    hosts: frozenset[IPv4Address] = frozenset()
    # The first that matches decides.
    ranges: tuple[RangeRule, ...] = ()

    @property
    def has_direct(self) -> bool:
        return bool(self.pinned or self.ranges)

    def passes(self, endpoint: Endpoint) -> bool:
        """Whether the kernel lets a new flow go straight to `endpoint`."""
        deciding = (rule.passes for rule in self.ranges if rule.matches(endpoint, self.hosts))
        return endpoint in self.pinned or next(deciding, False)


@dataclass(frozen=True)
class Listeners:
    """Where the firewall sends redirected traffic and logged packets."""

    # On loopback, so that no other host can reach the resolver or the proxy.
    address: str
    dns_udp_port: int
    dns_tcp_port: int
    log_group: int
    proxy_uid: int


def table_name(settings: EgressSettings) -> str:
    return f"sandmesh_{settings.stack_id}"


def packet_mark(settings: EgressSettings) -> int:
    """Marks the packets that this service forges. Its low half is clear for Kubernetes' marks."""
    return (int(settings.stack_id, 16) | 1 << 16) & 0x7FFF0000


def _listed(values: Iterable[object]) -> str:
    return "{ " + ", ".join(map(str, values)) + " }"


def _rate(per_second: int) -> str:
    return f"{per_second}/second burst {per_second * limits.BURST_SECONDS} packets"


def remove_tables(table: str) -> list[str]:
    # Added first, since deleting an absent table would fail the transaction.
    return [
        f"{verb} table {family} {table}"
        for family in ("netdev", "ip")
        for verb in ("add", "delete")
    ]


def tables(settings: EgressSettings, listeners: Listeners) -> list[str]:
    """The statements that create both tables, with their fixed chains and empty sets."""
    table = table_name(settings)
    ours = f'"{SLOT_INTERFACE_PREFIX}{settings.stack_id}*"'
    any_slot = f'"{SLOT_INTERFACE_PREFIX}*"'
    meter = "type ipv4_addr; size 65535; flags dynamic"
    private = settings.egress_private_ranges
    unlisted = f"ip daddr != {_listed(private)}" if private else ""

    def log(verdict: Verdict) -> str:
        meter = "allowed_logged" if verdict is Verdict.ALLOWED else "refused_logged"
        return (
            f"update @{meter} {{ ip saddr limit rate {_rate(limits.PACKET_LOG_RATE)} }} "
            f'log prefix "{verdict}" group {listeners.log_group}'
        )

    return [
        f"add table netdev {table}",
        f"""table ip {table} {{
  set proxied {{ type ipv4_addr . inet_service; }}
  map listeners {{ type ipv4_addr . inet_service : inet_service; }}
  set pinned {{ type ipv4_addr . ipv4_addr . inet_proto . inet_service; }}
  set hosts {{ type ipv4_addr . ipv4_addr; }}
  map ranges {{ type ipv4_addr : verdict; }}
  set opened {{ type ifname; }}
  set queries {{ {meter}; timeout 10s; }}
  set openings {{ {meter}; timeout 10s; }}
  set connections {{ {meter}; }}
  set allowed_logged {{ {meter}; timeout 10s; }}
  set refused_logged {{ {meter}; timeout 10s; }}

  chain refuse {{
    meta l4proto tcp reject with tcp reset
    reject
  }}
  chain too_many_queries {{
    {log(Verdict.RATE_LIMITED)}
    drop
  }}
  chain too_many_openings {{
    {log(Verdict.RATE_LIMITED)}
    drop
  }}
  chain too_many_connections {{
    {log(Verdict.TOO_MANY_CONNECTIONS)}
    goto refuse
  }}
  chain direct {{
    fib daddr type {{ broadcast, multicast }} return
    fib daddr type local {unlisted} return
    fib daddr . iif type local return
    fib daddr oifname {any_slot} return
    ip daddr 127.0.0.0/8 return
    ip saddr . ip daddr . meta l4proto . th dport @pinned accept
    ip saddr vmap @ranges
  }}
  chain decide {{
    type filter hook prerouting priority mangle;
    iifname != {ours} accept
    meta pkttype set host
    udp dport {DNS_PORT} update @queries \
{{ ip saddr limit rate over {_rate(settings.egress_dns_rate)} }} goto too_many_queries
    ct state established accept
    ct state != new drop
    tcp flags & (syn | ack) != syn reject with tcp reset comment "the rest of a flow that was cut"
    udp dport {DNS_PORT} accept
    update @openings \
{{ ip saddr limit rate over {_rate(settings.egress_connection_rate)} }} goto too_many_openings
    add @connections \
{{ ip saddr ct count over {settings.egress_max_connections} }} goto too_many_connections
    tcp dport {DNS_PORT} accept
    meta l4proto {{ tcp, udp }} jump direct
    ip saddr . tcp dport @proxied accept
    {log(Verdict.REFUSED)}
    goto refuse
  }}
  chain to_listeners {{
    type nat hook prerouting priority dstnat - 10;
    iifname != {ours} accept
    udp dport {DNS_PORT} dnat to {listeners.address}:{listeners.dns_udp_port}
    tcp dport {DNS_PORT} dnat to {listeners.address}:{listeners.dns_tcp_port}
    jump direct
    meta l4proto tcp dnat to {listeners.address} : ip saddr . tcp dport map @listeners
    drop
  }}
  chain log_direct {{
    type filter hook prerouting priority dstnat + 10;
    iifname {ours} ct state new ip daddr != {listeners.address} {log(Verdict.ALLOWED)}
  }}
  chain input {{
    type filter hook input priority filter;
    iifname != {ours} accept
    ip daddr != {listeners.address} accept
    meta l4proto tcp ct state established accept
    socket wildcard 0 accept comment "ours, and not whatever took its port while it was down"
    socket wildcard 1 goto refuse
    tcp dport != {listeners.dns_tcp_port} accept comment "TIME_WAIT hides it; see check_replies"
    goto refuse
  }}
  chain check_replies {{
    type filter hook output priority filter;
    ip saddr {listeners.address} oifname {ours} tcp sport != {listeners.dns_tcp_port} \
tcp flags & syn == syn meta skuid != {listeners.proxy_uid} reject with tcp reset
  }}
  chain forward {{
    type filter hook forward priority filter;
    iifname {ours} oifname {any_slot} drop
    oifname {ours} ct state != {{ established, related }} drop
    iifname {ours} tcp flags syn tcp option maxseg size set rt mtu
    iifname @opened oifname != {any_slot} drop
  }}
  chain forged {{
    type filter hook output priority raw;
    oifname {ours} meta mark {packet_mark(settings)} notrack
  }}
  chain source_nat {{
    type nat hook postrouting priority srcnat;
    iifname {ours} masquerade
  }}
}}""",
    ]


def add_ingress_chain(table: str, link: Link) -> list[str]:
    chain = f"netdev {table} slot_{link.index}"
    return [
        f'add chain {chain} {{ type filter hook ingress device "{link.interface}" priority 0; '
        "policy drop; }",
        # By number too: newer kernels attach the chain to any later interface of the same name.
        f"add rule {chain} meta iif {link.interface_index} ip saddr {link.address} "
        "meta pkttype set multicast accept",
    ]


def delete_ingress_chain(table: str, link: Link) -> list[str]:
    chain = f"netdev {table} slot_{link.index}"
    return [f"flush chain {chain}", f"delete chain {chain}"]


def _elements(verb: str, table: str, name: str, elements: list[str]) -> list[str]:
    return [f"{verb} element ip {table} {name} {_listed(elements)}"] if elements else []


def opened(verb: str, table: str, interfaces: Iterable[str]) -> list[str]:
    """The statements that add or delete interfaces on which we turned forwarding on."""
    return _elements(verb, table, "opened", [f'"{name}"' for name in interfaces])


def _range_rule(rule: RangeRule) -> str:
    def any_of(values: Sequence[object]) -> str:
        # Each pair of braces is a set of its own in the kernel.
        return str(values[0]) if len(values) == 1 else _listed(values)

    words = [f"ip daddr {any_of(rule.networks)}"]
    if rule.transport:
        words.append(f"meta l4proto {int(rule.transport)}")
    if rule.ports:
        words.append(f"th dport {any_of(sorted(rule.ports))}")
    if rule.only_hosts:
        words.append("ip saddr . ip daddr @hosts")
    return " ".join([*words, "accept" if rule.passes else "return"])


def change(table: str, link: Link, old: Grants, new: Grants) -> list[str]:
    """The statements that turn one slot's grants from `old` into `new`."""
    source = link.address
    statements = []
    for verb, these, those in (("delete", old, new), ("add", new, old)):
        proxied = these.proxied.items() - those.proxied.items()
        keys = [f"{source} . {port}" for port, _ in proxied]
        mapped = [f"{source} . {port} : {listener}" for port, listener in proxied]
        pinned = [
            f"{source} . {address} . {int(transport)} . {port}"
            for address, transport, port in these.pinned - those.pinned
        ]
        statements += _elements(verb, table, "proxied", keys)
        statements += _elements(verb, table, "listeners", mapped if verb == "add" else keys)
        statements += _elements(verb, table, "pinned", pinned)
        hosts = [f"{source} . {address}" for address in these.hosts - those.hosts]
        statements += _elements(verb, table, "hosts", hosts)
    if old.ranges == new.ranges:
        return statements
    name = f"ranges_{link.index}"
    chain = f"ip {table} {name}"
    statements.append(f"{'flush' if old.ranges else 'add'} chain {chain}")
    statements += [f"add rule {chain} {_range_rule(rule)}" for rule in new.ranges]
    if not old.ranges:
        statements += _elements("add", table, "ranges", [f"{source} : jump {name}"])
    if not new.ranges:
        statements += _elements("delete", table, "ranges", [str(source)])
        statements.append(f"delete chain {chain}")
    return statements
