"""The parsed form of a network rule, with its validation and defaults."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from ipaddress import IPv4Network
from itertools import groupby

from sandmesh.policy.errors import RuleError, quote
from sandmesh.policy.limits import MAX_METHODS_PER_RULE, MAX_PORTS_PER_RULE
from sandmesh.policy.names import MAX_PORT, InvalidNameError, NamePattern
from sandmesh.policy.paths import lenient_segments, parse_path_prefix
from sandmesh.v1.network_pb2 import Guarantee, NetworkRule

HTTP_PORT = 80
HTTPS_PORT = 443
WEB_PORTS = frozenset({HTTP_PORT, HTTPS_PORT})

# The registered methods and a few in wide use. Were any word a method, a deny of
# `ALL example.com` or `HTTPS example.com` would be accepted and deny nothing.
HTTP_METHODS = frozenset(
    """
    ACL BASELINE-CONTROL BIND CHECKIN CHECKOUT CONNECT COPY DELETE GET HEAD LABEL LINK LIST LOCK
    MERGE MKACTIVITY MKCALENDAR MKCOL MKREDIRECTREF MKWORKSPACE MOVE NOTIFY OPTIONS ORDERPATCH PATCH
    POST PROPFIND PROPPATCH PURGE PUT QUERY REBIND REPORT SEARCH SOURCE SUBSCRIBE TRACE UNBIND
    UNCHECKOUT UNLINK UNLOCK UNSUBSCRIBE UPDATE UPDATEREDIRECTREF VERSION-CONTROL
    """.split()  # noqa: SIM905
)
_LOOKS_NUMERIC = re.compile(r"[0-9.]+(/.*)?")


class Mode(StrEnum):
    """How traffic is carried: inspected by the proxy, relayed by its TLS name, or direct."""

    HTTP = "http"
    PASSTHROUGH = "passthrough"
    DIRECT = "direct"


class Protocol(StrEnum):
    """The transport protocol that a rule covers."""

    TCP = "tcp"
    UDP = "udp"


_WIRE_MODES = {
    None: NetworkRule.MODE_UNSPECIFIED,
    Mode.HTTP: NetworkRule.MODE_HTTP,
    Mode.PASSTHROUGH: NetworkRule.MODE_PASSTHROUGH,
    Mode.DIRECT: NetworkRule.MODE_DIRECT,
}
_WIRE_PROTOCOLS = {
    None: NetworkRule.PROTOCOL_UNSPECIFIED,
    Protocol.TCP: NetworkRule.PROTOCOL_TCP,
    Protocol.UDP: NetworkRule.PROTOCOL_UDP,
}
_GUARANTEES = {
    Mode.HTTP: Guarantee.GUARANTEE_EVERY_REQUEST,
    Mode.PASSTHROUGH: Guarantee.GUARANTEE_TLS_NAME,
    Mode.DIRECT: Guarantee.GUARANTEE_ADDRESS_AND_PORT,
}


@dataclass(frozen=True)
class Rule:
    """One parsed allow or deny rule.

    No ports or no protocol means all of them. Only a deny has no protocol, and only a deny or a
    rule with `every_port` has no ports. A deny has no mode.
    """

    deny: bool
    destination: NamePattern | IPv4Network
    ports: frozenset[int] = frozenset()
    methods: frozenset[str] = frozenset()
    path_prefix: str = ""
    mode: Mode | None = None
    protocol: Protocol | None = None
    every_port: bool = False
    # Where it was written, such as `allow[2]`.
    position: str = field(default="", compare=False)
    from_operator: bool = False

    @property
    def pattern(self) -> NamePattern | None:
        return self.destination if isinstance(self.destination, NamePattern) else None

    @property
    def network(self) -> IPv4Network | None:
        return self.destination if isinstance(self.destination, IPv4Network) else None

    @property
    def reads_requests(self) -> bool:
        """Whether it depends on a request's method or path, which only the proxy can see."""
        return bool(self.methods or self.path_prefix)

    @cached_property
    def path_segments(self) -> tuple[str, ...]:
        return lenient_segments(self.path_prefix) or ()

    def covers(self, port: int, protocol: Protocol = Protocol.TCP) -> bool:
        """Whether it applies to this port and protocol."""
        return (not self.ports or port in self.ports) and self.protocol in (None, protocol)

    @cached_property
    def text(self) -> str:
        """The short form, which parses back to this rule."""
        target = str(self.destination)
        if self.network and self.network.prefixlen == 32:
            target = str(self.network.network_address)
        if self.ports and (self.deny or self.network or self.ports != WEB_PORTS):
            target += ":" + _format_ports(self.ports)
        target += ":*" * self.every_port
        # After a port, these two would read as the protocol.
        hides_protocol = self.path_prefix.lower() in ("/tcp", "/udp")
        target += self.path_prefix + ("/" if hides_protocol else "")
        words = [",".join(sorted(self.methods)), target]
        if self.mode is Mode.PASSTHROUGH or (
            self.mode is Mode.HTTP and not self.reads_requests and not self.ports <= WEB_PORTS
        ):
            words.append(self.mode)
        if self.protocol is Protocol.UDP or (self.deny and self.protocol):
            words.append(self.protocol)
        return " ".join(word for word in words if word)

    def to_message(self) -> NetworkRule:
        carried = self.mode or (Mode.DIRECT if self.network else Mode.HTTP)
        message = NetworkRule(
            action=NetworkRule.ACTION_DENY if self.deny else NetworkRule.ACTION_ALLOW,
            ports=sorted(self.ports),
            every_port=self.every_port,
            methods=sorted(self.methods),
            path_prefix=self.path_prefix,
            mode=_WIRE_MODES[self.mode],
            protocol=_WIRE_PROTOCOLS[self.protocol],
            guarantee=_GUARANTEES[carried],
            text=self.text,
        )
        setattr(message, "cidr" if self.network else "host", str(self.destination))
        return message


