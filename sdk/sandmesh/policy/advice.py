"""Explains a policy's decisions, and suggests rules that would allow what it denied."""

from collections.abc import Iterable
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv4Network
from urllib.parse import quote, urlsplit

from sandmesh.policy.compiler import compile_policy
from sandmesh.policy.decisions import ALLOW_PUBLIC, CompiledPolicy, Decision, Why
from sandmesh.policy.errors import RuleError
from sandmesh.policy.names import parse_host
from sandmesh.policy.paths import normalize_path
from sandmesh.policy.rules import HTTP_PORT, WEB_PORTS, Mode, Protocol
from sandmesh.policy.short_form import SCHEME_PORTS, canonical_rule
from sandmesh.v1.network_pb2 import EgressLogEntry, NetworkPolicy

_PORTS = SCHEME_PORTS | {"ssh": 22, "postgres": 5432, "postgresql": 5432, "mysql": 3306}
_SENTENCES = {
    Why.ALLOWED_BY_RULE: "the rule '{rule}' allows it",
    Why.ALLOWED_PUBLIC: "the policy allows any public destination that no rule denies",
    Why.NO_RULE: "no rule allows it",
    Why.DENIED_BY_RULE: "the rule '{rule}' denies it",
    Why.DENIED_BY_OPERATOR: "the operator's rule '{rule}' denies it",
    Why.PORT_NOT_ALLOWED: "no rule allows this host on this port",
    Why.METHOD_NOT_ALLOWED: "no rule allows this method here",
    Why.PATH_NOT_ALLOWED: "no rule allows this path on this host",
    Why.AMBIGUOUS_PATH: "servers differ on what this path means, and a rule depends on it",
    Why.NON_PUBLIC_ADDRESS: "a non-public address needs its own rule and the operator's consent",
    Why.INVALID_NAME: "it is not a valid host name",
    Why.HOST_MISMATCH: "the request names another host or port than its connection does",
    Why.NO_SNI: "the TLS connection names no host",
    Why.WRONG_PROTOCOL: "this port does not carry that protocol",
    Why.UNRESOLVED: "the name has no address",
    Why.TOO_MANY_NAMES: "the sandbox has used too many different names",
    Why.RATE_LIMITED: "the sandbox is over a connection or request limit",
    Why.HANDSHAKE_FAILED: "the client gave up its TLS handshake with the proxy",
}
_GUARANTEES = {
    Mode.HTTP: "Every request is checked, and goes to the address that the resolver found.",
    Mode.PASSTHROUGH: "Only the TLS name is checked; the requests inside are not seen.",
    Mode.DIRECT: "Anything on that address and port is reachable.",
}
_NEEDS_A_RULE = {
    Why.HANDSHAKE_FAILED,
    Why.NO_RULE,
    Why.PORT_NOT_ALLOWED,
    Why.METHOD_NOT_ALLOWED,
    Why.PATH_NOT_ALLOWED,
}
_EVERYWHERE = (IPv4Network("0.0.0.0/0"),)


@dataclass(frozen=True, slots=True)
class Explanation:
    """A policy's decision on one URL, with a message for people."""

    allowed: bool
    reason: Why
    rule: str
    mode: Mode | None
    host: str
    port: int
    # For people: the verdict, its cause and the guarantee.
    message: str


def describe(decision: Decision) -> str:
    """Returns a decision's cause, as a clause."""
    if decision.reason is Why.AMBIGUOUS_PATH and decision.rule:
        return f"servers differ on what this path means, and the rule '{decision.rule}' may deny it"
    return _SENTENCES[decision.reason].format(rule=decision.rule)


