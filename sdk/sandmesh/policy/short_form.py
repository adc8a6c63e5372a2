"""Parses one-line rules: `[METHODS] [scheme://]destination[:ports][/path] [mode] [protocol]`."""

import re
from dataclasses import replace

from sandmesh.policy.errors import RuleError, quote
from sandmesh.policy.limits import MAX_PORTS_PER_RULE, MAX_RULE_CHARACTERS
from sandmesh.policy.names import InvalidNameError, parse_port
from sandmesh.policy.paths import parse_path_prefix
from sandmesh.policy.rules import (
    HTTP_METHODS,
    HTTP_PORT,
    HTTPS_PORT,
    Mode,
    Protocol,
    Rule,
    complete,
    parse_destination,
    parse_methods,
)

SCHEME_PORTS = {"http": HTTP_PORT, "ws": HTTP_PORT, "https": HTTPS_PORT, "wss": HTTPS_PORT}

_TARGET = re.compile(
    r"(?:(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://)?"
    r"(?P<destination>[0-9.]+/[0-9.]+(?=:|$)|[^:/]*)"
    r"(?::(?P<ports>[^/]*))?"
    r"(?P<path>/.*)?"
)
_METHODS = re.compile(r"[A-Za-z,-]+")
_MODES = {mode.value: mode for mode in Mode}
_PROTOCOLS = {protocol.value: protocol for protocol in Protocol}


def parse_rule(text: str, *, deny: bool = False) -> tuple[Rule, ...]:
    """Parses and validates a short rule. It may become two; see `rules.complete`."""
    try:
        return complete(_parse(text, deny))
    except RuleError as error:
        raise RuleError(error.cause, rule=text) from None


def canonical_rule(text: str, *, deny: bool = False) -> str:
    """Returns a short rule's canonical spelling, so that two rules can be compared as text."""
    first, *others = parse_rule(text, deny=deny)
    if not others:
        return first.text
    return replace(first, ports=first.ports | others[0].ports, mode=None).text


def _parse(text: str, deny: bool) -> Rule:
    if len(text) > MAX_RULE_CHARACTERS:
        raise RuleError(f"a rule has at most {MAX_RULE_CHARACTERS} characters")
    text = text.strip().removeprefix("\ufeff").strip()
    if len(text.splitlines()) > 1:
        raise RuleError("a rule is one line; give each rule separately")
    words = re.sub(r", +", ",", " ".join(text.split())).split()
    if not words:
        raise RuleError("the rule is empty")
    methods = parse_methods(words.pop(0).split(",") if _starts_with_methods(words) else ())
    target = _TARGET.fullmatch(words[0])
    if not target or words[0].startswith("[") or (target["ports"] or "").count(":"):
        raise RuleError("write a name or an IPv4 range, then :ports; no IPv6 leaves a sandbox")
    if "@" in words[0].removesuffix(target["path"] or ""):
        raise RuleError("a rule cannot hold a user or password; attach a secret instead")
    if "," in target["destination"]:
        raise RuleError("a rule has one destination; give each rule separately")

    options, path = words[1:], target["path"] or ""
    if target["ports"] and not target["scheme"] and path[1:].lower() in _PROTOCOLS:
        options, path = [*options, path[1:]], ""
    mode, protocol = _parse_options(options)
    rule = Rule(
        deny=deny,
        destination=parse_destination(target["destination"]),
        ports=frozenset() if target["ports"] in (None, "*") else _parse_ports(target["ports"]),
        every_port=target["ports"] == "*",
        methods=methods,
        path_prefix=parse_path_prefix(path),
        mode=mode,
        protocol=protocol,
    )
    return _apply_scheme(rule, target["scheme"].lower()) if target["scheme"] else rule


def _starts_with_methods(words: list[str]) -> bool:
    if len(words) < 2 or not _METHODS.fullmatch(words[0]):
        return False
    if words[0].upper() in ("ALLOW", "DENY"):
        raise RuleError(f"leave out {quote(words[0])}: the list that holds a rule says that")
    return words[0].isupper() or set(words[0].upper().split(",")) <= HTTP_METHODS


def _parse_options(words: list[str]) -> tuple[Mode | None, Protocol | None]:
    mode = protocol = None
    for word in words:
        if word.lower() in _MODES and mode is None:
            mode = _MODES[word.lower()]
        elif word.lower() in _PROTOCOLS and protocol is None:
            protocol = _PROTOCOLS[word.lower()]
        else:
            raise RuleError(
                f"unexpected {quote(word)}: after the destination go at most one of http,"
                " passthrough and direct, and one of tcp and udp"
            )
    return mode, protocol


def _parse_ports(text: str) -> frozenset[int]:
    ports: set[int] = set()
    for part in text.split(","):
        first, dash, last = part.partition("-")
        try:
            run = range(parse_port(first), parse_port(last if dash else first) + 1)
        except InvalidNameError as error:
            raise RuleError(str(error)) from None
        if not run:
            raise RuleError(f"the range {part} runs backwards")
        if len(run) > MAX_PORTS_PER_RULE:
            raise RuleError(f"a rule has at most {MAX_PORTS_PER_RULE} ports")
        ports.update(run)
    return frozenset(ports)


def _apply_scheme(rule: Rule, scheme: str) -> Rule:
    if scheme not in SCHEME_PORTS:
        raise RuleError(f"leave out {scheme}:// and state the port, as in example.com:22")
    ports = rule.ports or frozenset({SCHEME_PORTS[scheme]})
    if rule.deny:
        # Whoever denies https://example.com does not mean to leave its plain HTTP open.
        return rule if SCHEME_PORTS[scheme] == HTTPS_PORT else replace(rule, ports=ports)
    return replace(rule, ports=ports, mode=rule.mode or (Mode.HTTP if rule.pattern else None))
