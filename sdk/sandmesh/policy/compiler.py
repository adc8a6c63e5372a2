"""Validates a policy as users write it, and compiles it to one that can be enforced."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from sandmesh.policy.decisions import CompiledPolicy
from sandmesh.policy.errors import RuleError, quote
from sandmesh.policy.limits import MAX_PORTS_PER_POLICY, MAX_PROXIED_PORTS, MAX_RULES
from sandmesh.policy.rules import WEB_PORTS, Mode, Protocol, Rule, from_message
from sandmesh.policy.short_form import parse_rule
from sandmesh.v1.network_pb2 import NetworkPolicy, NetworkRule

# Besides a policy's proxied ports, those where one address commonly serves many names.
_OTHER_SHARED_PORTS = frozenset({8080, 8443})


def compile_policy(policy: NetworkPolicy, *, operator_deny: Iterable[str] = ()) -> CompiledPolicy:
    """Validates and compiles a policy's rules, ignoring its `name` and `effective_rules`.

    The rules in `operator_deny` apply too. A tenant cannot fix a conflict with those, so an allow
    rule that would bypass one of them is left out instead of being an error.
    """
    rules = list(_parse_rules(policy))
    compiled = CompiledPolicy(rules, allow_public=policy.allow_public)
    _check_proxied_ports(compiled)
    _check_modes(compiled)
    for grant, deny in _bypasses(compiled):
        raise _error(grant, _describe_bypass(grant, deny))

    operator_rules = [
        replace(rule, from_operator=True)
        for text in operator_deny
        for rule in parse_rule(text, deny=True)
    ]
    if not operator_rules:
        return compiled
    combined = CompiledPolicy(operator_rules + rules, allow_public=policy.allow_public)
    unsafe = {grant for grant, _ in _bypasses(combined)}
    kept = [rule for rule in combined.rules if rule not in unsafe]
    return CompiledPolicy(kept, allow_public=policy.allow_public)


def _parse_rules(policy: NetworkPolicy) -> Iterator[Rule]:
    count = ports = 0
    for field in ("allow", "deny", "rules"):
        for index, written in enumerate(getattr(policy, field)):
            position = f"{field}[{index}]"
            try:
                if isinstance(written, NetworkRule):
                    text = written.host or written.cidr
                    parsed = from_message(written)
                else:
                    text = written
                    parsed = parse_rule(written, deny=field == "deny")
                count += 1
                ports += sum(len(rule.ports) for rule in parsed)
                if count > MAX_RULES:
                    raise RuleError(f"a policy has at most {MAX_RULES} rules")
                if ports > MAX_PORTS_PER_POLICY:
                    raise RuleError(f"a policy's rules have at most {MAX_PORTS_PER_POLICY} ports")
            except RuleError as error:
                raise RuleError(error.cause, field=position, rule=text) from None
            yield from (replace(rule, position=position) for rule in parsed)


def _check_proxied_ports(policy: CompiledPolicy) -> None:
    ports = set(WEB_PORTS)
    for rule in policy.rules:
        ports |= rule.ports & policy.proxied_ports
        if len(ports) > MAX_PROXIED_PORTS:
            cause = f"a policy sends at most {MAX_PROXIED_PORTS} ports through the proxy"
            raise _error(rule, cause)


def _check_modes(policy: CompiledPolicy) -> None:
    seen: dict[tuple[object, int], Rule] = {}
    for rule in policy.rules:
        if rule.deny or rule.network or rule.protocol is Protocol.UDP:
            continue
        for port in sorted(rule.ports):
            other = seen.setdefault((rule.destination, port), rule)
            if other.mode is not rule.mode:
                raise _error(
                    rule, f"it carries port {port} as {rule.mode}, but {_cite(other)} does not"
                )
            if rule.mode is Mode.DIRECT and port in policy.proxied_ports:
                raise _error(
                    rule,
                    f"it opens port {port} directly, around the proxy that another rule needs on"
                    " that port; add http or passthrough to it",
                )


def _bypasses(policy: CompiledPolicy) -> Iterator[tuple[Rule, Rule]]:
    """Yields each allow rule whose traffic is not inspected, with a deny that it would bypass."""
    denies = [rule for rule in policy.rules if rule.deny and rule.pattern]
    request_denies = [rule for rule in denies if rule.reads_requests]
    shared_ports = policy.proxied_ports | _OTHER_SHARED_PORTS
    for grant in policy.rules:
        if grant.deny or grant.mode is Mode.HTTP:
            continue
        for deny in denies if grant.network else request_denies:
            if grant.pattern and deny.pattern and not grant.pattern.overlaps(deny.pattern):
                continue
            if deny.protocol not in (None, grant.protocol):
                continue
            if grant.every_port:
                ports = shared_ports
            elif deny.ports:
                ports = grant.ports & deny.ports
            elif deny.reads_requests and grant.protocol is Protocol.TCP:
                ports = grant.ports
            else:
                ports = grant.ports & shared_ports
            if ports:
                yield grant, deny
                break


def _describe_bypass(grant: Rule, deny: Rule) -> str:
    unseen = "names" if grant.network else "methods and paths"
    return (
        f"it would bypass {_cite(deny)}, because {unseen} cannot be seen in {grant.mode} traffic;"
        " remove one of them, or give them different ports"
    )


def _cite(rule: Rule) -> str:
    return f"{rule.position} {quote(rule.text)}"


def _error(rule: Rule, cause: str) -> RuleError:
    return RuleError(cause, field=rule.position, rule=rule.text)