def explain(policy: NetworkPolicy | CompiledPolicy, url: str, method: str = "GET") -> Explanation:
    """Decides a URL or `host:port`. It looks nothing up and knows no operator's settings."""
    compiled = policy if isinstance(policy, CompiledPolicy) else compile_policy(policy)
    url = url.strip()
    try:
        parts = urlsplit(url if "://" in url else f"//{url}")
        host = parse_host(parts.hostname or "")
        port = _PORTS.get(parts.scheme or "https") if parts.port is None else parts.port
    except ValueError as error:
        raise RuleError(str(error), field="url", rule=url) from None
    if not port:
        raise RuleError("state its port", field="url", rule=url)

    protocol = Protocol.UDP if parts.scheme == "udp" else Protocol.TCP
    tls = parts.scheme in ("https", "wss") if parts.scheme in SCHEME_PORTS else port != HTTP_PORT
    path = quote(parts.path or "/", safe="/%!$&'()*+,;=:@\\", errors="replace")
    if isinstance(host, IPv4Address):
        decision = compiled.decide_address(host, port, protocol, _EVERYWHERE)
        proxied = protocol is Protocol.TCP and port in compiled.proxied_ports
        if decision.reason is Why.NO_RULE and proxied and compiled.opens_public_addresses:
            decision = (
                Decision(False, Why.NO_SNI)
                if tls
                else compiled.decide_request(host, port, method, path, tls=False)
            )
        if decision.allowed and (refusal := compiled.refuse_address(host, port, protocol)):
            decision = refusal
    else:
        decision = compiled.decide_connection(host, port, protocol)
        if decision.mode is Mode.HTTP or (decision.mode is Mode.PASSTHROUGH and not tls):
            decision = compiled.decide_request(host, port, method, path, tls=tls)

    verdict = "allowed" if decision.allowed else "denied"
    message = f"{host}:{port} is {verdict}: {describe(decision)}."
    if decision.mode:
        message += f" {_GUARANTEES[decision.mode]}"
    return Explanation(
        decision.allowed, decision.reason, decision.rule, decision.mode, str(host), port, message
    )


def suggest(entries: Iterable[EgressLogEntry]) -> list[str]:
    """Returns allow rules for the traffic that was denied because no rule allowed it.

    A client that gave up its handshake with the proxy gets a `passthrough` rule. The guest chose
    these names, so a person should read them first.
    """
    rules: dict[str, None] = {}
    for entry in entries:
        if entry.allowed or entry.reason not in _NEEDS_A_RULE:
            continue
        try:
            rules[canonical_rule(_rule_for(entry))] = None
        except ValueError:
            continue
    return list(rules)


def explain_denial(entry: EgressLogEntry) -> None:
    """Fills in a denial's `explanation` and `suggested_rule`. An allowed entry is left alone."""
    if entry.allowed:
        return
    entry.suggested_rule = "".join(suggest([entry]))
    destination = f"{entry.host}:{entry.port}" if entry.port else entry.host
    # A newer egress service may have reasons that this release has not heard of.
    known = entry.reason in _SENTENCES
    cause = describe(Decision(False, Why(entry.reason), entry.rule)) if known else entry.reason
    entry.explanation = (
        handshake_hint([entry]) or f"the network policy denied {destination}: {cause}"
    )


def handshake_hint(entries: Iterable[EgressLogEntry]) -> str:
    """Says what to do about the latest failed handshake with the proxy. Empty if there is none."""
    failed = [entry for entry in entries if entry.reason == Why.HANDSHAKE_FAILED]
    if not (rules := suggest(failed[-1:])):
        return ""
    last = failed[-1]
    # One name and port cannot have two modes, but a name's own rule wins over a wider one.
    is_wider = "*" in last.rule or last.rule == ALLOW_PUBLIC
    instead = "" if is_wider else f" in place of '{last.rule}'"
    return (
        f"a client of {last.host} gave up its TLS handshake with the proxy; if it cannot be made "
        f"to trust the proxy's certificate, allow '{rules[0]}'{instead}"
    )


def _rule_for(entry: EgressLogEntry) -> str:
    host = parse_host(entry.host)
    if entry.reason == Why.HANDSHAKE_FAILED:
        return f"{host}:{entry.port} passthrough"
    if entry.kind == EgressLogEntry.KIND_DNS:
        return str(host)
    if entry.kind == EgressLogEntry.KIND_UDP:
        return f"{host}:{entry.port} udp"
    if isinstance(host, IPv4Address):
        return f"{host}:{entry.port}"
    if entry.reason in (Why.METHOD_NOT_ALLOWED, Why.PATH_NOT_ALLOWED):
        if entry.method == "CONNECT":
            raise RuleError("no rule allows CONNECT")
        return f"{entry.method} https://{host}:{entry.port}{normalize_path(entry.path)}"
    if entry.port in WEB_PORTS and entry.reason == Why.NO_RULE:
        return host
    proxied = entry.kind in (EgressLogEntry.KIND_HTTP, EgressLogEntry.KIND_TLS)
    return f"{host}:{entry.port}" + (" http" if proxied else "")