def _format_ports(ports: frozenset[int]) -> str:
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(ports)), lambda pair: pair[1] - pair[0]):
        run = [str(port) for _, port in pairs]
        parts += run if len(run) < 3 else [f"{run[0]}-{run[-1]}"]
    return ",".join(parts)


def parse_destination(text: str) -> NamePattern | IPv4Network:
    if _LOOKS_NUMERIC.fullmatch(text):
        return parse_network(text)
    try:
        return NamePattern.parse(text)
    except InvalidNameError as error:
        raise RuleError(str(error)) from None


def parse_network(text: str) -> IPv4Network:
    if ":" in text:
        raise RuleError("a range is IPv4, without ports; no IPv6 leaves a sandbox")
    try:
        network = IPv4Network(text, strict=False)
    except ValueError:
        raise RuleError("it is not an address like 203.0.113.7 or 203.0.113.0/24") from None
    if str(network.network_address) != text.partition("/")[0]:
        raise RuleError(f"it is an address inside a range; write {network}, or the address alone")
    return network


def parse_methods(methods: Iterable[str]) -> frozenset[str]:
    words = [method.strip() for method in methods]
    if len(words) > MAX_METHODS_PER_RULE:
        raise RuleError(f"a rule has at most {MAX_METHODS_PER_RULE} methods")
    for word in words:
        if not word.isascii() or word.upper() not in HTTP_METHODS:
            raise RuleError(
                f"{quote(word)} is not an HTTP method; to cover every method, name none"
            )
    return frozenset(word.upper() for word in words)


def from_message(message: NetworkRule) -> tuple[Rule, ...]:
    """Parses and validates a rule in full form. It may become two; see `complete`."""
    modes = {number: mode for mode, number in _WIRE_MODES.items()}
    protocols = {number: protocol for protocol, number in _WIRE_PROTOCOLS.items()}
    if (
        message.action not in NetworkRule.Action.values()
        or message.mode not in modes
        or message.protocol not in protocols
    ):
        raise RuleError("its action, mode or protocol is unknown")
    if message.cidr:
        destination: NamePattern | IPv4Network = parse_network(message.cidr.strip())
    elif any(character in message.host for character in ":/"):
        raise RuleError("host is only a name; ports, path_prefix and cidr are fields of their own")
    elif message.host:
        destination = parse_destination(message.host.strip())
    else:
        raise RuleError("a rule needs a host or a cidr")
    return complete(
        Rule(
            deny=message.action == NetworkRule.ACTION_DENY,
            destination=destination,
            ports=frozenset(message.ports),
            every_port=message.every_port,
            methods=parse_methods(message.methods),
            path_prefix=parse_path_prefix(message.path_prefix.strip()),
            mode=modes[message.mode],
            protocol=protocols[message.protocol],
        )
    )


def complete(rule: Rule) -> tuple[Rule, ...]:
    """Checks a rule and fills in its defaults. Web ports and other ports make a rule each."""
    if len(rule.ports) > MAX_PORTS_PER_RULE:
        raise RuleError(f"a rule has at most {MAX_PORTS_PER_RULE} ports")
    for port in rule.ports:
        if not 0 < port <= MAX_PORT:
            raise RuleError(f"{port} is not a port from 1 to {MAX_PORT}")
    if rule.every_port and (rule.deny or rule.ports or not rule.network):
        raise RuleError("* for every port stands alone, and only allows an address or a range")
    proxied = rule.reads_requests or rule.mode in (Mode.HTTP, Mode.PASSTHROUGH)
    if proxied and rule.network:
        raise RuleError("methods, paths and the http and passthrough modes need a name")
    if proxied and rule.protocol is Protocol.UDP:
        raise RuleError("methods, paths and the http and passthrough modes need TCP")
    if rule.reads_requests and rule.mode not in (None, Mode.HTTP):
        raise RuleError(f"methods and paths cannot be seen in {rule.mode} mode")
    if rule.deny:
        if rule.mode:
            raise RuleError("a deny has no mode: it holds in all of them")
        return (rule,)
    return _complete_allow(replace(rule, protocol=rule.protocol or Protocol.TCP))


def _complete_allow(rule: Rule) -> tuple[Rule, ...]:
    if rule.network or rule.mode is Mode.DIRECT or rule.protocol is Protocol.UDP:
        if not rule.ports and not rule.every_port:
            raise RuleError(f"state the ports to allow, as in {rule.destination}:22")
        if rule.pattern and rule.ports & WEB_PORTS:
            raise RuleError(
                "a name never opens port 80 or 443 directly, since other sites may share its"
                " address; use the http or passthrough mode, over TCP"
            )
        return (replace(rule, mode=Mode.DIRECT),)
    if rule.mode is Mode.PASSTHROUGH:
        if HTTP_PORT in rule.ports:
            raise RuleError("passthrough is for TLS, and port 80 carries plain HTTP")
        return (replace(rule, ports=rule.ports or frozenset({HTTPS_PORT})),)
    ports = rule.ports or WEB_PORTS
    if rule.mode or rule.reads_requests:
        return (replace(rule, ports=ports, mode=Mode.HTTP),)
    parts = ((ports & WEB_PORTS, Mode.HTTP), (ports - WEB_PORTS, Mode.DIRECT))
    return tuple(replace(rule, ports=part, mode=mode) for part, mode in parts if part)
