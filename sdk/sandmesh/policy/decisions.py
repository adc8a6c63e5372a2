"""Decides whether a policy allows a lookup, a TLS name, a request or an address."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import StrEnum
from ipaddress import IPv4Address, IPv4Network

from sandmesh.policy.addresses import is_reachable
from sandmesh.policy.names import NamePattern
from sandmesh.policy.paths import RequestPath
from sandmesh.policy.rules import HTTP_PORT, HTTPS_PORT, WEB_PORTS, Mode, Protocol, Rule
from sandmesh.v1.network_pb2 import NetworkRule

ALLOW_PUBLIC = "allow_public"


class Why(StrEnum):
    """The reason for a decision, as in `EgressLogEntry.reason`. Values are public and permanent."""

    ALLOWED_BY_RULE = "allowed_by_rule"
    ALLOWED_PUBLIC = "allowed_public"
    NO_RULE = "no_rule"
    DENIED_BY_RULE = "denied_by_rule"
    DENIED_BY_OPERATOR = "denied_by_operator"
    PORT_NOT_ALLOWED = "port_not_allowed"
    METHOD_NOT_ALLOWED = "method_not_allowed"
    PATH_NOT_ALLOWED = "path_not_allowed"
    AMBIGUOUS_PATH = "ambiguous_path"
    NON_PUBLIC_ADDRESS = "non_public_address"
    INVALID_NAME = "invalid_name"
    HOST_MISMATCH = "host_mismatch"
    NO_SNI = "no_sni"
    WRONG_PROTOCOL = "wrong_protocol"
    UNRESOLVED = "unresolved"
    TOO_MANY_NAMES = "too_many_names"
    RATE_LIMITED = "rate_limited"
    HANDSHAKE_FAILED = "handshake_failed"


@dataclass(frozen=True, slots=True)
class Decision:
    """Whether a policy allows something, why, and how the traffic is then carried."""

    allowed: bool
    reason: Why
    # The deciding rule's short form, `allow_public`, or empty.
    rule: str = ""
    # How allowed traffic is carried.
    mode: Mode | None = None
    # Allowed only by a wildcard or by `allow_public`, so the guest could make up such names.
    wildcard: bool = False
    # When a rule judged a request's path: the path that the upstream must be sent.
    path: str | None = None


_NO_RULE = Decision(False, Why.NO_RULE)


def _decision_of(rule: Rule) -> Decision:
    if rule.deny:
        reason = Why.DENIED_BY_OPERATOR if rule.from_operator else Why.DENIED_BY_RULE
        return Decision(False, reason, rule.text)
    wildcard = rule.pattern is not None and rule.pattern.wildcard
    return Decision(True, Why.ALLOWED_BY_RULE, rule.text, rule.mode, wildcard)


def _allowed_as_public(mode: Mode | None) -> Decision:
    return Decision(True, Why.ALLOWED_PUBLIC, ALLOW_PUBLIC, mode, wildcard=True)


class CompiledPolicy:
    """A validated policy, indexed for decisions. `compile_policy` makes one.

    Every `name` that it takes has been through `parse_name`.
    """

    def __init__(self, rules: Iterable[Rule] = (), *, allow_public: bool = False) -> None:
        self.rules = tuple(dict.fromkeys(rules))
        self.allow_public = allow_public
        self.network_allows = tuple(r for r in self.rules if r.network and not r.deny)
        self.network_denies = tuple(r for r in self.rules if r.network and r.deny)
        self._by_pattern: dict[NamePattern, list[Rule]] = defaultdict(list)
        for rule in self.rules:
            if rule.pattern:
                self._by_pattern[rule.pattern].append(rule)
        # TCP ports whose connections go to the proxy, unless one of `network_allows` has them.
        self.proxied_ports = WEB_PORTS.union(
            *(
                rule.ports
                for rule in self.rules
                if rule.mode in (Mode.HTTP, Mode.PASSTHROUGH)
                or (allow_public and rule.reads_requests)
            )
        )
        # Whether public addresses are open without a lookup, on all but `proxied_ports` and
        # UDP 80 and 443. With a name to deny, they open one lookup at a time instead.
        self.opens_public_addresses = allow_public and not any(
            rule.deny and rule.pattern for rule in self.rules
        )

    def effective_rules(self) -> list[NetworkRule]:
        """Returns the tenant's rules in full form, without the operator's."""
        return [rule.to_message() for rule in self.rules if not rule.from_operator]

    def rules_for(self, name: str) -> tuple[list[Rule], list[Rule]]:
        """Returns the allows and the denies that match a name, the most specific first."""
        found = list(self._by_pattern.get(NamePattern(name), ()))
        while name := name.partition(".")[2]:
            found += self._by_pattern.get(NamePattern(name, wildcard=True), ())
        return [r for r in found if not r.deny], [r for r in found if r.deny]

    def decide_lookup(self, name: str) -> Decision:
        """Decides a DNS lookup, which is allowed if some connection to the name could be."""
        allows, denies = self.rules_for(name)
        denies = [rule for rule in denies if not rule.reads_requests]
        for rule in denies:
            if not rule.ports and not rule.protocol:
                return _decision_of(rule)
        denied = _DeniedPorts(denies)
        for rule in allows:
            if denied.remaining_ports(rule):
                return _decision_of(rule)
        if self.allow_public:
            return _allowed_as_public(None)
        return _decision_of(denies[0]) if allows and denies else _NO_RULE

    def decide_connection(
        self, name: str, port: int, protocol: Protocol = Protocol.TCP
    ) -> Decision:
        """Decides whether a name is reachable on a port, and in which mode."""
        allows, denies = self.rules_for(name)
        if rule := _first_covering((r for r in denies if not r.reads_requests), port, protocol):
            return _decision_of(rule)
        if rule := _first_covering(allows, port, protocol):
            return _decision_of(rule)
        if self.allow_public and protocol is Protocol.TCP and port in self.proxied_ports:
            return _allowed_as_public(Mode.HTTP)
        if self.allow_public and port not in WEB_PORTS and not denies:
            return _allowed_as_public(Mode.DIRECT)
        return Decision(False, Why.PORT_NOT_ALLOWED) if allows or self.allow_public else _NO_RULE

    def decide_tls(self, name: str, port: int) -> Decision:
        """Decides a ClientHello at the proxy. `mode` says whether to terminate TLS or relay it."""
        decision = self.decide_connection(name, port)
        if decision.allowed and (port == HTTP_PORT or decision.mode is Mode.DIRECT):
            return Decision(False, Why.WRONG_PROTOCOL, decision.rule)
        return decision

    def decide_request(
        self, host: str | IPv4Address, port: int, method: str, path: str, *, tls: bool
    ) -> Decision:
        """Decides a request at the proxy. `path` is as the guest sent it, without the query."""
        method = method.upper()
        if method == "CONNECT":
            return Decision(False, Why.METHOD_NOT_ALLOWED)
        if port == (HTTP_PORT if tls else HTTPS_PORT):
            return Decision(False, Why.WRONG_PROTOCOL)
        if isinstance(host, IPv4Address):
            return _allowed_as_public(Mode.HTTP) if self.opens_public_addresses else _NO_RULE
        connection = self.decide_connection(host, port)
        if not connection.allowed:
            return connection
        if connection.mode is not Mode.HTTP:
            return Decision(False, Why.WRONG_PROTOCOL, connection.rule)

        allows, denies = self.rules_for(host)
        allows = [rule for rule in allows if rule.covers(port) and rule.mode is Mode.HTTP]
        denies = [rule for rule in denies if rule.covers(port)]
        requested = RequestPath(path)
        decision = self._judge_request(allows, denies, method, requested)
        if any(rule.path_prefix for rule in allows + denies):
            return replace(decision, path=requested.normalized)
        return decision

    def _judge_request(
        self, allows: list[Rule], denies: list[Rule], method: str, path: RequestPath
    ) -> Decision:
        for rule in denies:
            if _has_method(rule, method) and path.possibly_under(rule.path_segments):
                if rule.path_prefix and path.is_ambiguous:
                    return Decision(False, Why.AMBIGUOUS_PATH, rule.text)
                return _decision_of(rule)
        on_path = [rule for rule in allows if path.surely_under(rule.path_prefix)]
        for rule in on_path:
            if _has_method(rule, method):
                return _decision_of(rule)
        if self.allow_public:
            return _allowed_as_public(Mode.HTTP)
        if on_path:
            return Decision(False, Why.METHOD_NOT_ALLOWED)
        return Decision(False, Why.AMBIGUOUS_PATH if path.is_ambiguous else Why.PATH_NOT_ALLOWED)

    def decide_address(
        self,
        address: IPv4Address,
        port: int,
        protocol: Protocol = Protocol.TCP,
        private_ranges: Iterable[IPv4Network] = (),
    ) -> Decision:
        """Decides packets sent straight to an address that no lookup has pinned."""
        if refusal := self.refuse_address(address, port, protocol, private_ranges):
            return refusal
        if rule := _first_covering(_containing(self.network_allows, address), port, protocol):
            return _decision_of(rule)
        closed = self.proxied_ports if protocol is Protocol.TCP else WEB_PORTS
        if self.opens_public_addresses and port not in closed and is_reachable(address):
            return _allowed_as_public(Mode.DIRECT)
        return _NO_RULE

    def refuse_address(
        self,
        address: IPv4Address,
        port: int,
        protocol: Protocol = Protocol.TCP,
        private_ranges: Iterable[IPv4Network] = (),
    ) -> Decision | None:
        """Returns a denial if this address is closed even to an allowed name, or else `None`."""
        if rule := _first_covering(_containing(self.network_denies, address), port, protocol):
            return _decision_of(rule)
        if not is_reachable(address, private_ranges):
            return Decision(False, Why.NON_PUBLIC_ADDRESS)
        return None

    def direct_ports(
        self, name: str, address: IPv4Address | None = None
    ) -> frozenset[tuple[Protocol, int]]:
        """Returns the ports that a lookup of this name opens directly. Never port 80 or 443.

        With `address`, it leaves out those that are denied on that address.
        """
        allows, denies = self.rules_for(name)
        allows = [rule for rule in allows if rule.mode is Mode.DIRECT]
        if allows and address:
            denies += _containing(self.network_denies, address)
        denied = _DeniedPorts(denies)
        return frozenset(
            (rule.protocol or Protocol.TCP, port)
            for rule in allows
            for port in denied.remaining_ports(rule)
        )

    def opens_every_port(self, name: str) -> bool:
        """Whether a lookup also opens its public addresses as `opens_public_addresses` would."""
        return self.allow_public and not self.rules_for(name)[1]


class _DeniedPorts:
    """The ports of some denies, merged so that each allowed port is checked only once.

    A policy may allow thousands of ports, too many to try against each deny.
    """

    def __init__(self, denies: Iterable[Rule]) -> None:
        self._fully_denied: set[Protocol] = set()
        self._ports: dict[Protocol, set[int]] = defaultdict(set)
        for rule in denies:
            for protocol in (rule.protocol,) if rule.protocol else Protocol:
                self._ports[protocol] |= rule.ports
                if not rule.ports:
                    self._fully_denied.add(protocol)

    def remaining_ports(self, allow: Rule) -> frozenset[int]:
        protocol = allow.protocol or Protocol.TCP
        return (
            frozenset() if protocol in self._fully_denied else allow.ports - self._ports[protocol]
        )


def _first_covering(rules: Iterable[Rule], port: int, protocol: Protocol) -> Rule | None:
    return next((rule for rule in rules if rule.covers(port, protocol)), None)


def _containing(rules: Iterable[Rule], address: IPv4Address) -> Iterable[Rule]:
    return (rule for rule in rules if rule.network and address in rule.network)


def _has_method(rule: Rule, method: str) -> bool:
    return not rule.methods or method in rule.methods
